"""The rows on which a run's workflow is benchmarked."""

from typing import Any

from grpo_api.benchmarks import Benchmark
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts, reads_prompts, select_prompts, wanted_columns
from grpo_trainer.data.rows import Rows, load_rows


def _on_held_out(benchmark: Benchmark, spec: GRPORunSpec) -> GRPORunSpec:
    of_file = (
        {"path": benchmark.path, "name": None, "config": None, "revision": None} if benchmark.path else {}
    )
    dataset = spec.data.model_copy(
        update={"split": benchmark.split, "system_prompt": benchmark.system_prompt, **of_file}
    )
    return spec.model_copy(
        update={"dataset": dataset, "episodes": spec.episodes.model_copy(update={"groups": 1})}
    )


def held_out_rows(benchmark: Benchmark, spec: GRPORunSpec) -> Rows:
    return load_rows(_on_held_out(benchmark, spec).data, wanted_columns(spec))


def held_out_prompts(benchmark: Benchmark, spec: GRPORunSpec, tokenizer: Any) -> Prompts:
    """Returns the benchmark's prompts, which are read and dropped as those of training are."""
    return select_prompts(held_out_rows(benchmark, spec), _on_held_out(benchmark, spec), tokenizer)


def asks_by_prompt(rows: Rows, spec: GRPORunSpec) -> bool:
    """Whether a row's prompt says what its task is. A user's workflow may read other columns too."""
    if not reads_prompts(spec, rows):
        return False
    if spec.workflow is None or spec.workflow.name != "custom":
        return True
    column = spec.data.prompt_column
    return 2 * len({str(row.get(column)) for row in rows.select(column)}) > len(rows)
