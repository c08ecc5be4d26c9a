"""The rows on which a run's workflow is benchmarked."""

from typing import Any

from grpo_api.benchmarks import Benchmark
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts, load_prompts


def held_out_prompts(benchmark: Benchmark, spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    """They are read and dropped as those of training are."""
    of_file = (
        {"path": benchmark.path, "name": None, "config": None, "revision": None} if benchmark.path else {}
    )
    dataset = spec.data.model_copy(
        update={"split": benchmark.split, "system_prompt": benchmark.system_prompt, **of_file}
    )
    alone = spec.model_copy(
        update={"dataset": dataset, "episodes": spec.episodes.model_copy(update={"groups": 1})}
    )
    return load_prompts(alone, tokenizer)
