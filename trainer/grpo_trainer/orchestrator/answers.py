"""Gets each batch of graded completions: generated now or during the last update, and refilled if asked."""

import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.rollout import Request, Rollout, seed_of
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.data.template import Template
from grpo_trainer.orchestrator.grading import BatchGrader
from grpo_trainer.orchestrator.prompt_order import PromptOrder
from grpo_trainer.orchestrator.rounds import Refill, Rounds
from grpo_trainer.rewards.grader import Grader
from grpo_trainer.rewards.mishaps import FailureWatch
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.ranks import Ranks

Values = Sequence[float | None]
"""The rewards of one completion."""


@dataclass(frozen=True)
class GradedBatch:
    rows: Sequence[int]
    rollouts: Sequence[Rollout]
    """These two are this rank's share. The rest is of all ranks."""
    values: Sequence[Values]
    sampled_values: Sequence[Values]
    """Of every completion that was generated, be it trained on or not."""
    metrics: Mapping[str, float]


@dataclass(frozen=True)
class _Round:
    rows: Sequence[int]
    grader: BatchGrader
    rollouts: Callable[[], list[Rollout]]
    """Generates them, or waits for them."""


def equal_groups(values: Sequence[Values], size: int) -> list[bool]:
    """For each group, whether no completion got other rewards than the rest. One with none is passed over."""
    groups = (values[start : start + size] for start in range(0, len(values), size))
    return [len({tuple(v) for v in group if any(x is not None for x in v)}) < 2 for group in groups]


def _compact(rollout: Rollout) -> Rollout:
    logprobs = rollout.logprobs and array("d", rollout.logprobs)
    return replace(rollout, completion_ids=array("i", rollout.completion_ids), logprobs=logprobs)


@dataclass
class Collector:
    """Every rank makes each call."""

    spec: GRPORunSpec
    prompts: Prompts
    order: PromptOrder
    tokenizer: Any
    rounds: Rounds
    grader: Grader
    ranks: Ranks
    _ahead: tuple[int, _Round] | None = None
    _ahead_seconds: float = 0

    def __post_init__(self) -> None:
        self._failures = FailureWatch(self.spec.batches)

    @cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.spec.model.chat_template_args)

    def _share(self, whole: Sequence[Any]) -> list[Any]:
        size = len(whole) // self.ranks.size
        return list(whole[self.ranks.rank * size : (self.ranks.rank + 1) * size])

    def _round(self, number: int, round_: int, version: int) -> _Round:
        self.rounds.sync(version)
        size, seed = self.spec.algorithm.generations, self.spec.training.seed
        chosen = self.order.replacements(number, round_) if round_ else self.order.of_batch(number)
        places = self._share(range(len(chosen) * size))
        rows = [self.prompts.kept[chosen[place // size]] for place in places]
        prompts = {row: self.prompts.prompt(row) for row in set(rows)}
        ids = {row: self._template.ids(prompt.messages, prompt.tools) for row, prompt in prompts.items()}
        requests = [
            Request(ids[row], place // size, seed_of(seed, number, round_, place))
            for place, row in zip(places, rows, strict=True)
        ]
        grader = BatchGrader(self.grader, self.prompts, self._template, rows)
        return _Round(rows, grader, partial(self.rounds.engine.generate, requests, version, grader.on_done))

    def _timed(self, generate: Callable[[], list[Rollout]]) -> list[Rollout]:
        began, rollouts = time.monotonic(), generate()
        self._ahead_seconds = time.monotonic() - began
        return rollouts

    def _finish(self, round_: _Round, extra: Mapping[str, Any], *, may_abandon: bool) -> GradedBatch:
        rollouts = self.rounds.finish(round_.rollouts, may_abandon=may_abandon)
        with self.rounds.reporter.doing("grading"):
            scores = self.grader.settle(self.ranks.gather(round_.grader.grades(rollouts, extra)))
        self.rounds.stop_if_asked()
        counts = {f"grading/{name}": count for name, count in scores.counts.items()}
        return GradedBatch(round_.rows, rollouts, scores.values, scores.values, counts)

    def _refilled(self, batch: GradedBatch, spare: GradedBatch, moves: Mapping[int, int]) -> GradedBatch:
        """`moves` has, for some groups of the spare, the group of the batch whose place each takes."""
        size = self.spec.algorithm.generations
        targets = {
            group * size + member: gap * size + member
            for group, gap in moves.items()
            for member in range(size)
        }
        places, values = self._share(range(len(batch.values))), list(batch.values)
        for place, target in targets.items():
            values[target] = spare.values[place]
        # As arrays, which take far less memory than lists, since every rank gets all that move.
        leaving = [
            (targets[place], (row, _compact(replace(rollout, group=targets[place] // size))))
            for place, row, rollout in zip(places, spare.rows, spare.rollouts, strict=True)
            if place in targets
        ]
        moved = dict(self.ranks.gather(leaving))
        own = [
            moved.get(place, (row, rollout))
            for place, row, rollout in zip(places, batch.rows, batch.rollouts, strict=True)
        ]
        return GradedBatch(
            rows=[row for row, _ in own],
            rollouts=[rollout for _, rollout in own],
            values=values,
            sampled_values=[*batch.sampled_values, *spare.values],
            metrics={name: count + spare.metrics[name] for name, count in batch.metrics.items()},
        )

    def collect(
        self, number: int, version: int, extra: Mapping[str, Any], *, may_abandon: bool, is_last: bool
    ) -> GradedBatch:
        """`version` is the number of steps that the weights have taken. `extra` goes to users' rewards."""
        ahead, self._ahead = self._ahead, None
        first = ahead[1] if ahead and ahead[0] == number else self._round(number, 0, version)
        batch = self._finish(first, extra, may_abandon=may_abandon)
        metrics, size = {}, self.spec.algorithm.generations
        if self.spec.rollout.overlap:
            metrics["sampling/staleness"] = float(version - batch.rollouts[0].policy_version)
            metrics["sampling/overlapped_seconds"] = self._ahead_seconds
        if dynamic := self.spec.algorithm.dynamic_sampling:
            refill = Refill(dynamic.max_rounds, equal_groups(batch.values, size))
            # What users' rewards log is one value for each completion, and fits only the first round.
            unlogged = {**extra, "log_extra": lambda *_, **__: None}
            for round_ in refill.rounds():
                spare = self._finish(self._round(number, round_, version), unlogged, may_abandon=may_abandon)
                batch = self._refilled(batch, spare, refill.fill(equal_groups(spare.values, size)))
            metrics |= refill.metrics
        self._failures.note_batch(self.ranks.gather(self.grader.take_tallies()))
        if self.spec.rollout.overlap and not is_last:
            following = self._round(number + 1, 0, version)
            future = in_background("generate", partial(self._timed, following.rollouts))
            self._ahead = number + 1, replace(following, rollouts=future.result)
        return replace(batch, metrics={**batch.metrics, **metrics})
