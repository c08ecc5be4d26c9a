"""Reads the starting model's description, and sees that its weights are there without fetching them."""

import json
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import HfApi, RepoFile, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import RepositoryNotFoundError
from safetensors import SafetensorError, safe_open

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.sources import sources_of
from grpo_api.spec import GRPORunSpec
from grpo_api.training import Model, ModelSource
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner.packable import Packable
from grpo_trainer.preflight.shape import Shape, is_target
from grpo_trainer.preflight.skeleton import shape_of
from grpo_trainer.preflight.verdicts import error, passed, verdict, warning
from grpo_trainer.storage.model_files import OTHER_FORMATS, WEIGHTS, load_config, not_found

_TIMEOUT_SECONDS = 30
# For these, max_position_embeddings is already the stretched length.
_UNSTRETCHED_ROPES = ("default", "llama3", "longrope", "su")


@dataclass(frozen=True)
class Architecture:
    """Describes a model as far as that is possible without its weights."""

    config: Any
    """The configuration of the part that writes text."""
    shape: Shape | None
    modules: tuple[str, ...] = ()
    """The modules' names. Empty where PEFT may know further ones, as it does for fused experts."""
    trouble: str = ""
    """Why there is no shape."""
    packable: Packable | None = None


def _weight_files(sizes: dict[str, int]) -> dict[str, int]:
    usable = [name for name in sizes if not any(fnmatch(name, other) for other in OTHER_FORMATS)]
    by_format = ({name: sizes[name] for name in usable if fnmatch(name, pattern)} for pattern in WEIGHTS)
    return next(filter(None, by_format), {})


def _missing_shards(folder: Path, files: dict[str, int]) -> list[str]:
    whole = "model.safetensors" if any(n.endswith(".safetensors") for n in files) else "pytorch_model.bin"
    index = folder / f"{whole}.index.json"
    if whole in files or not index.is_file():
        return []
    return sorted(set(json.loads(index.read_text())["weight_map"].values()) - set(files))


def _on_the_hub(model: ModelSource, commit: str) -> dict[str, int]:
    try:
        tree = HfApi().list_repo_tree(model.location, revision=commit)
        files = _weight_files({entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)})
        if files:  # a gated repository lists its files to anyone
            url = hf_hub_url(model.location, min(files), revision=commit)
            get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS)
    except RepositoryNotFoundError:
        fix = "Accept its terms, and set spec.hub.readSecretName."
        raise not_found(model, f"is gated or private, and its weights cannot be read. {fix}") from None
    return files


def bytes_to_download(model: ModelSource, folder: Path) -> int:
    """Returns the size of the weights that are not here yet.

    Raises RunFailure unless the weights are whole, in the folder or on the Hub.
    """
    files = here = _weight_files(
        {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    )
    if not Path(model.location).is_dir() and (not here or _missing_shards(folder, here)):
        files = _on_the_hub(model, folder.name)
    if not files:
        raise not_found(model, "has no weights. Name a whole Transformers model.")
    if missing := _missing_shards(folder, files):
        raise not_found(model, f"lacks {missing[0]}, which its index names. Copy the whole model.")
    for name in (name for name in here if fnmatch(name, "model*.safetensors")):
        try:
            with safe_open(folder / name, framework="pt"):
                pass
        except (SafetensorError, OSError) as cause:
            raise not_found(model, f"has a {name} that cannot be read ({cause}). Copy it again.") from None
    return sum(size for name, size in files.items() if name not in here)


def _skeleton(config: Any, model: Model) -> Any:
    """The class that TRL would load, with no memory behind its tensors."""
    named = getattr(transformers, (config.architectures or ["-"])[0], None)
    with torch.device("meta"):
        if named:
            return named._from_config(config)
        return transformers.AutoModelForCausalLM.from_config(
            config, trust_remote_code=model.trust_remote_code
        )


def read_architecture(model: Model, folder: Path) -> Architecture:
    whole = load_config(model, folder)
    config = whole.get_text_config()
    try:
        skeleton = _skeleton(whole, model)
        shape = shape_of(skeleton, config)
    except Exception as cause:  # a model's own code may need a GPU, or a library of the GPU image
        return Architecture(config, None, trouble=f"{type(cause).__name__}: {cause}")
    if not skeleton.can_generate() and type(skeleton).__module__.startswith("transformers."):
        raise RunFailure(
            "InvalidSpec",
            f"spec.model: {model.label} is a {type(skeleton).__name__}, which writes no text. Name a causal "
            "language model.",
        )
    is_plain = all(parameter.ndim <= 2 for parameter in skeleton.parameters())
    modules, packable = tuple(name for name, _ in skeleton.named_modules() if is_plain), Packable.of(skeleton)
    if not (packable.obstacle or packable.hidden_window or packable.stretches_past):
        shape = replace(shape, context_heads=packable.heads)
    return Architecture(config, shape, modules, packable=packable)


def context_tokens(config: Any) -> int | None:
    """The longest context that the configuration can be read to allow."""
    if not (positions := getattr(config, "max_position_embeddings", None)):
        return None
    rope = getattr(config, "rope_parameters", None) or {}
    stretched = 0
    if rope.get("rope_type", "default") not in _UNSTRETCHED_ROPES:
        stretched = (rope.get("original_max_position_embeddings") or positions) * (rope.get("factor") or 1)
    return int(max(positions, stretched, getattr(config, "model_max_length", None) or 0))


def _vllm_checks_context(spec: GRPORunSpec) -> bool:
    server = spec.rollout.pool or spec.rollout.sidecar
    inherited = None if spec.rollout.pool else spec.workers.env
    variables = {variable.name for variable in (*(inherited or ()), *(server.env or ()))}
    overrides = ("max-model-len", "hf-overrides", "rope-scaling", "hf-config-path")
    return (
        spec.engine != "Transformers"
        and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in variables
        and not any(flag in given.replace("_", "-") for given in server.args or () for flag in overrides)
    )


def _check_context(spec: LanguageRunSpec, context: int, longest: int) -> list[Check]:
    is_refused, fix = False, "Lower spec.sequences.maxTokens."
    if isinstance(spec, GRPORunSpec):
        is_refused = spec.max_sequence_tokens > context and _vllm_checks_context(spec)
        source = max(sources_of(spec), key=lambda each: each.spec.max_sequence_tokens)
        own = source.spec
        part = "environment" if own.environment else "workflow.taskset" if own.taskset else "dataset"
        others = "spec.toolUse.maxTokens, " if source.spec.tools else ""
        fix = f"Lower {others}spec.rollout.maxCompletionTokens or spec.{part}.maxPromptTokens."
        fix = source.with_own_paths(fix)
        longest = spec.max_sequence_tokens if is_refused else longest
    if longest <= context:
        return []
    outcome = "vLLM refuses to start" if is_refused else "Past that, a model fails or writes nonsense"
    message = f"A sequence may have {longest:,} tokens, but the model's context is {context:,}. {outcome}."
    return [verdict("model", "Error" if is_refused else "Warning", "ContextTooShort", f"{message} {fix}")]


def check_architecture(spec: LanguageRunSpec, architecture: Architecture, longest: int | None) -> list[Check]:
    """Checks the model's context and LoRA's targets.

    `longest` is the longest sequence that the data can give, if it could be read.
    """
    context, shape, lora = context_tokens(architecture.config), architecture.shape, spec.training.lora
    found = _check_context(spec, context, longest or 0) if context else []
    if shape is None:
        skipped = "Parallelism, memory and disk were not checked, as the model cannot be built here"
        return [*found, warning("model", "NotChecked", f"{skipped}: {architecture.trouble}")]
    if lora and architecture.modules and not any(is_target(name, lora) for name in architecture.modules):
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in shape.linear_layers))
        message = f"spec.training.lora.targetModules: the model has none of them. Choose from {names}."
        found.append(error("model", "InvalidSpec", message))
    known = f", and a context of {context:,} tokens" if context else ""
    return found or [passed("model", f"{spec.model.label} has {shape.parameters:,} parameters{known}.")]
