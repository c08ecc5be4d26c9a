"""Builds the prompts of a conversation around the tokens that the model sampled."""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from grpo_api.base import Json
from grpo_trainer.data.markers import THINK
from grpo_trainer.data.template import ReplyStart, Template

_PROMPTS_KEPT = 1024


class Chat:
    """A chat turns messages into tokens and back. Any thread may use it.

    `prefill` is text that starts the model's reply.
    """

    def __init__(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._template = tokenizer, Template(tokenizer, template_args)
        self._lock = threading.Lock()  # a fast tokenizer can be borrowed by one thread at a time
        # The members of a group, and the turns of an episode, ask for the same again and again.
        self._encoded = lru_cache(_PROMPTS_KEPT)(self._encode)

    def text(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        with self._lock:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))

    def reply_start(self, prompt_ids: Sequence[int]) -> ReplyStart:
        with self._lock:
            return self._template.reply_start(prompt_ids)

    def _encode(self, request: str, prefill: str, last_token: int | None) -> tuple[int, ...]:
        messages, tools, new_turn = json.loads(request)
        template = self._template
        with self._lock:
            if last_token is None:
                text = template.text(messages, tools, new_turn=new_turn)
            else:
                text = template.after_reply(messages)
        if last_token is not None and not self.text([last_token]):  # the model has ended its turn itself
            end = self.text([last_token], with_special=True)
            text = text.lstrip().removeprefix(end) if end and text.lstrip().startswith(end) else text
        if prefill and text.rstrip().endswith(THINK):
            prefill = "" if prefill == THINK else f"\n</think>\n\n{prefill}"
        with self._lock:
            return tuple(template.tokens(text + prefill))

    def opening(
        self, messages: Sequence[Json], tools: Any = None, *, prefill: str = "", new_turn: bool = False
    ) -> Sequence[int]:
        """Gives the tokens of a prompt that is rendered afresh."""
        return self._encoded(json.dumps([messages, tools, new_turn]), prefill, None)

    def bridge(
        self, completion_ids: Sequence[int], following: Sequence[Json], *, prefill: str = ""
    ) -> Sequence[int]:
        """Gives the tokens between two completions: the end of a turn, and the `following` messages."""
        return self._encoded(json.dumps([following, None, True]), prefill, completion_ids[-1])
