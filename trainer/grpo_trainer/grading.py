"""Grades one batch of rollouts across all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_trainer.prompts import Prompts
from grpo_trainer.ranks import Ranks
from grpo_trainer.rewards.grader import Grader, RewardError, Sample, Scores
from grpo_trainer.rollout import Rollout


@dataclass(frozen=True)
class StepGrader:
    grader: Grader
    prompts: Prompts
    tokenizer: Any
    ranks: Ranks

    def grade(self, rows: Sequence[int], rollouts: Sequence[Rollout], extra: Mapping[str, Any]) -> Scores:
        """Takes this rank's rollouts with the position of each one's row. Returns the scores of all ranks."""
        # A row can hold megabytes of tests, so the completions of a prompt share one copy.
        loaded = {row: (self.prompts.messages(row), self.prompts.rows[row]) for row in set(rows)}
        samples = [
            Sample(
                prompt=loaded[row][0],
                completion=self.tokenizer.decode(rollout.completion_ids, skip_special_tokens=True),
                completion_ids=rollout.completion_ids,
                row=loaded[row][1],
                group=rollout.group,
                think_opened=self.tokenizer.decode(rollout.prompt_ids[-16:]).rstrip().endswith("<think>"),
            )
            for row, rollout in zip(rows, rollouts, strict=True)
        ]
        try:
            grades = self.grader.grade(samples, extra)
        except RewardError as error:
            if error.sample is None:
                raise
            raise RewardError(f"{self.prompts.rows.place(rows[error.sample])}: {error}") from error
        return self.grader.settle(self.ranks.gather(grades))
