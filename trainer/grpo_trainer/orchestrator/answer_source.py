"""A data set whose prompts each get one answer. Its advantages and metrics are TRL's."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from grpo_api.sources import SourceSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import Group, grouped
from grpo_trainer.core.group_advantages import Spread, Values, group_advantages, has_equal_values
from grpo_trainer.core.rollout import Sampler
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.data.template import Template
from grpo_trainer.orchestrator.answer_play import AnswerPlay, Question, grade_together
from grpo_trainer.orchestrator.guards import Guard
from grpo_trainer.orchestrator.source import Assignment, Graded, Judgement
from grpo_trainer.rewards.grader import Grader
from grpo_trainer.rewards.mishaps import Tally
from grpo_trainer.runtime.ranks import Ranks


def _length_metrics(episodes: Sequence[Episode]) -> dict[str, float]:
    turns = [turn for episode in episodes for turn in episode.steps]
    lengths = {
        "length": [len(turn.completion_ids) for turn in turns],
        "terminated_length": [len(turn.completion_ids) for turn in turns if not turn.is_cut] or [0],
    }
    metrics = {"completions/clipped_ratio": fmean(turn.is_cut for turn in turns)}
    for name, values in lengths.items():
        for statistic, value in {"mean": fmean(values), "min": min(values), "max": max(values)}.items():
            metrics[f"completions/{statistic}_{name}"] = float(value)
    return metrics


class AnswerSource:
    def __init__(
        self, settings: SourceSpec, prompts: Prompts, tokenizer: Any, grader: Grader, ranks: Ranks
    ) -> None:
        self.settings, self._spec = settings, settings.spec
        self.size: int | None = len(prompts.kept)
        self._prompts, self._tokenizer, self._grader, self._ranks = prompts, tokenizer, grader, ranks
        self._template = Template(tokenizer, self._spec.model.chat_template_args)
        self._guard = Guard(settings)

    def start(self, assignments: Sequence[Assignment], sampler: Sampler) -> AnswerPlay:
        tasks = dict.fromkeys(assignment.task for assignment in assignments)
        read = {task: Question.read(self._prompts, task, self._template) for task in tasks}
        questions = [read[assignment.task] for assignment in assignments]
        return AnswerPlay(
            self._spec, assignments, questions, sampler, self._tokenizer, self._grader, self._ranks
        )

    def grade_groups(
        self, groups: Sequence[tuple[AnswerPlay, Sequence[Episode]]], trainer_state: Any
    ) -> list[Graded]:
        share = math.ceil(self._spec.batch_size / self._ranks.size)
        return grade_together([play for play, _ in groups], self._grader, trainer_state, share)

    def _values(self, episodes: Sequence[Episode]) -> list[Values]:
        names = [f"rewards/{reward.label}" for reward in self._spec.rewards]
        return [[episode.metrics.get(name) for name in names] for episode in episodes]

    def is_useless(self, group: Group) -> bool:
        return has_equal_values(self._values(group))

    def judge(
        self, sampled: Sequence[Episode], used: Sequence[Episode], tallies: Sequence[Tally]
    ) -> Judgement:
        self._guard.note(sampled, tallies)
        advantages, spreads = group_advantages(
            [self._values(group) for group in grouped(used)],
            [reward.weight for reward in self._spec.rewards],
            scale=self._spec.algorithm.scale_rewards,
            normalises_first=self._spec.trainer_args.multi_objective_aggregation == "normalize_then_sum",
        )
        credits = [[[advantage]] for group in advantages for advantage in group]
        metrics = _length_metrics(used) | self._reward_metrics(sampled, used)
        return Judgement(credits, metrics | {"frac_reward_zero_std": fmean(each.is_zero for each in spreads)})

    def _reward_metrics(self, sampled: Sequence[Episode], used: Sequence[Episode]) -> dict[str, float]:
        """Means are over all that was sampled: the groups in use have middling rewards by choice."""
        metrics = {
            "reward": Spread.of([episode.reward for episode in sampled]).mean,
            "reward_std": Spread.of([episode.reward for episode in used]).deviation,
        }
        for reward in self._spec.rewards:
            name = f"rewards/{reward.label}"
            metrics[f"{name}/mean"] = Spread.of([episode.metrics.get(name) for episode in sampled]).mean
            metrics[f"{name}/std"] = Spread.of([episode.metrics.get(name) for episode in used]).deviation
        return metrics

    def take_tallies(self) -> list[Tally]:
        return self._grader.take_tallies()
