"""Builds the prompts of a conversation around the tokens that the model sampled."""

import json
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from grpo_api.base import Json
from grpo_trainer.data.prompts import render
from grpo_trainer.failures import RunFailure
from grpo_trainer.rewards.thinking import opens_thinking, tokens_open_thinking

_REPLY = "\ue000reply\ue001"
_THINK = "<think>"
_PROMPTS_KEPT = 1024


class Chat:
    """Any thread may use it. `prefill` is text that starts the model's reply."""

    def __init__(self, tokenizer: Any, template_args: Mapping[str, Any] | None) -> None:
        self._tokenizer, self._template_args = tokenizer, dict(template_args or {})
        self._lock = threading.Lock()  # a fast tokenizer can be borrowed by one thread at a time
        # The members of a group, and the turns of an episode, ask for the same again and again.
        self._encoded = lru_cache(_PROMPTS_KEPT)(self._encode)

    def text(self, ids: Sequence[int], *, with_special: bool = False) -> str:
        with self._lock:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=not with_special))

    def opens_thinking(self, prompt_ids: Sequence[int]) -> bool:
        with self._lock:
            return tokens_open_thinking(prompt_ids, self._tokenizer)

    def _encode(self, request: str, prefill: str, last_token: int | None) -> tuple[int, ...]:
        messages, tools = json.loads(request)
        options = self._template_args | ({"tools": tools} if tools else {})
        with self._lock:
            (text,) = render(self._tokenizer, [messages], add_generation_prompt=True, **options)
        if last_token is not None:
            _, found, text = text.partition(_REPLY)
            if not found:
                raise RunFailure(
                    "InvalidSpec",
                    "The chat template leaves out the model's earlier replies, so it cannot hold several "
                    "turns. Give another in spec.model.chatTemplate.",
                )
            if not self.text([last_token]):  # a special token: the model has ended its turn itself
                end = self.text([last_token], with_special=True)
                text = text.lstrip().removeprefix(end) if end and text.lstrip().startswith(end) else text
        if prefill and opens_thinking(text):
            prefill = "" if prefill == _THINK else f"\n</think>\n\n{prefill}"
        with self._lock:
            return tuple(
                self._tokenizer(text + prefill, add_special_tokens=False, verbose=False)["input_ids"]
            )

    def opening(self, messages: Sequence[Json], tools: Any = None, *, prefill: str = "") -> Sequence[int]:
        return self._encoded(json.dumps([messages, tools]), prefill, None)

    def bridge(
        self, completion_ids: Sequence[int], following: Sequence[Json], *, prefill: str = ""
    ) -> Sequence[int]:
        """The tokens between a completion and the next: the end of its turn, and the `following` messages."""
        stand_in = [{"role": "user", "content": "."}, {"role": "assistant", "content": _REPLY}]
        return self._encoded(json.dumps([[*stand_in, *following], None]), prefill, completion_ids[-1])
