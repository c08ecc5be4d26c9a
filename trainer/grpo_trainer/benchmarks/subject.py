"""The model under test: its files, its tokenizer, and how its GPUs are shared."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from grpo_api.benchmarks import Benchmark
from grpo_api.training import Model
from grpo_trainer.benchmarks import parallel
from grpo_trainer.benchmarks.engine import Setup
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.outages import hub_outages

EngineName = Literal["vllm", "transformers"]


@dataclass(frozen=True)
class Subject:
    """The model under test, and what it runs on."""

    model: Model
    engine: EngineName = "transformers"
    devices: tuple[str, ...] = ()
    """The GPUs, as CUDA_VISIBLE_DEVICES names them."""


def gpu_names(count: int, visible: str | None) -> tuple[str, ...]:
    """The first `count` GPUs, given the value of CUDA_VISIBLE_DEVICES."""
    names = [name.strip() for name in visible.split(",")] if visible else map(str, range(count))
    return tuple(names)[:count]


def _config(model: Model, folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code).get_text_config()
    except ValueError as error:
        raise RunFailure("InvalidSpec", f"spec.model: {model.location} cannot load: {error}") from None


def _stop_ids(folder: Path, config: Any, tokenizer: Any) -> tuple[int, ...]:
    """Chat models often end a turn with a token that only one of the three places names."""
    from grpo_trainer.storage.model_files import end_tokens, token_ids

    of_config = token_ids(getattr(config, "eos_token_id", None))
    return tuple(sorted({*token_ids(tokenizer.eos_token_id), *of_config, *end_tokens(folder)}))


def opened(subject: Subject, benchmark: Benchmark) -> tuple[Setup, Any, Any]:
    """Fetches the model. Also gives its tokenizer and its configuration."""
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
    setup = Setup(
        folder=folder,
        dtype=(model.dtype or "bfloat16") if subject.devices else "float32",
        trust_remote_code=model.trust_remote_code,
        temperature=benchmark.temperature,
        top_p=benchmark.top_p,
        top_k=benchmark.top_k,
        stop_ids=_stop_ids(folder, config, tokenizer),
        tensor_parallel=parallel.tensor_parallel_size(config, len(subject.devices)),
    )
    return setup, tokenizer, config
