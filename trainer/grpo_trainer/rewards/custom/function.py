"""A user's function as the trainer sees it: it gets the form of input that it wants, and a deadline."""

from collections.abc import Callable
from dataclasses import replace

from grpo_api.rewards import DEFAULT_FUNCTION_SECONDS, Reward
from grpo_trainer.rewards.custom.arguments import Arguments
from grpo_trainer.rewards.custom.process import FunctionProcess
from grpo_trainer.rewards.custom.protocol import Call, Failure, Reply


class Function:
    """Calls a user's function, with a deadline and with the form of input that it wants: text or messages."""

    def __init__(self, reward: Reward, process: FunctionProcess, on_progress: Callable[[], None]) -> None:
        self._process, self._on_progress = process, on_progress
        self._timeout_seconds = reward.timeout_seconds or DEFAULT_FUNCTION_SECONDS
        self._stated_input = reward.input
        self._found_input: str | None = None
        self._seconds_per_completion = 0.0

    async def call(self, arguments: Arguments, *, patience: float = 1) -> Reply:
        """Makes one call. `patience` is the share of timeoutSeconds that it gets."""
        if self._stated_input == "Text":
            return await self._send(arguments.call_with_text, patience)
        if self._stated_input or self._found_input == "Messages" or not arguments.could_be_text:
            return await self._send(arguments.call, patience)
        if self._found_input is None:
            return await self._find_input(arguments, patience)
        reply = await self._send(arguments.call_with_text, patience)
        if isinstance(reply.values, Failure) and reply.values.kind == "error":
            self._found_input = None  # it may have come to a row whose messages it reads
        return reply

    async def _find_input(self, arguments: Arguments, patience: float) -> Reply:
        """Offers messages, and then strings to a function that did not read them."""
        first = await self._send(replace(arguments.call, watches_messages=True), patience)
        failure = first.values if isinstance(first.values, Failure) else None
        if failure and failure.kind in ("timeout", "crash"):
            return first
        if first.reading == "looked_up" or (first.reading == "copied" and not failure):
            self._found_input = "Messages"
            return first
        second = await self._send(arguments.call_with_text, patience)
        if isinstance(second.values, Failure):
            return first if first.reading == "copied" else second
        # Equal values prove nothing: a function may read only the completions of some rows.
        if second.values != first.values:
            self._found_input = "Text"
        return second

    async def _send(self, call: Call, patience: float) -> Reply:
        # timeoutSeconds is for one completion. Several get more time, by what they have needed so far.
        usual_seconds = 2 * call.size * self._seconds_per_completion if call.size > 1 else 0
        reply = await self._process.call(call, patience * self._timeout_seconds + usual_seconds)
        if not isinstance(reply.values, Failure):
            pace = reply.seconds / call.size
            self._seconds_per_completion = max(pace, 0.8 * self._seconds_per_completion + 0.2 * pace)
        self._on_progress()
        return reply
