"""A run's tools. Whatever the model asks of them, it gets an answer of a bounded size."""

import json
import time
from collections import Counter
from collections.abc import Sequence

from grpo_api.spec import GRPORunSpec
from grpo_api.tools import Tool, ToolLimits
from grpo_trainer.core.episode import CallRecord
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.tools import sandboxed
from grpo_trainer.tools.functions import load_function
from grpo_trainer.tools.tool import Answer, LoadedTool, Workplace

MAX_OFFERED = 128
_MAX_NAME_CHARS = 100


def shortened(text: str, limit: int) -> str:
    """Keeps at most `limit` characters. The middle goes, since results and errors come last."""
    text = text.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair
    if len(text) <= limit:
        return text
    note = f"\n[cut from {len(text)} characters]\n"
    half = (limit - len(note)) // 2
    return text[:half] + note + text[len(text) - half :]


def _load(tool: Tool, field: str, context: GradingContext) -> list[LoadedTool]:
    if tool.name == "mcp":
        from grpo_trainer.tools.servers import Server  # the SDK takes a second to import

        token = context.service_keys.get(tool.key_ref, "") if tool.key_ref else ""
        return Server(tool, field, token, context).load()
    if tool.name == "custom":
        return [load_function(tool.function or "", field)]
    return [(sandboxed.python if tool.name == "python" else sandboxed.shell)(context)]


class Toolbox:
    def __init__(self, tools: Sequence[LoadedTool], limits: ToolLimits) -> None:
        self.tools, self.limits = {tool.name: tool for tool in tools}, limits
        self.descriptions = [tool.for_template for tool in tools]

    async def _answer(self, name: str, written: str, position: int, workplace: Workplace) -> Answer:
        if position >= (most := self.limits.max_calls_per_turn):
            return Answer(f"Error: not run, since a reply may make {most} calls.", "TooManyCalls")
        if name not in self.tools:
            known = ", ".join(self.tools)
            return Answer(f"Error: there is no tool {name!r:.80}. The tools are: {known}.", "UnknownTool")
        return await self.tools[name].call(json.loads(written), workplace)

    async def call(self, name: str, arguments: str, position: int, workplace: Workplace) -> CallRecord:
        """Makes the call at this position in a reply. `arguments` are a JSON object from the endpoint."""
        began = time.monotonic()
        answer = await self._answer(name, arguments, position, workplace)
        output = shortened(answer.text, self.limits.max_output_characters)
        seconds = round(time.monotonic() - began, 3)
        return CallRecord(shortened(name, _MAX_NAME_CHARS), arguments, output, answer.error, seconds)

    def metrics(self, calls: Sequence[CallRecord]) -> dict[str, float]:
        """Counts one episode's calls."""
        labels = Counter(self.tools[call.name].label for call in calls if call.name in self.tools)
        return {
            "tool_calls": len(calls),
            "tool_errors": sum(call.error is not None for call in calls),
            "malformed_calls": sum(
                call.error in ("Malformed", "UnknownTool", "BadArguments") for call in calls
            ),
            "tool_seconds": sum(call.seconds for call in calls),
            **{f"tool_calls/{tool.label}": labels[tool.label] for tool in self.tools.values()},
        }


def load_toolbox(spec: GRPORunSpec, context: GradingContext) -> Toolbox:
    """Loads the tools of a run with one source. Raises RunFailure or Outage."""
    entries = enumerate(spec.tools or ())
    loaded = [each for at, tool in entries for each in _load(tool, f"spec.tools[{at}]", context)]
    name, count = Counter(each.name for each in loaded).most_common(1)[0]
    if count > 1:
        fix = "Remove or rename one, or leave it out of a server's `only`."
        raise RunFailure("InvalidSpec", f"spec.tools: {count} tools are called {name}. {fix}")
    if len(loaded) > MAX_OFFERED:
        fix = "Choose some of a server's with `only`."
        raise RunFailure("InvalidSpec", f"spec.tools: {len(loaded)} tools are over {MAX_OFFERED}. {fix}")
    return Toolbox(loaded, spec.tool_use)
