"""Reads a text encoder or a retriever's export, and writes an export.

An export is a Transformers model, the state encoder, with the action encoder as a variant of its weights.
"""

import re
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from pydantic import Field, ValidationError

from grpo_api.hub import REPO
from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.retriever.conventions import Conventions, conventions_of
from grpo_trainer.retriever.tokens import Tokens
from grpo_trainer.storage.model_files import load_config

SETTINGS = "retriever.json"
_ACTION = "action"


def _refused(message: str) -> RunFailure:
    return RunFailure("InvalidSpec", message)


class Origin(Conventions):
    """The plain encoder that a retriever was made from."""

    name: str | None = Field(None, pattern=REPO)
    """None unless it is on the Hub."""
    revision: str = "main"


class Saved(Retrieval):
    """`retriever.json`."""

    cosine: dict[Literal["mix", "turn", "log_scale", "offset", "centre"], float] | None = Field(
        None, min_length=5
    )
    """The numbers of that scoring. With none, it is the dot product."""
    origin: Origin = Origin()

    @property
    def retrieval(self) -> Retrieval:
        return Retrieval(**{name: getattr(self, name) for name in Retrieval.model_fields})


def read_saved(folder: Path) -> Saved | None:
    """Returns None unless the folder is an export."""
    if not (folder / SETTINGS).is_file():
        return None
    try:
        return Saved.model_validate_json((folder / SETTINGS).read_bytes())
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise _refused(f"{folder / SETTINGS}: {cause}. Copy the export again, or upgrade.") from None


def origin_of(model: EncoderModel, folder: Path, saved: Saved | None) -> Origin:
    if saved:
        return saved.origin
    is_on_hub = not Path(model.location).is_dir() and re.fullmatch(REPO, model.location)
    place = {"name": model.location, "revision": folder.name} if is_on_hub else {}
    return Origin.model_validate(conventions_of(model, folder).to_json() | place)


def context_of(config: Any, tokenizer: Any) -> int:
    # RoBERTa's table has two places more than it can use, and only its tokenizer says so.
    return int(min(getattr(config, "max_position_embeddings", 2**31), tokenizer.model_max_length))


def read_config(model: EncoderModel, folder: Path, retrieval: Retrieval, tokens: Tokens) -> Any:
    """The configuration of both encoders. Raises RunFailure if they cannot do what the spec asks."""
    config = load_config(model, folder)
    if config.is_encoder_decoder or not hasattr(config, "hidden_size") or config.hidden_size % 4:
        raise _refused(
            f"spec.model: {model.label} is no plain text encoder whose width divides by 4. Name one, such as "
            "intfloat/e5-small-v2."
        )
    if (layers := model.layers or config.num_hidden_layers) > config.num_hidden_layers:
        raise _refused(f"spec.model.layers: {model.label} has only {config.num_hidden_layers}. Lower it.")
    config.num_hidden_layers = layers
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    context = context_of(config, tokens.tokenizer)
    lengths = {"maxPassageTokens": retrieval.max_passage_tokens, "maxPieceTokens": tokens.longest_state}
    for field, length in lengths.items():
        if length > context:
            raise RunFailure(
                "ContextTooShort",
                f"spec.retrieval.{field}: a text may have {length:,} tokens, but {model.label} reads at most "
                f"{context:,}. Lower it.",
            )
    return config


def read_encoder(model: EncoderModel, folder: Path, config: Any, *, for_passages: bool) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # of an unused pooler that the files may lack
        return transformers.AutoModel.from_pretrained(
            folder,
            config=config,
            variant=_ACTION if for_passages and (folder / SETTINGS).is_file() else None,
            dtype=torch.float32,
            trust_remote_code=model.trust_remote_code,
        )


def write_export(folder: Path, state: Any, action: Any, tokenizer: Any, saved: Saved) -> None:
    state.save_pretrained(folder)
    action.save_pretrained(folder, variant=_ACTION)
    tokenizer.save_pretrained(folder)
    (folder / SETTINGS).write_text(saved.model_dump_json(exclude_none=True, indent=2))
