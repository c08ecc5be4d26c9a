"""How much of the data holds a gold answer, or tests, that its reward can use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpo_api.preflight import Check
from grpo_api.rewards import CONTEST_REWARDS, MATHS_REWARDS, Reward
from grpo_trainer.preflight.data import NOTABLE_SHARE, sample
from grpo_trainer.preflight.probes import Posed, completed
from grpo_trainer.preflight.verdicts import passed, share, verdict
from grpo_trainer.rewards.code.rewards import problem_of
from grpo_trainer.rewards.grader import Grader, RewardError

# A row of tests can hold megabytes, and those of a contest are fetched from further files.
_GOLD_ROWS, _TEST_ROWS, _CONTEST_ROWS = 500, 200, 10
_GOLDS_AT_ONCE = 50


@dataclass(frozen=True)
class Questions:
    """The rows that training uses."""

    positions: Sequence[int]
    pose: Callable[[int], Posed]

    def sample(self, size: int) -> list[int]:
        return sample(self.positions, size)


def has_answers(reward: Reward) -> bool:
    return reward.name in MATHS_REWARDS or reward.runs_code


def source_of(reward: Reward) -> str:
    """Rewards with the same source read the same cells in the same way."""
    return reward.data_column or reward.name


def _readable(reward: Reward, grader: Grader, batch: list[Posed]) -> list[bool]:
    try:
        if reward.runs_code:
            return [bool(problem_of(reward, each.row, n, False).parts) for n, each in enumerate(batch)]
        grades = grader.grade([completed(each, "") for each in batch])
        return [grade.marks[0].event != "unreadable_gold" for grade in grades]
    except RewardError as cause:
        if cause.sample is None:
            raise
        raise RewardError(f"{batch[cause.sample].place}: {cause}") from cause


def usable_rows(reward: Reward, grader: Grader, questions: Questions) -> dict[int, bool]:
    """A verdict on each row of a sample. `grader` has this reward alone."""
    size = _CONTEST_ROWS if reward.name in CONTEST_REWARDS else _TEST_ROWS if reward.runs_code else _GOLD_ROWS
    chosen, at_once = questions.sample(size), 1 if reward.runs_code else _GOLDS_AT_ONCE
    batches = (chosen[start : start + at_once] for start in range(0, len(chosen), at_once))
    verdicts = [ok for batch in batches for ok in _readable(reward, grader, list(map(questions.pose, batch)))]
    return dict(zip(chosen, verdicts, strict=True))


def check_answers(
    reward: Reward, usable: dict[int, bool], questions: Questions, rewards: Sequence[Reward]
) -> Check:
    good, size = sum(usable.values()), len(usable)
    is_whole = size == len(questions.positions)
    what = "tests that can be run" if reward.runs_code else "a gold answer that can be read"
    where = f" in {reward.data_column!r}" if reward.data_column else ""
    summary = (
        f"{reward.label}: {share(good, size)} {'rows' if is_whole else 'sampled rows'} have {what}{where}."
    )
    if size - good <= NOTABLE_SHARE * size:
        return passed("answers", summary)
    first = questions.pose(next(position for position, ok in usable.items() if not ok))
    cell = f" holds {first.row[reward.data_column]!r:.80}" if reward.data_column else " is one"
    # Rewards for layout and length teach nothing of the task.
    teachers = {source_of(r) for r in rewards if r.weight and (has_answers(r) or r.name == "custom")}
    is_hopeless = not good and teachers == {source_of(reward)} and (is_whole or size >= _TEST_ROWS)
    return verdict(
        "answers",
        "Error" if is_hopeless else "Warning",
        "NoTests" if reward.runs_code else "UnreadableGold",
        f"{summary} The others get no reward; {first.place}{cell}. Check the reward's column, or leave such "
        "rows out.",
    )
