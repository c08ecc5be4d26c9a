"""Grades one rank's share of a batch, starting on each completion as soon as it ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from grpo_trainer.data.prompts import Prompts
from grpo_trainer.rewards.grader import Grade, Grader, RewardError, Sample
from grpo_trainer.rewards.thinking import tokens_open_thinking
from grpo_trainer.rollout import Rollout


class BatchGrader:
    def __init__(self, grader: Grader, prompts: Prompts, tokenizer: Any, rows: Sequence[int]) -> None:
        """`rows` has the position of each completion's row."""
        self._grader, self._prompts, self._tokenizer, self._rows = grader, prompts, tokenizer, rows
        # A row can hold megabytes of tests, so the completions of a prompt share one copy.
        self._loaded = {row: (prompts.messages(row), prompts.rows[row]) for row in set(rows)}
        self._early = grader.begin()
        self._samples: dict[int, Sample] = {}

    def _sample(self, at: int, rollout: Rollout) -> Sample:
        if at not in self._samples:
            prompt, row = self._loaded[self._rows[at]]
            self._samples[at] = Sample(
                prompt=prompt,
                completion=self._tokenizer.decode(rollout.completion_ids, skip_special_tokens=True),
                completion_ids=rollout.completion_ids,
                row=row,
                group=rollout.group,
                think_opened=tokens_open_thinking(rollout.prompt_ids, self._tokenizer),
                place=self._prompts.rows.place(self._rows[at]),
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
