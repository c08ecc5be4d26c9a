"""Takes the place of the harnesses `null` and `bash`.

Theirs install a program with uv and start it in the runtime for every turn of the user. That needs a network,
which a session lacks, and seconds of CPU time. This loop runs in the worker.
"""

import json
from contextlib import AsyncExitStack
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.bash.harness import BASH_SYSTEM_PROMPT, EDIT_SYSTEM_PROMPT
from verifiers.v1.harnesses.utils.compaction import bound_tool_message
from verifiers.v1.harnesses.utils.core import BASH_TOOL, EDIT_TOOL

from grpo_trainer.workflows.task_sets.worker import shell_tools
from grpo_trainer.workflows.task_sets.worker.tool_servers import ServersConfig, ToolServers

__all__ = ["ChatHarness"]

HARNESS_ID = "grpo_chat"
_DESCRIPTIONS = {"bash": BASH_TOOL, "edit": EDIT_TOOL}
_INSTRUCTIONS = {"bash": BASH_SYSTEM_PROMPT, "edit": EDIT_SYSTEM_PROMPT}

Json = dict[str, Any]


class ChatConfig(ServersConfig):
    own_tools: list[str]
    """Of `bash` and `edit`."""


class _Refused(Exception):
    """The library's proxy serves no more: a limit or a stop was reached, or it has noted an error."""


class _Conversation:
    def __init__(
        self, config: ChatConfig, runtime: Any, http: aiohttp.ClientSession, servers: ToolServers
    ) -> None:
        self._config, self._runtime, self._http, self._servers = config, runtime, http, servers

    async def _post(self, url: str, body: Json) -> Json:
        async with self._http.post(url, json=body) as response:
            if not response.ok:
                raise _Refused(await response.text())
            answer: Json = await response.json()
            return answer

    async def _result(self, name: str, arguments: Any) -> Any:
        try:
            json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
        except ValueError as error:
            return f"error: these arguments cannot be sent: {error}"
        if not isinstance(arguments, dict):
            return "error: give the arguments as a JSON object"
        if name in self._servers:
            return await self._servers.call(name, arguments)
        if name not in self._config.own_tools:
            return f"error: unknown tool {name!r}"
        if name == "edit":
            return await shell_tools.edit(self._runtime, arguments)
        return await shell_tools.bash(self._runtime, arguments, self._config.resolved_env)

    async def _answer(self, call: Json, gate_url: str | None) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        try:
            arguments = json.loads(arguments or "{}")
        except ValueError:
            arguments = None
        if gate_url:  # the task set's hooks may answer in the tool's place, or end the run
            asked = {"tool_call_id": call["id"], "name": name, "arguments": arguments}
            decision = await self._post(gate_url, asked)
            if decision["action"] == "stop":
                raise _Refused(decision["reason"])
            if decision["action"] == "deny":
                return dict(decision["message"])
        content = await self._result(name, arguments)
        return {"role": "tool", "tool_call_id": call["id"], "name": name, "content": content}

    async def go_on(self, endpoint: str, model: str, messages: list[Json], gate_url: str | None) -> None:
        """Returns once the model has replied without a call."""
        tools = [*(_DESCRIPTIONS[name] for name in self._config.own_tools), *self._servers.descriptions]
        request = {"model": model, "messages": messages} | ({"tools": tools} if tools else {})
        while True:
            reply = (await self._post(f"{endpoint}/chat/completions", request))["choices"][0]["message"]
            if not reply.get("tool_calls"):
                return
            messages.append(reply)
            for call in reply["tool_calls"]:
                messages.append(bound_tool_message(await self._answer(call, gate_url)))


class ChatHarness(vf.Harness[ChatConfig]):  # type: ignore[misc]
    APPENDS_SYSTEM_PROMPT = SUPPORTS_MCP = SUPPORTS_RESUME = SUPPORTS_TOOL_INTERCEPTION = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    def _opening(self, data: Any) -> list[Json]:
        system, prompt = self.resolve_prompt(data)
        instructions = " ".join(_INSTRUCTIONS[name] for name in self.config.own_tools)
        system = "\n\n".join(filter(None, (instructions, system)))
        said = [vf.UserMessage(content=prompt)] if isinstance(prompt, str) else list(prompt or ())
        # A conversation that is resumed has its system message already.
        if system and not (said and said[0].role == "system" and said[0].content == system):
            said.insert(0, vf.SystemMessage(content=system))
        return list(map(message_to_wire, said))

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        config = self.config
        servers = ToolServers(mcp_urls, config)
        # The trainer limits the episode's time.
        http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {secret}"}, timeout=aiohttp.ClientTimeout()
        )
        async with http, AsyncExitStack() as stack:
            await servers.connect(stack, set(config.own_tools))
            conversation = _Conversation(config, runtime, http, servers)
            try:
                await conversation.go_on(endpoint, ctx.model, self._opening(data), tool_interception_url)
            except _Refused as refusal:
                # As in the library's own loop, a conversation that has run out of room is scored as it is.
                if "context_length_exceeded" not in str(refusal):
                    return vf.ProgramResult(1, "", str(refusal))
        return vf.ProgramResult(0, "", "")
