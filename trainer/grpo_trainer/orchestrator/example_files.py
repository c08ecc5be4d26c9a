"""Tokenises the examples of an SFTRun. They and their tokens are kept on the volume while it trains."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import jinja2
from datasets.arrow_writer import ArrowWriter
from trl.chat_template_utils import (
    get_training_chat_template,
    has_generation_markers,
    is_chat_template_stop_token_trained,
)

from grpo_api.pins import DATASET, read_pin
from grpo_trainer import compat
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.examples import ExampleReader

logger = logging.getLogger(__name__)


def _file(run_dir: Path) -> Path:
    """TRL keeps each stage of its work beside this, so other ranks and later attempts tokenise nothing."""
    return run_dir / ".examples/examples.arrow"


def write_examples(
    reader: ExampleReader, run_dir: Path, on_example: Callable[[], None], *, resumes: bool
) -> None:
    """For rank 0. An attempt that resumes keeps what is there, unless the data has been pinned anew."""
    file, pin = _file(run_dir), read_pin(run_dir, DATASET)
    stamp = file.with_name(f"of-{digest(pin and pin.to_json())}")
    if resumes and stamp.exists():
        return
    text = datasets.Value("large_string")
    features = dict.fromkeys(reader.columns, datasets.List(datasets.Json()) if reader.is_chat else text)
    features |= {"tools": text} if reader.has_tools else {}
    features |= {"chat_template_kwargs": datasets.Json()} if reader.is_chat and reader.template_args else {}
    schema = datasets.Features(features)
    remove_examples(run_dir)
    file.parent.mkdir(parents=True)
    draft = file.with_suffix(".new")
    with ArrowWriter(path=str(draft), features=schema) as writer:
        for example in reader:
            writer.write(schema.encode_example(example.fields))
            on_example()
        writer.finalize()
    if reader.bad.count:
        logger.warning("%d rows dropped, as they cannot be read. %s", reader.bad.count, reader.bad)
    draft.rename(file)
    stamp.touch()


def read_examples(run_dir: Path) -> Any:
    datasets.disable_progress_bars()
    return datasets.Dataset.from_file(str(_file(run_dir)))


def remove_examples(run_dir: Path) -> None:
    shutil.rmtree(_file(run_dir).parent, ignore_errors=True)


def _refusal(key: str, message: str) -> RunFailure:
    return RunFailure("InvalidSpec", f"spec.trainerArgs.{key}: {message}")


def tokenised(examples: Any, tokenizer: Any, config: Any, *, is_chat: bool) -> Any:
    """Every rank calls this. `config` is TRL's SFTConfig, whose `eos_token` becomes the tokenizer's."""
    if config.eos_token is not None:
        if config.eos_token not in tokenizer.get_vocab():
            raise _refusal("eos_token", f"the model has no token {config.eos_token!r}. Name one that it has.")
        tokenizer.eos_token = config.eos_token
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if config.assistant_only_loss and not is_chat:
        raise _refusal("assistant_only_loss", "the data is plain text, with no assistant. Remove it.")
    if config.padding_free and not config.packing:
        raise _refusal("padding_free", "it needs spec.sequences.packing. Set that, or remove it.")
    is_completion_only = config.completion_only_loss
    if is_completion_only is None:
        is_completion_only = "completion" in examples.column_names
    try:
        needs_markers = config.assistant_only_loss and not has_generation_markers(tokenizer.chat_template)
        template = get_training_chat_template(tokenizer) if needs_markers else None
        if config.assistant_only_loss and not is_chat_template_stop_token_trained(tokenizer, template):
            logger.warning("The template leaves its end token out of the loss, so the model may not stop")
        prepared = compat.tokenise_examples(
            examples, tokenizer, config, chat_template=template, completion_only=is_completion_only
        )
    except (ValueError, jinja2.TemplateError) as error:
        raise RunFailure("InvalidSpec", f"The examples cannot be tokenised: {error}") from error
    if not len(prepared):
        raise RunFailure(
            "EmptyDataset", "No example has any of its answer within spec.sequences.maxTokens. Raise that."
        )
    return prepared.select_columns([*{"input_ids", "labels", "seq_lengths"} & {*prepared.column_names}])
