"""Sends answers of known worth through each reward, with the grader and the sandbox that training uses."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from grpo_api.errors import Outage
from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.preflight import probes
from grpo_trainer.preflight.answers import Questions, check_answers, has_answers, read_answers, source_of
from grpo_trainer.preflight.data import sample
from grpo_trainer.preflight.judge import check_judge
from grpo_trainer.preflight.layouts import LAYOUT_REWARDS, check_layout
from grpo_trainer.preflight.own_rewards import check_own_reward
from grpo_trainer.preflight.probes import Posed, Probe
from grpo_trainer.preflight.verdicts import error, noting, passed, warning
from grpo_trainer.rewards.code.rewards import problem_of
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.rewards.samples import Mark

_ROWS_TRIED = 3
_ROWS_SEARCHED = 20


def check_rewards(
    spec: GRPORunSpec,
    context: GradingContext,
    questions: Questions | None,
    columns: Sequence[str],
    tokenizer: Any | None,
) -> list[Check]:
    """The checks `answers` and `rewards`. With no `questions`, users' own rewards are still imported."""
    found: list[Check] = []
    usable: dict[str, Sequence[int]] = {}
    if spec.rewards and not any(reward.weight for reward in spec.rewards):
        found.append(error("rewards", "NoReward", "Every reward has the weight 0. Give one a weight."))
    for reward in spec.rewards:
        if reward.name == "custom":
            with noting("rewards", found):
                found += check_own_reward(reward, spec, context, questions, tokenizer)
        elif reward.name == "judge":
            found += _check_judge(reward, spec, context, questions, columns)
        elif reward.name == "end_state":
            continue  # the check `tasks` plays it
        elif questions and set(required_columns([reward])) <= set(columns):
            # Reading tests needs no sandbox, so they are read even where there is none.
            runs_here = bool(context.sandbox_url) or not reward.runs_code
            with Grader([reward] if runs_here else [], context) as grader:
                positions = questions.sample(1)
                if reward.name in LAYOUT_REWARDS and reward.weight > 0:
                    found += check_layout(reward, list(map(questions.pose, questions.sample(_ROWS_SEARCHED))))
                if has_answers(reward):
                    if (source := source_of(reward)) not in usable:
                        usable[source] = []
                        with noting("answers", found):
                            answers = read_answers(reward, questions)
                            found.append(check_answers(reward, answers, spec.rewards))
                            usable[source] = answers.usable
                    positions = sample(usable[source], _ROWS_SEARCHED)
                if positions and runs_here:
                    with noting("rewards", found):
                        tried = _probes(reward, map(questions.pose, positions), context)
                        found.append(_check_built_in(reward, grader, tried))
    return found


def _check_judge(
    reward: Reward,
    spec: GRPORunSpec,
    context: GradingContext,
    questions: Questions | None,
    columns: Sequence[str],
) -> list[Check]:
    """The endpoint is asked even if the data cannot be read."""
    found: list[Check] = []
    positions = questions.positions if questions else ()
    if questions and reward.column in columns:
        with noting("answers", found):
            answers = read_answers(reward, questions)
            found.append(check_answers(reward, answers, spec.rewards))
            positions = answers.usable
    with noting("rewards", found):
        rows = list(map(questions.pose, sample(positions, _ROWS_TRIED))) if questions else []
        found.append(check_judge("rewards", reward, context, rows))
    return found


def _probes(reward: Reward, rows: Iterator[Posed], context: GradingContext) -> list[Probe]:
    if not reward.runs_code:
        limit = context.max_completion_tokens
        return [probes.for_text(reward, posed, limit) for posed in islice(rows, _ROWS_TRIED)]
    built = (probes.for_code(p, problem_of(reward, p.row)) for p in islice(rows, _ROWS_SEARCHED))
    first = next(built)
    with_right = (probe for some in ([first], built) for probe in some if probe.right)
    return list(islice(with_right, _ROWS_TRIED)) or [first]


def _marks(grader: Grader, probe: Probe) -> list[Mark]:
    marks = [grade.marks[0] for grade in grader.grade([probe.wrong, *probe.right])]
    if any(mark.event == "outages" for mark in marks):
        raise Outage("a known answer could not be graded. If this lasts, read the sandbox router's log.")
    return marks


def _worth(mark: Mark) -> str:
    value = "nothing" if mark.value is None else f"{mark.value:.3g}"
    return f"{value} ({mark.event})" if mark.event else value


def _check_built_in(reward: Reward, grader: Grader, tried: list[Probe]) -> Check:
    summary = ""
    for probe in tried:
        wrong, *rights = _marks(grader, probe)
        if wrong.event == "broken_tests":
            return warning("rewards", "RewardFailed", f"{probe.wrong.place}: {wrong.detail}")
        if not rights and wrong.value is not None:
            return passed("rewards", f"{reward.label} runs, and gives a made-up answer {_worth(wrong)}.")
        right = max(rights or [wrong], key=lambda mark: (mark.value is not None, mark.value or 0))
        summary = f"{reward.label} gives a right answer {_worth(right)} and a wrong one {_worth(wrong)}."
        if right.value is not None and wrong.value is not None and right.value > wrong.value:
            if reward.weight < 0:
                message = f"{summary} Its weight is {reward.weight:g}, so the wrong one wins. Check the sign."
                return warning("rewards", "RewardInverted", message)
            return passed("rewards", summary)
    fix = "Check its parameters and limits, and try it with `grpo score`."
    return warning("rewards", "RewardIndifferent", f"{summary} {fix}")
