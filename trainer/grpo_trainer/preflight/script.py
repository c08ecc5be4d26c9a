"""Plays an episode with a script in the model's place."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from grpo_api.episodes import Episodes
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.sampling.local import LocalSampler

ANSWER = "The answer is 42."


class _Script:
    def __init__(self, replies: Iterable[str], tokenizer: Any, chat: Chat) -> None:
        self._replies, self._tokenizer, self._chat = iter(replies), tokenizer, chat
        self._open: dict[str, Request] = {}

    def add(self, key: str, request: Request) -> None:
        self._open[key] = request

    def abort(self, key: str) -> None:
        self._open.pop(key, None)

    def step(self) -> Iterator[tuple[str, Rollout]]:
        while self._open:
            key, request = self._open.popitem()
            thought = "</think>\n" if self._chat.reply_start(request.prompt_ids).opens_thinking else ""
            text = thought + next(self._replies, ANSWER) + (self._tokenizer.eos_token or "")
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            yield key, Rollout(request.prompt_ids, ids, None, request.group, 0)


def play_scripted(job: Job, replies: Iterable[str], tokenizer: Any, chat: Chat) -> Episode:
    """Once the replies have run out, each further one is `ANSWER`."""
    with closing(LocalSampler(_Script(replies, tokenizer, chat))) as sampler:
        (episode,) = Pool(Episodes(tries=1)).play([Order(job, 0, 0)], sampler, 0)
    return episode
