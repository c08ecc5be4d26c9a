"""Asks each judge about answers of known worth, with the key and the grader that the run will use."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

from grpo_api.errors import Outage
from grpo_api.preflight import Check, CheckName
from grpo_api.rewards import Reward
from grpo_api.service_keys import KeyName
from grpo_trainer.data.cells import Row, is_empty
from grpo_trainer.preflight.probes import NO_ANSWER, Posed, completed
from grpo_trainer.preflight.verdicts import error, failed, passed, reworded, warning
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.rewards.mishaps import is_function_failure
from grpo_trainer.rewards.samples import Mark

_ROWS_TRIED = 3


def _made_up(reward: Reward) -> Posed:
    row = Row({reward.column: "Paris"} if reward.column else {})
    return Posed("a made-up row", row, [{"role": "user", "content": "What is the capital of France?"}], False)


def _marks(reward: Reward, grader: Grader, rows: Sequence[Posed]) -> Iterator[list[Mark]]:
    """For each row, the mark of an empty-handed answer, and then that of any gold answer."""
    for posed in rows:
        answers = [NO_ANSWER, *([str(posed.row[reward.column])] if reward.column else [])]
        samples = [completed(replace(posed, think_opened=False), answer) for answer in answers]
        marks = [grade.marks[0] for grade in grader.grade(samples)]
        if any(mark.event == "outages" for mark in marks):
            raise Outage(f"the judge of reward {reward.label} keeps failing on {posed.place}. Read its log.")
        yield marks


def _verdict(name: CheckName, reward: Reward, tried: Iterator[list[Mark]]) -> Check:
    failure, scored = None, None
    for marks in tried:
        if failures := list(filter(is_function_failure, marks)):
            failure = failures[0].detail
            continue
        wrong, *right = (mark.value or 0.0 for mark in marks)
        scored = f"{reward.label}: {reward.model} gives {NO_ANSWER!r} {wrong:.3g}"
        scored += "".join(f" and the gold answer {value:.3g}" for value in right)
        # With a negative weight, the rubric scores a fault, which neither answer need have.
        if not right or right[0] > wrong or reward.weight < 0:
            return warning(name, "RewardFailed", failure) if failure else passed(name, f"{scored}.")
    if scored is None:
        return error(name, "RewardFailed", failure or "")
    return warning(name, "RewardIndifferent", f"{scored}. Check the rubric, and try it with `grpo score`.")


def check_judge(name: CheckName, reward: Reward, context: GradingContext, rows: Sequence[Posed]) -> Check:
    """Without usable `rows` it makes one up. It raises what the grader does."""
    if reward.key_ref and reward.key_ref not in context.service_keys:
        message = (
            f"The key of {reward.label} is in the Secret {reward.secret_name}. To check it here, add that "
            f"Secret to the file or set {KeyName.JUDGE}, which for a second Secret is {KeyName.JUDGE}_2."
        )
        return warning(name, "NotChecked", message)
    usable = (posed for posed in rows if not (reward.column and is_empty(posed.row.get(reward.column))))
    tried = list(islice(usable, _ROWS_TRIED)) or [_made_up(reward)]
    with Grader([reward], context) as grader:
        return _verdict(name, reward, _marks(reward, grader, tried))


def check_benchmark_judge(label: str, reward: Reward, context: GradingContext) -> Check:
    """A judge that is down only warns, since training does not wait for it."""
    try:
        check = check_judge("benchmarks", reward, context, ())
    except Outage as outage:
        return warning("benchmarks", "NotChecked", f"benchmark {label}: {outage}")
    except Exception as raised:
        check = failed("benchmarks", raised)
    return reworded(check, f"benchmark {label}: {check.message}")
