"""How an encoder's makers turn a text into a vector: its prefixes and its pooling."""

import json
import re
from pathlib import Path

from grpo_api.base import Document
from grpo_api.retriever import EncoderModel, Pooling
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage import model_files

_POOLING_FILE, _PROMPTS_FILE = "1_Pooling/config.json", "config_sentence_transformers.json"
_POOLINGS: dict[str, Pooling] = {
    **dict.fromkeys(("mean", "mean_tokens"), "Mean"),
    **dict.fromkeys(("cls", "cls_token"), "First"),
    "lasttoken": "Last",
}
# Only their cards name these models' prefixes.
_E5 = re.compile(r"(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?", re.IGNORECASE)


class Conventions(Document):
    pooling: Pooling = "Mean"
    query_prefix: str = ""
    passage_prefix: str = ""


def _stated(model: EncoderModel, file: Path) -> dict[str, object]:
    try:
        return dict(json.loads(file.read_bytes())) if file.is_file() else {}
    except (ValueError, TypeError) as error:
        message = f"spec.model: {file.name} of {model.label} is no JSON object: {error}. Copy it again."
        raise RunFailure("InvalidSpec", message) from None


def _pooling(model: EncoderModel, folder: Path) -> Pooling:
    model_files.fetch_file(model, folder, _POOLING_FILE)
    stated = _stated(model, folder / _POOLING_FILE)
    modes = [
        key.removeprefix("pooling_mode_") for key in stated if key.startswith("pooling_mode_") and stated[key]
    ]
    mode = str(stated.get("pooling_mode") or " and ".join(modes) or "mean")
    if mode not in _POOLINGS:
        raise RunFailure(
            "InvalidSpec",
            f"spec.model.pooling: {model.label} pools by {mode[:80]}, which a retriever cannot. Set it to "
            "Mean, First or Last.",
        )
    return _POOLINGS[mode]


def conventions_of(model: EncoderModel, folder: Path) -> Conventions:
    """Of a plain encoder: what the spec says, or else its files of Sentence Transformers."""
    prompts = _stated(model, folder / _PROMPTS_FILE).get("prompts")
    prompts = prompts if isinstance(prompts, dict) else {}
    query, passage = ("query: ", "passage: ") if _E5.fullmatch(Path(model.label).name) else ("", "")
    query = prompts.get("query") or query
    passage = prompts.get("document") or prompts.get("passage") or passage
    return Conventions(
        pooling=model.pooling or _pooling(model, folder),
        query_prefix=query if model.query_prefix is None else model.query_prefix,
        passage_prefix=passage if model.passage_prefix is None else model.passage_prefix,
    )
