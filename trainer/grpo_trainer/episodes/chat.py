"""Builds the prompts of a conversation around the tokens that the model sampled, and reads its replies."""

import json
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from grpo_api.base import Json
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.data.markers import THINK
from grpo_trainer.data.template import ReplyStart, Template
from grpo_trainer.data.tool_output import ToolOutput
from grpo_trainer.episodes.replies import THINKING_MARKERS, Reply, read_reply, split_thinking
from grpo_trainer.episodes.tool_use import ToolUse

_PROMPTS_KEPT = 1024
_STANDS_FOR = {"<|eom_id|>": "<|eot_id|>"}
"""Llama ends a call with a token of its own, where its template writes the usual one."""


def _before(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


class Chat:
    """A chat turns messages into tokens and back. Any thread may use it.

    `prefill` is text that starts the model's reply.
    """

    def __init__(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer, template_args)
        self._tool_use, self._tool_output = ToolUse(self._template), ToolOutput(self._template)
        self._lock = threading.Lock()  # a fast tokenizer can be borrowed by one thread at a time
        # The members of a group, and the turns of an episode, ask for the same again and again.
        self._encoded = lru_cache(_PROMPTS_KEPT)(self._encode)

    def text(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        with self._lock:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))

    def reply_start(self, prompt_ids: Sequence[int]) -> ReplyStart:
        with self._lock:
            return self._template.reply_start(prompt_ids)

    def tool_form(self, tools: Sequence[Json]) -> str | None:
        """Names the form in which the model calls these tools, such as `hermes`.

        It is None if the chat template does not show the tools or their results, or if the calls that it
        writes cannot be read back.
        """
        with self._lock:
            return self._tool_use.form_name(tools)

    def call_opening(self, name: str | None, identity: str) -> str:
        """Gives the prefill that makes a reply a call of this tool, or with None of any."""
        with self._lock:
            return self._tool_use.call_opening(name, identity)

    def _encode(self, request: str, prefill: str, last_token: int | None) -> tuple[int, ...]:
        messages, tools, new_turn, calls = json.loads(request)
        with self._lock:
            messages = self._tool_output.marked(messages)
            if last_token is None:
                text = self._template.text(self._tool_use.spelled(messages), tools, new_turn=new_turn)
            else:
                text = self._tool_use.after_reply(calls, messages, tools)
        if last_token is not None and not self.text([last_token]):  # the model has ended its turn itself
            end = self.text([last_token], with_special=True)
            ends = [each for each in (end, _STANDS_FOR.get(end)) if each and text.lstrip().startswith(each)]
            text = text.lstrip().removeprefix(ends[0]) if ends else text
        if prefill and text.rstrip().endswith(THINK):
            prefill = "" if prefill == THINK else f"\n</think>\n\n{prefill}"
        with self._lock:
            return tuple(self._tool_output.tokens(text + prefill))

    def opening(
        self, messages: Sequence[Json], tools: Any = None, *, prefill: str = "", new_turn: bool = False
    ) -> Sequence[int]:
        """Gives the tokens of a prompt that is rendered afresh."""
        return self._encoded(json.dumps([messages, tools, new_turn, None]), prefill, None)

    def bridge(
        self,
        completion_ids: Sequence[int],
        following: Sequence[Json],
        *,
        prefill: str = "",
        tools: Any = None,
        calls: Mapping[str, str] | None = None,
    ) -> Sequence[int]:
        """Gives the tokens between two completions: the end of a turn, and the `following` messages.

        `calls` has the name of each tool that the first completion called, by the call's id.
        """
        return self._encoded(json.dumps([following, tools, True, calls or {}]), prefill, completion_ids[-1])

    @cached_property
    def _hidden(self) -> dict[int, str]:
        """These are the special tokens that a reply's text goes without. It keeps those around thinking."""
        with self._lock:
            added, named = self._tokenizer.added_tokens_decoder, set(self._tokenizer.all_special_ids)
        special = {token: str(text) for token, text in added.items() if text.special or token in named}
        return {token: text for token, text in special.items() if text not in THINKING_MARKERS}

    def reply(
        self, rollout: Rollout, start: ReplyStart, tools: Any, *, prefill: str = "", stops: Sequence[str] = ()
    ) -> Reply:
        """Reads a reply, as if the model had written the `prefill`. With no `tools`, calls stay text."""
        ids, opened = rollout.completion_ids, THINK if start.opens_thinking else ""
        visible = self.text([token for token in ids if token not in self._hidden], with_special=True)
        whole = prefill + _before(visible, stops)
        if not tools:
            thinks = opened or whole.lstrip().startswith(THINKING_MARKERS)
            return Reply(whole, split_thinking(opened + whole)[0] if thinks else None)
        with self._lock:
            forms, turn_end = self._tool_use.forms, self._tool_use.turn_end
        written = self.text(ids[:-1] if ids[-1] in self._hidden else ids, with_special=True)
        text = opened + prefill + _before(written, stops)
        reply = read_reply(text, forms, tools, is_cut=rollout.is_cut, turn_end=turn_end)
        if reply.errors or not reply.calls:
            return replace(reply, content=whole)
        content = reply.content.removeprefix(opened)
        for token in self._hidden.keys() & ids:
            content = content.replace(self._hidden[token], "")
        return replace(reply, content=content.strip())
