"""Grades one rank's share of a batch, starting on each completion as soon as it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_trainer.core.errors import RewardError
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.data.template import ReplyStart, Template
from grpo_trainer.rewards.grader import Grade, Grader, Sample


class BatchGrader:
    def __init__(self, grader: Grader, prompts: Prompts, template: Template, rows: Sequence[int]) -> None:
        """`rows` has the position of each completion's row."""
        self._grader, self._prompts, self._template, self._rows = grader, prompts, template, rows
        # A row can hold megabytes of tests, so the completions of a prompt share one copy.
        self._loaded = {row: (prompts.prompt(row), prompts.rows[row]) for row in set(rows)}
        self._starts: dict[int, ReplyStart] = {}
        self._early = grader.begin()
        self._samples: dict[int, Sample] = {}

    def _sample(self, at: int, rollout: Rollout) -> Sample:
        if at not in self._samples:
            index = self._rows[at]
            prompt, row = self._loaded[index]
            if index not in self._starts:
                self._starts[index] = self._template.reply_start(rollout.prompt_ids)
            start = self._starts[index]
            text = self._template.tokenizer.decode(rollout.completion_ids, skip_special_tokens=True)
            self._samples[at] = Sample(
                prompt=prompt.messages,
                completion=start.unclosed + text,
                completion_ids=rollout.completion_ids,
                row=row,
                group=rollout.group,
                think_opened=start.opens_thinking,
                prompt_text=prompt.text,
                place=self._prompts.rows.place(index),
            )
        return self._samples[at]

    def on_done(self, at: int, rollout: Rollout) -> None:
        self._early.add(at, self._sample(at, rollout))

    def grades(self, rollouts: Sequence[Rollout], extra: Mapping[str, Any]) -> list[Grade]:
        try:
            return self._grader.grade(
                [self._sample(*each) for each in enumerate(rollouts)], extra, self._early
            )
        except RewardError as error:
            if error.sample is None:
                raise
            raise RewardError(f"{self._prompts.rows.place(self._rows[error.sample])}: {error}") from error
