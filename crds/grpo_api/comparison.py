"""Scores the runs of a sweep under one setting, and says which of them cannot be ranked with the rest."""

import json
from collections import Counter
from collections.abc import Sequence

from grpo_api.base import Json
from grpo_api.benchmarks import PLAYED, Benchmark
from grpo_api.spec import GRPORunSpec

# These change how exact a score is, or where it is worked out, and not what it measures.
_HARMLESS = ("gpus", "resources", "seed", "samples", "completionsPath", "source")
INHERITED = ("chatTemplateArgs", "systemPrompt", "environment", "maxCompletionTokens", "promptColumn")
"""The fields that a benchmark can take from its run."""
_TASKS = ("rewards", "environment", "workflow", "tools", "toolUse", "dataset", "mixture")
_SAMPLING = ("maxCompletionTokens", "temperature", "topP", "topK", "minP")


def _inherited(benchmark: Benchmark, spec: GRPORunSpec) -> Json:
    """The fields that the benchmark leaves unset and takes from this run."""
    spec = spec.for_benchmark(benchmark)
    taken: Json = {"chatTemplateArgs": spec.model.chat_template_args or {}}
    if benchmark.name != "environment" and not (benchmark.name == "workflow" and spec.taskset):
        taken["systemPrompt"] = (spec.dataset and spec.dataset.system_prompt) or ""
    elif benchmark.name == "environment" and spec.environment:
        taken["environment"] = spec.environment.model_copy(update={"first_seed": None}).to_json()
    if benchmark.name in ("custom", *PLAYED):
        taken["maxCompletionTokens"] = spec.rollout.max_completion_tokens
    if benchmark.name == "custom":
        taken["promptColumn"] = spec.held_out_defaults["prompt_column"]
    own = benchmark.to_json()
    return {field: value for field, value in taken.items() if field not in own}


def shared_settings(spec: GRPORunSpec, template: GRPORunSpec) -> list[Json]:
    """For each benchmark, the fields to set so that it is scored as it is in the template."""
    labels = {benchmark.label for benchmark in template.benchmarks}
    return [
        {
            field: value
            for field, value in _inherited(benchmark, template).items()
            if benchmark.label in labels and _inherited(benchmark, spec).get(field) != value
        }
        for benchmark in spec.benchmarks
    ]


def _setting(spec: GRPORunSpec, label: str | None) -> Json:
    """All that the figure which ranks a run depends on, but for its model. Each value is under its path."""
    benchmark = next((each for each in spec.benchmarks if each.label == label), None)
    spec = spec.for_benchmark(benchmark) if benchmark else spec
    whole = spec.to_json()
    if benchmark is None:
        setting = {field: whole.get(field) for field in _TASKS}
        return setting | {f"rollout.{field}": whole["rollout"].get(field) for field in _SAMPLING}
    fields = benchmark.to_json() | _inherited(benchmark, spec)
    setting = {f"the benchmark's {field}": fields[field] for field in fields if field not in _HARMLESS}
    if benchmark.name == "workflow" and spec.dataset:
        read = (
            "promptColumn",
            "maxPromptTokens",
            *(("name", "config", "revision") if benchmark.split else ()),
        )
        setting |= {field: whole.get(field) for field in ("rewards", "workflow", "tools", "toolUse")}
        setting |= {f"dataset.{field}": whole["dataset"].get(field) for field in read}
    if benchmark.name == "workflow" and spec.taskset:
        taskset = whole["workflow"]["taskset"] | {"split": None}  # the benchmark has its own
        setting["workflow"] = whole["workflow"] | {"taskset": taskset}
    if benchmark.name in PLAYED:
        setting["episodes.timeoutSeconds"] = spec.episodes.timeout_seconds
    return setting


def differences(specs: Sequence[GRPORunSpec], template: GRPORunSpec) -> list[list[str]]:
    """For each run, what sets it apart from those that are ranked.

    Those are the runs with the template's setting. If there are none, they are the most that share another.
    """
    settings = [_setting(spec, template.best_by) for spec in specs]
    usual = _setting(template, template.best_by)
    if settings and usual not in settings:
        text, count = Counter(json.dumps(each, sort_keys=True) for each in settings).most_common(1)[0]
        usual = json.loads(text) if count > 1 or len(settings) == 1 else usual
    return [sorted(path for path in own | usual if own.get(path) != usual.get(path)) for own in settings]
