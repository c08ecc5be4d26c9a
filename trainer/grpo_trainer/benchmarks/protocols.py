"""What each benchmark asks for when its entry in the spec does not say."""

from grpo_api.base import Json
from grpo_api.benchmarks import PLAYED, Benchmark, BenchmarkBase
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.rewards import Reward
from grpo_api.rollout import Rollout
from grpo_api.spec import GRPORunSpec

_SAMPLES = {"math_500": 4, "aime24": 64, "aime25": 64, "gpqa": 8, "lcb": 16, "lcb_v4": 16}
_PUZZLES = 128
_MAX_COMPLETION_TOKENS = 32768
_MATHS = Reward(name="accuracy", column="answer")
_PROGRAMS = Reward(name="binary_code", comparison="LiveCodeBench", timeout_seconds=6)
_REWARDS = {"math_500": _MATHS, "aime24": _MATHS, "aime25": _MATHS, "lcb": _PROGRAMS, "lcb_v4": _PROGRAMS}

# With any of these changed, a difference in score is not the model's alone.
_DECISIVE = (
    "name",
    "temperature",
    "topP",
    "topK",
    "maxCompletionTokens",
    "systemPrompt",
    "chatTemplateArgs",
    "promptColumn",
    "environment",
    "reward",
    "minValue",
)


def with_defaults(benchmark: Benchmark, spec: LanguageRunSpec | None = None) -> Benchmark:
    """Fills in every setting that applies to the benchmark, and drops those about where it runs."""
    spec = spec.for_benchmark(benchmark) if spec else None
    defaults: Json = {
        "samples": _SAMPLES.get(benchmark.name, 1) if benchmark.temperature else 1,
        "max_completion_tokens": _MAX_COMPLETION_TOKENS,
        "system_prompt": (spec and spec.dataset and spec.dataset.system_prompt) or "",
        "chat_template_args": (spec and spec.model.chat_template_args) or {},
    }
    if benchmark.name in ("custom", *PLAYED):
        alone = {"max_completion_tokens": Rollout().max_completion_tokens, "prompt_column": "prompt"}
        defaults |= alone | (spec.held_out_defaults if spec else {})
    if benchmark.name in PLAYED:
        del defaults["prompt_column"]
    if benchmark.name == "environment":
        own = benchmark.environment
        rules = own or (spec.environment if isinstance(spec, GRPORunSpec) else None)
        assert rules, "the spec's rules and `grpo eval` see to that"
        held_out = rules.model_copy(update={"first_seed": (own and own.first_seed) or 0})
        benchmark = benchmark.model_copy(update={"environment": held_out})
        defaults |= {"limit": _PUZZLES, "system_prompt": None}
    missing = {field: value for field, value in defaults.items() if getattr(benchmark, field) is None}
    return benchmark.model_copy(update=missing | {"gpus": None, "resources": None})


def reward_of(benchmark: Benchmark) -> Reward | None:
    """Gives the reward that grades a benchmark, or None for gpqa, whose letters no reward reads."""
    return benchmark.reward or _REWARDS.get(benchmark.name)


def as_stored(benchmark: BenchmarkBase) -> Json:
    """Gives the benchmark as results store it, without secrets, so that the two can be compared."""
    return without_literal_secrets(benchmark.to_json())


def decisive_settings(benchmark: BenchmarkBase) -> Json:
    """Gives the fields that must be equal for two results to be compared as models."""
    stored = as_stored(benchmark)
    return {field: stored.get(field) for field in _DECISIVE}


def differences(one: BenchmarkBase, other: BenchmarkBase) -> list[str]:
    """Names the fields that keep two results from being compared as models."""
    first, second = decisive_settings(one), decisive_settings(other)
    return [field for field in _DECISIVE if first[field] != second[field]]
