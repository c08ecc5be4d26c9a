"""Sets up the trainer of an SFTRun. Its examples and their tokens are kept on the volume while it trains."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
from datasets.arrow_writer import ArrowWriter

from grpo_api.pins import DATASET, read_pin
from grpo_api.sft import SFTRunSpec
from grpo_trainer.core.digests import digest
from grpo_trainer.data.examples import ExampleReader, example_columns
from grpo_trainer.data.rows import load_rows
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.trl_adapter.sft_trainer import SupervisedTrainer
from grpo_trainer.trl_adapter.steps import MakeTrainer, Parts

logger = logging.getLogger(__name__)


def _write(reader: ExampleReader, file: Path, reporter: Reporter) -> None:
    text = datasets.Value("large_string")
    features = dict.fromkeys(reader.columns, datasets.List(datasets.Json()) if reader.is_chat else text)
    features |= {"tools": text} if reader.has_tools else {}
    features |= {"chat_template_kwargs": datasets.Json()} if reader.is_chat and reader.template_args else {}
    schema = datasets.Features(features)
    shutil.rmtree(file.parent, ignore_errors=True)
    file.parent.mkdir(parents=True)
    draft = file.with_suffix(".new")
    with ArrowWriter(path=str(draft), features=schema) as writer:
        for example in reader:
            writer.write(schema.encode_example(example.fields))
            reporter.beat()
        writer.finalize()
    if reader.bad.count:
        logger.warning("%d rows dropped, as they cannot be read. %s", reader.bad.count, reader.bad)
    draft.rename(file)


@contextmanager
def set_up(pod: Pod, spec: SFTRunSpec, reporter: Reporter, tokenizer: Any) -> Iterator[MakeTrainer]:
    rows = load_rows(spec.dataset, example_columns(spec.dataset))
    reader = ExampleReader.of(rows, spec.dataset, tokenizer, spec.model.chat_template_args)
    # TRL keeps each stage of its work beside this file, so other ranks and later attempts tokenise nothing.
    file = pod.run_dir / ".examples/examples.arrow"
    datasets.disable_progress_bars()

    def make_trainer(model_dir: Path, config: Any, parts: Parts) -> SupervisedTrainer:
        if pod.rank == 0:
            pin = read_pin(pod.run_dir, DATASET)
            stamp = file.with_name(
                f"of-{digest(pin and pin.to_json())}"
            )  # the data may have been pinned anew
            if not (parts.saver.resume_from and stamp.exists()):
                _write(reader, file, reporter)
                stamp.touch()
        parts.ranks.wait()
        examples = datasets.Dataset.from_file(str(file))
        reporter.loaded(len(examples), len(reader.rows) - len(examples))
        logger.info("%d examples; %d rows dropped", len(examples), len(reader.rows) - len(examples))
        return SupervisedTrainer(model_dir, tokenizer, config, parts, examples)

    yield make_trainer
    if pod.rank == 0:
        shutil.rmtree(file.parent, ignore_errors=True)
