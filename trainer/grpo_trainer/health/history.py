"""What a run has logged, under the names of today's TRL."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from grpo_api.benchmarks import Score
from grpo_api.run_spec import RunSpec
from grpo_api.sources import SourceSpec, sources_of
from grpo_api.spec import GRPORunSpec
from grpo_trainer.health.curve import Curve
from grpo_trainer.health.divergence import BROKEN_WEIGHTS, Stability
from grpo_trainer.health.updates import Updates
from grpo_trainer.health.waits import WAIT_METRICS, Waits

EQUAL_GROUPS = "frac_reward_zero_std"
CUT_OFF = "completions/clipped_ratio"
LENGTH = "completions/mean_length"
LOGP_GAP = "sampling/sampling_logp_difference/mean"
IMPORTANCE_WEIGHT = "sampling/importance_sampling_ratio/mean"
# Logs from before EQUAL_GROUPS show only the batches in which every group had equal rewards.
EQUAL_BATCHES = "equal_batches"
GRADING_ERRORS = {
    "grading/reward_errors": "a reward function raised",
    "grading/reward_timeouts": "a reward function ran out of time",
    "grading/bad_rows": "the row of data was unusable",
    "grading/judge_unreadable": "a judge gave no clear score",
    "grading/judge_rejections": "a judge's endpoint rejected the text",
    "grading/judge_timeouts": "a judge ran out of time",
}

_KEPT = {
    *("reward", "reward_std", "loss", "grad_norm", "kl", "entropy", "mean_token_accuracy", "learning_rate"),
    *("num_tokens", "step_time", "timestamp", "attempt", "alpha", "q_value", "transitions_per_second"),
    *(EQUAL_GROUPS, CUT_OFF, LENGTH, LOGP_GAP, IMPORTANCE_WEIGHT, BROKEN_WEIGHTS, *GRADING_ERRORS),
    *WAIT_METRICS,
}
_OLD_NAMES = {
    "completion_length": LENGTH,
    "mean_completion_length": LENGTH,
    "clipped_completions_ratio": CUT_OFF,
}

Scores = Mapping[str, Mapping[int, Score]]
"""Benchmark scores by the benchmark's label, then by rising step."""


@lru_cache(maxsize=1024)
def _current_name(name: str) -> str | None:
    if name.startswith("rewards/"):
        return None if name.endswith("/std") else name.removesuffix("/mean") + "/mean"
    return name if name in _KEPT or name.startswith("time/") else _OLD_NAMES.get(name)


def number(value: Any) -> float:
    """Converts a logged value to a float, which is NaN for null and for anything else that is no number."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _is_mean_loss(spec: RunSpec | None) -> bool:
    """LUSPO's loss grows with the length of a completion, and a retriever's is a squared error."""
    if isinstance(spec, GRPORunSpec):
        return spec.algorithm.loss != "luspo"
    return spec is None or spec.kind != "RetrieverRun"


def _loss_grows_with(spec: RunSpec | None) -> tuple[str, ...]:
    if not isinstance(spec, GRPORunSpec):
        return ("reward_std",)
    if spec.has_episodes:  # whose advantage may be the reward itself
        return ("reward", "reward_std")
    return ("reward_std",) if spec.algorithm.scale_rewards == "none" else ()


def _waits_of(spec: RunSpec | None) -> Waits | None:
    return Waits() if isinstance(spec, GRPORunSpec) and spec.engine in ("Sidecar", "Pool") else None


class History:
    """Holds a run's metrics, scores and checkpoints, which is all that a diagnosis reads.

    It grows a row at a time. `spec` is None for a run that TRL made by itself.
    """

    def __init__(
        self,
        spec: RunSpec | None = None,
        total_steps: int | None = None,
        save_steps: int | None = None,
        *,
        has_steps: bool = True,
        is_summed_loss: bool = False,
    ) -> None:
        self.has_steps = has_steps
        """Whether the log names its steps. If not, its rows are counted in their place."""
        self.spec = spec
        self.total_steps = total_steps
        self.step = 0
        self.curves: dict[str, Curve] = {}
        self.scores: Scores = {}
        self.checkpoints: list[int] | None = None
        """The steps that have one. None for a log that comes without its folder."""
        is_float16 = spec is not None and spec.dtype == "float16"
        self.stability = Stability(
            is_float16=is_float16,
            is_mean_loss=_is_mean_loss(spec) and not is_summed_loss,
            loss_grows_with=_loss_grows_with(spec),
        )
        self.updates = Updates(is_float16=is_float16)
        self.waits = _waits_of(spec)
        """None unless the samplers have devices of their own."""
        self._rewarded_step = 0
        self._save_steps = save_steps
        mixed = sources_of(spec) if isinstance(spec, GRPORunSpec) and spec.mixture else []
        self._sources = [(source, History(source.spec)) for source in mixed]

    def add(self, step: int, logs: Mapping[str, Any]) -> None:
        """Records one step's logs. Steps must rise. None stands for a value that was not finite."""
        row = {name: number(value) for key, value in logs.items() if (name := _current_name(key))}
        if EQUAL_GROUPS not in row and math.isfinite(row.get("reward_std", math.nan)):
            row[EQUAL_BATCHES] = float(row["reward_std"] == 0)
        self.step = step
        self.stability.add(step, row)
        self.updates.add(step, row, is_one_step=self.has_steps and step == self._rewarded_step + 1)
        if self.waits:
            row |= self.waits.add(step, row)
        if "reward" in row:
            self._rewarded_step = step
        for name, value in row.items():
            if math.isfinite(value):
                if name not in self.curves:
                    self.curves[name] = Curve()
                self.curves[name].append(step, value)
        for source, history in self._sources:
            prefix = f"sources/{source.name}/"
            history.add(step, {key.removeprefix(prefix): logs[key] for key in logs if key.startswith(prefix)})

    @property
    def sources(self) -> list[tuple[SourceSpec, "History"]]:
        """Each source of a mixture, with its own metrics and the scores of the benchmarks that name it."""
        benchmarks = self.spec.benchmarks if isinstance(self.spec, GRPORunSpec) else []
        for source, history in self._sources:
            own = {each.label for each in benchmarks if each.source == source.name}
            history.scores = {label: scores for label, scores in self.scores.items() if label in own}
            history.total_steps, history.checkpoints = self.total_steps, self.checkpoints
        return self._sources

    def curve(self, name: str) -> Curve:
        """Returns a metric's curve, which is empty if the run has logged no finite value of it."""
        return self.curves.get(name) or Curve()

    @property
    def rewards(self) -> dict[str, Curve]:
        """Each reward function's own, unweighted values."""
        return {
            name.removeprefix("rewards/").removesuffix("/mean"): curve
            for name, curve in self.curves.items()
            if name.startswith("rewards/")
        }

    @property
    def main_benchmark(self) -> str:
        """The label of the benchmark that picks the best step, or else of the first with scores."""
        return (self.spec and self.spec.best_by) or next(iter(self.scores), "")

    @property
    def save_steps(self) -> int | None:
        if self.spec and self.total_steps:
            return self.spec.checkpoints.interval(self.total_steps)
        return self._save_steps
