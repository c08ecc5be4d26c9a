"""Sends answers of known worth through each reward, with the grader and the sandbox that training uses."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from grpo_api.errors import Outage
from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_api.spec import GRPORunSpec
from grpo_trainer.preflight import probes
from grpo_trainer.preflight.answers import Questions, check_answers, has_answers, source_of, usable_rows
from grpo_trainer.preflight.probes import Posed, Probe
from grpo_trainer.preflight.verdicts import error, failed, is_outage, noting, passed, warning
from grpo_trainer.rewards.code.rewards import problem_of
from grpo_trainer.rewards.grader import Grader, GradingContext, RewardError, required_columns
from grpo_trainer.rewards.samples import Mark

_ROWS_TRIED = 3
_ROWS_SEARCHED = 20
_NEEDS_GPU = re.compile(r"\b(?:cuda|nvidia|gpus?|vllm|flash_attn|triton)\b", re.IGNORECASE)


def check_rewards(
    spec: GRPORunSpec,
    context: GradingContext,
    questions: Questions | None,
    columns: Sequence[str],
    tokenizer: Any | None,
) -> list[Check]:
    """The checks `answers` and `rewards`. With no `questions`, users' own rewards are still imported."""
    found: list[Check] = []
    usable: dict[str, dict[int, bool]] = {}
    if spec.rewards and not any(reward.weight for reward in spec.rewards):
        found.append(error("rewards", "NoReward", "Every reward has the weight 0. Give one a weight."))
    for reward in spec.rewards:
        if reward.name == "custom":
            with noting("rewards", found):
                found += _check_own(reward, spec, context, questions, tokenizer)
        elif questions and set(required_columns([reward])) <= set(columns):
            # Reading tests needs no sandbox, so they are read even where there is none.
            runs_here = bool(context.sandbox_url) or not reward.runs_code
            with Grader([reward] * runs_here, context) as grader:
                positions = questions.sample(1)
                if has_answers(reward):
                    if (source := source_of(reward)) not in usable:
                        usable[source] = {}
                        with noting("answers", found):
                            usable[source] = usable_rows(reward, grader, questions)
                            found.append(check_answers(reward, usable[source], questions, spec.rewards))
                    positions = [position for position, ok in usable[source].items() if ok]
                if positions and runs_here:
                    with noting("rewards", found):
                        tried = _probes(reward, map(questions.pose, positions), context)
                        found.append(_check_built_in(reward, grader, tried))
    return found


def _probes(reward: Reward, rows: Iterator[Posed], context: GradingContext) -> list[Probe]:
    if not reward.runs_code:
        limit = context.max_completion_tokens
        return [probes.for_text(reward, posed, limit) for posed in islice(rows, _ROWS_TRIED)]
    built = (probes.for_code(p, problem_of(reward, p.row, 0, False)) for p in islice(rows, _ROWS_SEARCHED))
    first = next(built)
    with_right = (probe for some in ([first], built) for probe in some if probe.right)
    return list(islice(with_right, _ROWS_TRIED)) or [first]


def _marks(grader: Grader, probe: Probe) -> list[Mark]:
    marks = [grade.marks[0] for grade in grader.grade([probe.wrong, *probe.right])]
    if any(mark.event == "outages" for mark in marks):
        raise Outage("a known answer could not be graded. If this lasts, read the sandbox router's log.")
    return marks


def _worth(mark: Mark) -> str:
    return ("nothing" if mark.value is None else f"{mark.value:.3g}") + (
        f" ({mark.event})" * bool(mark.event)
    )


def _check_built_in(reward: Reward, grader: Grader, tried: list[Probe]) -> Check:
    summary = ""
    for probe in tried:
        wrong, *rights = _marks(grader, probe)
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


def _call_own(
    grader: Grader, spec: GRPORunSpec, posed: Posed, texts: list[str], tokenizer: Any
) -> list[Mark]:
    """With a whole group, as in training, since a function may compare its completions."""
    from transformers import TrainerState

    def ids(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False)) if tokenizer else [0]

    group = islice(cycle(texts), spec.algorithm.generations)
    samples = [replace(probes.completed(posed, text), completion_ids=ids(text)) for text in group]
    state = TrainerState(epoch=0, max_steps=spec.training.max_steps or 1, num_train_epochs=1)
    extra = {"trainer_state": state, "log_metric": lambda *_, **__: None, "log_extra": lambda *_, **__: None}
    return [grade.marks[0] for grade in grader.grade(samples, extra)]


def _try_own(
    reward: Reward, grader: Grader, spec: GRPORunSpec, questions: Questions, tokenizer: Any
) -> Check:
    rows = [questions.pose(position) for position in questions.sample(_ROWS_TRIED)]
    texts = [probes.answered(rows[0], "\\boxed{42}").completion, probes.NO_ANSWER, "42"]
    try:
        for posed in rows:
            marks = _call_own(grader, spec, posed, texts, tokenizer)
            if values := [mark.value for mark in marks if mark.value is not None]:
                span = " to ".join(f"{value:.3g}" for value in sorted({min(values), max(values)}))
                return passed("rewards", f"{reward.label} runs, and gives made-up answers {span}.")
    except RewardError as cause:
        if is_outage(cause):
            raise
        # The model may never write these, so only a function that takes none of them is sure to fail.
        for text in texts:
            try:
                _call_own(grader, spec, posed, [text], tokenizer)
            except RewardError:
                continue
            return warning("rewards", "RewardFailed", f"Some completions would end the run: {cause}")
        raise RewardError(f"{posed.place}: {cause}") from cause
    message = f"{reward.label} returned None for made-up answers to {len(rows)} rows."
    return warning("rewards", "RewardIndifferent", f"{message} Check that it returns numbers for real ones.")


def _check_own(
    reward: Reward, spec: GRPORunSpec, context: GradingContext, questions: Questions | None, tokenizer: Any
) -> list[Check]:
    try:
        with Grader([reward], context) as grader:
            return [_try_own(reward, grader, spec, questions, tokenizer)] if questions else []
    except RewardError as cause:
        if spec.workers.gpus and _NEEDS_GPU.search(str(_root(cause))):
            return [warning("rewards", "NotChecked", f"There is no GPU here, which it may need: {cause}")]
        return [failed("rewards", cause)]


def _root(raised: BaseException) -> BaseException:
    return _root(raised.__cause__) if raised.__cause__ else raised
