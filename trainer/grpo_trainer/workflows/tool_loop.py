"""The workflow of a run with `spec.tools`: the model calls them until it answers without a call."""

from collections.abc import Sequence
from contextlib import aclosing, nullcontext
from typing import Any

import openai

from grpo_api.base import Json
from grpo_api.episodes import RewardedEnding
from grpo_api.rewards import Reward
from grpo_trainer.core.episode import CallRecord
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.messages import read_message
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.health.reward_roles import precedence
from grpo_trainer.sessions import Session
from grpo_trainer.tools.tool import Workplace
from grpo_trainer.tools.toolbox import Toolbox
from grpo_trainer.workflows import MODEL, Outcome
from grpo_trainer.workflows.tasks import LiveTask


def require_usable(toolbox: Toolbox, chat: Chat) -> None:
    """Raises RunFailure unless the model can be shown the tools, and its calls be read."""
    if chat.tool_form(toolbox.descriptions) is None:
        raise RunFailure(
            "InvalidSpec",
            "spec.tools: the model's chat template shows no tools, or writes calls in a form that cannot be "
            "read. Name a model that is made for tools, or give a template in spec.model.chatTemplate.",
        )
    question = [{"role": "user", "content": "Hi"}]
    added = len(chat.opening(question, toolbox.descriptions)) - len(chat.opening(question))
    if added >= toolbox.limits.max_tokens:
        raise RunFailure(
            "InvalidSpec",
            f"spec.toolUse.maxTokens: the tools' descriptions alone take {added} of its "
            f"{toolbox.limits.max_tokens} tokens. Raise it, or offer fewer tools.",
        )


async def _run_calls(
    reply: Any, faults: Sequence[str], toolbox: Toolbox, workplace: Workplace, made: list[CallRecord]
) -> list[Json]:
    """Returns the messages that answer a reply. Calls run in turn, as each may need the one before."""
    answers = []
    for position, call in enumerate(reply.tool_calls or ()):
        made.append(await toolbox.call(call.function.name, call.function.arguments, position, workplace))
        answers.append(
            {"role": "tool", "tool_call_id": call.id, "name": made[-1].name, "content": made[-1].output}
        )
    if faults:  # a template may need a call for each result, so this is the user's message
        made.append(CallRecord("", "", f"Error: a tool call cannot be read: {faults[0]}", "Malformed"))
        answers.append({"role": "user", "content": made[-1].output})
    return answers


async def _converse(
    task: LiveTask, toolbox: Toolbox, workplace: Workplace
) -> tuple[list[Json], RewardedEnding]:
    """Returns the messages that follow the prompt, of which the last is a reply."""
    prompt, turns = task.messages, task.conversation.trajectory.steps
    said: list[Any] = []
    answers: list[Any] = []
    options: dict[str, Any] = {"model": MODEL, "tools": toolbox.descriptions}
    while True:
        try:
            completion = await task.client.chat.completions.create(
                messages=[*prompt, *said, *answers], **options
            )
        except openai.BadRequestError as error:
            if said and error.code == "context_length_exceeded":
                return said, "PromptTooLong"
            raise
        (choice,) = completion.choices
        said += [*answers, choice.message.model_dump(exclude_none=True)]
        faults = getattr(choice, "tool_call_errors", None) or ()
        if choice.finish_reason == "length":
            return said, "ReplyTooLong"
        if not (choice.message.tool_calls or faults):
            return said, "Done"
        if len(turns) >= toolbox.limits.max_turns:
            return said, "MaxTurns"
        turns[-1].calls = made = list[CallRecord]()
        answers = await _run_calls(choice.message, faults, toolbox, workplace, made)


def _main_reward(rewards: Sequence[Reward]) -> Reward:
    return max(rewards, key=lambda reward: precedence(reward.label, reward.weight))


async def use_tools(toolbox: Toolbox, rewards: Sequence[Reward], task: LiveTask) -> Outcome | None:
    """Only the last reply is graded, so an answer that a tool prints earns nothing."""
    workplace = Workplace(toolbox.limits.timeout_seconds)
    is_task = any(reward.name == "end_state" for reward in rewards)
    async with task.workspace() if is_task else nullcontext() as session, aclosing(workplace):
        if session:
            workplace.provide(Session, session)
        (*earlier, last), ending = await _converse(task, toolbox, workplace)
    reward = await task.grade(last.get("content") or "", earlier=list(map(read_message, earlier)))
    if reward is None:
        return None
    calls = [call for turn in task.conversation.trajectory.steps for call in turn.calls]
    main = task.reward_values.get(f"rewards/{_main_reward(rewards).label}")
    is_success = main is not None and main >= toolbox.limits.success_reward
    return Outcome(reward, is_success, ending, toolbox.metrics(calls))
