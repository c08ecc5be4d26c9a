"""The workflows that a spec can name. They use nothing that users' own cannot."""

import asyncio
import re
from typing import Any

import openai

from grpo_api.episodes import RewardedEnding
from grpo_trainer.rewards import countdown
from grpo_trainer.workflows import MODEL, Caller, Outcome, Task

_FEEDBACK = "That is not right. Check your work, and answer again."
_RULES = (
    "Use each of the numbers {nums} exactly once, with + - * / and brackets, to write an expression that "
    "equals {target}."
)


async def _reply(caller: Caller, messages: list[Any], tools: list[Any] | None = None) -> str:
    """Calls the model, which is shown the tools. Nothing here runs one, so a call stays in the text."""
    options: dict[str, Any] = {"tools": tools, "tool_choice": "none"} if tools else {}
    completion = await caller.client.chat.completions.create(model=MODEL, messages=messages, **options)
    return completion.choices[0].message.content or ""


async def single_turn(task: Task) -> float | None:
    return await task.grade(await _reply(task, task.messages, task.tools))


async def multi_turn(
    task: Task, *, success_reward: float, max_turns: int = 3, feedback: str = _FEEDBACK
) -> Outcome | None:
    """Asks again after each wrong answer.

    Only the last answer counts. A sum would pay for failing often in the right format.
    """
    messages, reward = task.messages, None
    ending: RewardedEnding = "MaxTurns"
    for turn in range(max_turns):
        try:
            reply = await _reply(task, messages, task.tools)
        except openai.BadRequestError as error:
            if not turn or error.code != "context_length_exceeded":
                raise
            ending = "PromptTooLong"
            break
        if (reward := await task.grade(reply)) is None or reward >= success_reward:
            ending = "Done"
            break
        messages = [*messages, {"role": "assistant", "content": reply}, {"role": "user", "content": feedback}]
    return None if reward is None else Outcome(reward, ending=ending)


def _chosen_answer(reply: str, count: int) -> int | None:
    """Gives the place, from 0, of the answer that a judge names by its number from 1."""
    text = (countdown.answer_in(reply) or "").strip()
    return int(text) - 1 if re.fullmatch("[0-9]{1,4}", text) and 1 <= int(text) <= count else None


async def solver_judge(task: Task, *, system_prompt: str | None, solvers: int = 2) -> dict[Caller, float]:
    numbers, target = countdown.problem_of(task.row)
    rules = _RULES.format(nums=", ".join(map(str, numbers)), target=target)
    system = [{"role": "system", "content": system_prompt}] if system_prompt else []
    question = f"{rules} Think it through, then give the expression alone as <answer>(1 + 2) * 3</answer>."
    callers = [task.trajectory("solver") for _ in range(solvers)]
    messages = task.messages or [*system, {"role": "user", "content": question}]
    replies = await asyncio.gather(*(_reply(caller, messages, task.tools) for caller in callers))
    answers = list(map(countdown.answer_in, replies))
    rewards = [float(countdown.is_solution(answer, numbers, target)) for answer in answers]

    listed = (
        f"{at}. {' '.join((answer or '').split())[:200] or 'no answer'}"
        for at, answer in enumerate(answers, 1)
    )
    question = "\n".join(
        [
            f"The task was: {rules}",
            "These answers were given:",
            *listed,
            "Which is right? Give its number as <answer>1</answer>.",
        ]
    )
    judge = task.trajectory("judge")
    choice = _chosen_answer(await _reply(judge, [*system, {"role": "user", "content": question}]), solvers)
    return {**dict(zip(callers, rewards, strict=True)), judge: 0.0 if choice is None else rewards[choice]}
