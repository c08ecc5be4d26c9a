"""Checks that every row holds a gold answer, or tests, that its reward can use."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from grpo_api.preflight import Check
from grpo_api.rewards import MATHS_REWARDS, Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.data.cells import is_empty
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.data.rows import BadRows, Row, Rows
from grpo_trainer.preflight.data import sample
from grpo_trainer.preflight.probes import Posed
from grpo_trainer.preflight.verdicts import passed, share, verdict
from grpo_trainer.rewards import countdown
from grpo_trainer.rewards.code.reading import why_unusable
from grpo_trainer.rewards.maths.golds import gold_fault


@dataclass(frozen=True)
class Questions:
    """Holds the rows that training uses. `pose` gives the row at a position as the model gets it."""

    rows: Rows
    positions: Sequence[int]
    pose: Callable[[int], Posed]

    def sample(self, size: int) -> list[int]:
        return sample(self.positions, size)

    def read(self, columns: Sequence[str]) -> Iterator[tuple[int, Row]]:
        """Each of the rows with its position, and with at least these columns."""
        is_used = bytearray(len(self.rows))
        for position in self.positions:
            is_used[position] = True
        return compress(enumerate(self.rows.select(*columns)), is_used)


@dataclass(frozen=True)
class Answers:
    """What one reward makes of the rows."""

    usable: Sequence[int]
    """The positions of the rows that it can judge."""
    bad: BadRows


def has_answers(reward: Reward) -> bool:
    return reward.name in MATHS_REWARDS or reward.runs_code or reward.name == "countdown"


def source_of(reward: Reward) -> str:
    """Names the cells that a reward reads. Rewards with the same source read them in the same way."""
    if reward.name == "judge":
        return f"judge of {reward.column}"
    return reward.data_column or reward.name


def _fault(reward: Reward, row: Row) -> str | None:
    """Why the reward cannot judge answers to this row, and the fix."""
    if reward.runs_code:
        return why_unusable(reward, row)
    if column := reward.data_column:
        if reward.name == "judge":
            return f"column {column!r} is empty" if is_empty(row[column]) else None
        fault = gold_fault(row[column])
        return f"column {column!r} {fault}" if fault else None
    try:
        countdown.problem_of(row)
    except RewardError as error:
        return str(error)
    return None


def read_answers(reward: Reward, questions: Questions) -> Answers:
    # Tests can draw on other columns, such as a set-up or an entry point.
    columns = questions.rows.columns if reward.runs_code else list(required_columns([reward]))
    usable, bad = array("Q"), BadRows()
    for position, row in questions.read(columns):
        if fault := _fault(reward, row):
            bad.add(f"{questions.rows.place(position)}: {fault}")
        else:
            usable.append(position)
    return Answers(usable, bad)


def check_answers(reward: Reward, answers: Answers, rewards: Sequence[Reward]) -> Check:
    good = len(answers.usable)
    what = "tests that can be run" if reward.runs_code else "a gold answer"
    where = f" in {reward.data_column!r}" if reward.data_column else ""
    summary = f"{reward.label}: {share(good, good + answers.bad.count)} rows have {what}{where}."
    if not answers.bad.count:
        return passed("answers", summary)
    # Rewards for layout and length teach nothing of the task.
    of_task = [
        r for r in rewards if r.weight and (has_answers(r) or r.name in ("custom", "judge", "end_state"))
    ]
    task_sources = set(map(source_of, of_task))
    is_hopeless = not good and task_sources == {source_of(reward)}
    return verdict(
        "answers",
        "Error" if is_hopeless else "Warning",
        "NoTests" if reward.runs_code else "UnreadableGold",
        f"{summary} It gives the others no value. {answers.bad}",
    )
