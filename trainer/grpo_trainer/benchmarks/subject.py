"""The model under test: its files, its tokenizer, and how its GPUs are shared."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo_api.benchmarks import Benchmark
from grpo_api.rollout import Rollout as Sampling
from grpo_api.training import Model
from grpo_trainer.benchmarks import parallel
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.outages import hub_outages

EngineName = Literal["vllm", "transformers"]

# Part of the key of all that is stored. Change an engine's entry when a seed comes to give other tokens.
_DRAWS_BY_ENGINE = {"vllm": "vllm", "transformers": "transformers-2"}


@dataclass(frozen=True)
class Subject:
    """The model under test, and what it runs on."""

    model: Model
    engine: EngineName = "transformers"
    devices: tuple[str, ...] = ()
    """The GPUs, as CUDA_VISIBLE_DEVICES names them."""


@dataclass(frozen=True)
class Setup:
    """A subject whose files are at hand, with all that decides how its tokens are drawn.

    The model's own generation_config.json gives only its end tokens.
    """

    engine: EngineName
    folder: Path
    weights: str
    """Changes when the weights do."""
    dtype: str
    trust_remote_code: bool
    tokenizer: Any
    config: Any
    sampling: Sampling
    stop_ids: tuple[int, ...]
    tensor_parallel: int
    copies: list[str]
    """The GPUs of each copy of the model, as a value of CUDA_VISIBLE_DEVICES."""

    @property
    def context_tokens(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    @property
    def draws(self) -> tuple[object, ...]:
        """Two setups with equal `draws` give the same tokens for a prompt and a seed."""
        sampling = self.sampling
        settings = (self.dtype, sampling.temperature, sampling.top_p, sampling.top_k, self.stop_ids)
        return self.weights, _DRAWS_BY_ENGINE[self.engine], settings


def gpu_names(count: int, visible: str | None) -> tuple[str, ...]:
    """Names the first `count` GPUs, given the value of CUDA_VISIBLE_DEVICES."""
    names = [name.strip() for name in visible.split(",")] if visible else map(str, range(count))
    return tuple(names)[:count]


def _config(model: Model, folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code).get_text_config()
    except ValueError as error:
        raise RunFailure("InvalidSpec", f"spec.model: {model.location} cannot load: {error}") from None


def _stop_ids(folder: Path, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """Collects the end tokens of three places, since a chat model often names its own in only one."""
    from grpo_trainer.storage.model_files import end_tokens, token_ids

    of_config = token_ids(getattr(config, "eos_token_id", None))
    return tuple(sorted({*token_ids(tokenizer.eos_token_id), *of_config, *end_tokens(folder)}))


def _weights_digest(folder: Path) -> str:
    """Goes by the files' sizes and times, as reading the weights twice would take minutes."""
    files = [file for pattern in ("*.safetensors", "*.bin", "config.json") for file in folder.glob(pattern)]
    return digest(sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files))


def fetch_setup(subject: Subject, benchmark: Benchmark) -> Setup:
    """Fetches the model, and reads all of it but the weights."""
    # Imported late: grading a file of completions needs neither Transformers nor torch.
    from grpo_trainer.storage.model_files import fetch_description, fetch_weights, load_tokenizer

    model = subject.model
    if subject.engine == "vllm" and not importlib.util.find_spec("vllm"):
        raise RunFailure(
            "InvalidSpec",
            "vLLM is not installed. Use the GPU image or `pip install 'grpo-operator[gpu]'`, or generate "
            "with no GPU.",
        )
    with hub_outages(f"the model {model.location}"):
        folder = fetch_description(model)
        fetch_weights(model, folder)
    tokenizer, config = load_tokenizer(model, folder), _config(model, folder)
    tensor_parallel = parallel.tensor_parallel_size(config, len(subject.devices))
    sampling = {
        "temperature": benchmark.temperature,
        "top_p": benchmark.top_p,
        "top_k": benchmark.top_k,
        "max_completion_tokens": benchmark.max_completion_tokens,
    }
    return Setup(
        engine=subject.engine,
        folder=folder,
        weights=_weights_digest(folder) if Path(model.location).is_dir() else folder.name,
        dtype=(model.dtype or "bfloat16") if subject.devices else "float32",
        trust_remote_code=model.trust_remote_code,
        tokenizer=tokenizer,
        config=config,
        sampling=Sampling().model_copy(update=sampling),  # not validated, since a benchmark may be greedy
        stop_ids=_stop_ids(folder, config, tokenizer),
        tensor_parallel=tensor_parallel,
        copies=parallel.device_groups(subject.devices, tensor_parallel),
    )
