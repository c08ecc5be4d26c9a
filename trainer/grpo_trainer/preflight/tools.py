"""Plays an episode with each tool, as training will. A script takes the model's place."""

import json
from typing import Any

from grpo_api.base import Json
from grpo_api.preflight import Check
from grpo_api.service_keys import key_refs
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.script import ANSWER, play_scripted
from grpo_trainer.preflight.verdicts import error, passed, warning
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.tools.tool import LoadedTool
from grpo_trainer.tools.toolbox import load_toolbox
from grpo_trainer.workflows.playing import player_with

_MADE_UP: Json = {"string": "1", "integer": 1, "number": 1, "boolean": False, "array": [], "null": None}


def made_up(schema: Any) -> Any:
    """A simple value that fits a JSON Schema, as far as its types, choices and examples tell."""
    if not isinstance(schema, dict):
        return "1"
    if given := schema.get("examples") or schema.get("enum"):
        return given[0]
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        return made_up(choices[0])
    kind = schema.get("type", "string")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind != "object":
        return _MADE_UP.get(kind, "1")
    return {name: made_up(schema.get("properties", {}).get(name)) for name in schema.get("required", ())}


def _script(tool: LoadedTool) -> list[str]:
    """Calls one tool, in the form that is read from any model, and then answers."""
    call = json.dumps({"name": tool.name, "arguments": tool.trial or made_up(tool.parameters)})
    return [f"<tool_call>\n{call}\n</tool_call>", ANSWER]


def _fault(tool: LoadedTool, episode: Episode) -> Check | None:
    if episode.blame == "service":
        return error("tools", "Outage", f"A service that the tool {tool.name} needs is down: {episode.error}")
    if not (calls := [call for turn in episode.steps for call in turn.calls]):
        cause = episode.error or f"It ended as {episode.ending}."
        return error("tools", "ToolFailed", f"An episode did not get to call {tool.name}: {cause}")
    said = f"The tool {tool.name} was called with {calls[0].arguments:.200}, and"
    if calls[0].error and tool.trial:
        return error("tools", "ToolFailed", f"{said} failed: {calls[0].output}")
    if calls[0].error:
        excuse = "These arguments are made up, so this may be as it should."
        return warning("tools", "ToolFailed", f"{said} failed: {calls[0].output:.300} {excuse}")
    if episode.ending == "PromptTooLong":
        fix = "Raise spec.toolUse.maxTokens, or lower maxOutputCharacters."
        return warning("tools", "PromptTooLong", f"{said} its result left no room for a reply. {fix}")
    if episode.ending != "Done" or episode.trajectories[0].flaw == "failed":
        cause = episode.error or "A reward function raised on its answer."
        return warning("tools", "RewardFailed", f"{said} the episode could not be graded: {cause}")
    return None


def check_tools(
    spec: GRPORunSpec, prompts: Prompts, position: int, tokenizer: Any, context: GradingContext
) -> list[Check]:
    """Plays the row at `position`."""
    if any(ref not in context.service_keys for ref in key_refs(spec.rewards)):
        return [warning("tools", "NotChecked", "No episode was played, since a judge's key is not here.")]
    chat, toolbox = Chat(tokenizer, spec.model.chat_template_args), load_toolbox(spec, context)
    can_run = bool(context.sandbox_url) or not spec.runs_code
    tried = [tool for tool in toolbox.tools.values() if can_run and not tool.may_destroy]
    with player_with(spec, toolbox, chat, context) as player:
        job = player.job(prompts, position)
        faults = [
            fault
            for tool in tried
            if (fault := _fault(tool, play_scripted(job, _script(tool), tokenizer, chat)))
        ]
    form, names = chat.tool_form(toolbox.descriptions), ", ".join(tool.name for tool in tried) or "no tool"
    return faults or [passed("tools", f"Calls are read in the form {form}. An episode ran with {names}.")]
