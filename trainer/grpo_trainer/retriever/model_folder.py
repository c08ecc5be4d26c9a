"""Reads a text encoder or a retriever's export, and writes an export.

An export is a Transformers model, the state encoder, with the action encoder as a variant of its weights.
"""

from pathlib import Path
from typing import Any

import torch
import transformers
from pydantic import ValidationError

from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.retriever.tokens import Tokens
from grpo_trainer.storage.model_files import load_config

SETTINGS = "retriever.json"
_ACTION = "action"


def _refused(message: str) -> RunFailure:
    return RunFailure("InvalidSpec", message)


def saved_retrieval(folder: Path) -> Retrieval | None:
    """Reads an export's retrieval settings. Returns None unless the folder is an export."""
    if not (folder / SETTINGS).is_file():
        return None
    try:
        return Retrieval.model_validate_json((folder / SETTINGS).read_bytes())
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise _refused(f"{folder / SETTINGS}: {cause}. Copy the export again, or upgrade.") from None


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
    # RoBERTa's table has two places more than it can use, and only its tokenizer says so.
    context = min(getattr(config, "max_position_embeddings", 2**31), tokens.tokenizer.model_max_length)
    lengths = {"maxPassageTokens": retrieval.max_passage_tokens, "maxPieceTokens": tokens.longest_state}
    for field, length in lengths.items():
        if length > context:
            raise RunFailure(
                "ContextTooShort",
                f"spec.retrieval.{field}: a text may have {length:,} tokens, but {model.label} reads at most "
                f"{context:,}. Lower it.",
            )
    return config


def read_encoders(model: EncoderModel, folder: Path, config: Any) -> tuple[Any, Any]:
    """The state encoder and the action encoder."""

    def read(variant: str | None) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # of an unused pooler that the files may lack
            return transformers.AutoModel.from_pretrained(
                folder,
                config=config,
                variant=variant,
                dtype=torch.float32,
                trust_remote_code=model.trust_remote_code,
            )

    return read(None), read(_ACTION if (folder / SETTINGS).is_file() else None)


def write_export(folder: Path, state: Any, action: Any, tokenizer: Any, retrieval: Retrieval) -> None:
    state.save_pretrained(folder)
    action.save_pretrained(folder, variant=_ACTION)
    tokenizer.save_pretrained(folder)
    (folder / SETTINGS).write_text(retrieval.model_dump_json(exclude_none=True, indent=2))
