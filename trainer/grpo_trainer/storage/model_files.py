"""Finds the starting model's files, on disk or on the Hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from transformers import AutoConfig, AutoTokenizer

from grpo_api import formats
from grpo_api.training import Model, ModelSource
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.downloads import download_model
from grpo_trainer.storage.model_code import needed_code

_SMALL_FILES = ["*.json", "*.jinja", "*.model", "*.py", "*.tiktoken", "*.txt"]
# Many repositories hold their weights twice, the second time in the makers' own format.
OTHER_FORMATS = ["*/*", "consolidated*"]
WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
"""In order of preference."""


def not_found(model: ModelSource, cause: str) -> RunFailure:
    field = "fromRun" if model.from_run else "name"
    return RunFailure("ModelNotFound", f"spec.model.{field}: {model.location} {cause}")


def _download(model: ModelSource, revision: str, patterns: list[str]) -> Path:
    try:
        return download_model(model.location, revision, allowed=patterns, ignored=OTHER_FORMATS)
    except RevisionNotFoundError:
        raise not_found(model, f"has no revision {model.revision}. Check spec.model.revision.") from None
    except HFValidationError:
        raise not_found(model, "is neither a folder that the trainer can see nor a Hub id.") from None
    except RepositoryNotFoundError:
        raise not_found(
            model,
            "is not on the Hub, or is private or gated. Check the name, or set spec.hub.readSecretName.",
        ) from None


def fetch_description(model: ModelSource) -> Path:
    """The model's folder, with at least its configuration and tokenizer."""
    folder = (
        Path(model.location)
        if Path(model.location).is_dir()
        else _download(model, model.revision, _SMALL_FILES)
    )
    formats.EXPORT.check_folder(folder)
    if not (folder / "config.json").is_file():
        raise not_found(model, "has no config.json. Name a whole Transformers model.")
    return folder


def description_files(folder: Path) -> set[str]:
    """Returns the paths, within a model's folder, of all that a server needs but weights and their index."""
    names = {file.name for pattern in _SMALL_FILES for file in folder.glob(pattern) if file.is_file()}
    wanted = {
        name for name in names if not name.startswith(".") and not name.endswith((".py", ".index.json"))
    }
    return wanted | needed_code(folder)


def fetch_file(model: ModelSource, folder: Path, name: str) -> None:
    """Adds a file of a subfolder, if the model has it, from the same commit."""
    if not Path(model.location).is_dir():
        download_model(model.location, folder.name, allowed=[name], ignored=[])


def fetch_weights(model: ModelSource, folder: Path) -> None:
    """Adds the weights to that folder, from the same commit."""
    for pattern in WEIGHTS:
        if not Path(model.location).is_dir():
            _download(model, folder.name, [pattern])
        if any(folder.glob(pattern)):
            return
    raise not_found(model, "has no weights. Name a whole Transformers model.")


def load_tokenizer(model: ModelSource, folder: Path) -> Any:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, padding_side="left", trust_remote_code=model.trust_remote_code
        )
    except ValueError as error:
        raise RunFailure(
            "InvalidSpec", f"spec.model: the tokenizer of {model.label} cannot load: {error}"
        ) from None
    if isinstance(model, Model) and model.chat_template:
        tokenizer.chat_template = model.chat_template
    return tokenizer


def load_config(model: ModelSource, folder: Path) -> Any:
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except (ValueError, OSError) as cause:
        fix = "A model with code of its own needs spec.model.trustRemoteCode."
        raise RunFailure(
            "InvalidSpec", f"spec.model: the config.json of {model.label} cannot load: {cause} {fix}"
        ) from None


def token_ids(named: Any) -> list[int]:
    """Makes a list of a setting of Transformers that names one token, a list of them, or none."""
    return [each for each in (named if isinstance(named, list) else [named]) if each is not None]


def end_tokens(folder: Path) -> list[int]:
    """Returns the ids of the tokens at which the model's generation_config.json stops."""
    file = folder / "generation_config.json"
    return token_ids(json.loads(file.read_bytes()).get("eos_token_id")) if file.is_file() else []
