"""One completion, put together from the stretches that servers return when new weights interrupt them."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from grpo_api.base import Json
from grpo_trainer.core.rollout import Request, Rollout, mean_entropy, seed_of
from grpo_trainer.sampling.vllm_parameters import is_cut


class Completion:
    def __init__(
        self, request: Request, limit: int, stop_ids: Collection[int], text: Callable[[Sequence[int]], str]
    ) -> None:
        """`limit` is the run's, for a request that has none of its own."""
        self._request, self._limit = request, request.max_tokens or limit
        self._stop_ids, self._text = stop_ids, text
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._entropies: list[float] = []
        self._versions: list[tuple[int, int]] = []

    @property
    def rest(self) -> Request:
        """The request for what is still missing."""
        request, done = self._request, len(self.ids)
        if not done:
            return request
        # With the same seed, the new tokens would repeat the draws of the first ones.
        seed, prompt = seed_of(request.seed, done), [*request.prompt_ids, *self.ids]
        return replace(request, prompt_ids=prompt, seed=seed, max_tokens=self._limit - done)

    def add(self, choice: Json, version: int) -> Rollout | None:
        """Takes vLLM's answer to `rest`. Returns the whole completion if that has ended it."""
        seam, ids, reason = len(self.ids), choice.get("token_ids") or [], choice["finish_reason"]
        if ids:
            found = choice["logprobs"]
            self.ids += ids
            self._logprobs += [math.nan if value is None else value for value in found["token_logprobs"]]
            if self._request.with_entropy:
                self._entropies += [mean_entropy([each.values()]) for each in found["top_logprobs"]]
            if not self._versions or self._versions[-1][1] != version:
                self._versions.append((seam, version))
        if (end := self._stop_across(seam)) is not None:
            return self._rollout(end, is_cut=False)
        if reason != "abort":
            return self._rollout(len(self.ids), is_cut=is_cut(reason))
        if ids and ids[-1] in self._stop_ids:
            return self._rollout(len(self.ids), is_cut=False)
        return self._rollout(len(self.ids), is_cut=True) if len(self.ids) >= self._limit else None

    def _stop_across(self, seam: int) -> int | None:
        """Finds the end of a stop string that began before the seam, where vLLM has taken it for prompt."""
        if not (seam and self._request.stop):
            return None
        longest = max(len(stop.encode()) for stop in self._request.stop)  # a token is at least a byte
        for end in range(seam + 1, min(seam + longest, len(self.ids)) + 1):
            tail = self._text(self.ids[max(end - longest - 1, 0) : end])
            if any(stop in tail for stop in self._request.stop):
                return end
        return None

    def _rollout(self, end: int, *, is_cut: bool) -> Rollout:
        (_, first), *later = (pair for pair in self._versions if pair[0] < end)
        return Rollout(
            self._request.prompt_ids,
            self.ids[:end],
            self._logprobs[:end],
            self._request.group,
            first,
            is_cut=is_cut,
            entropy=sum(self._entropies[:end]) / end if self._request.with_entropy else None,
            later_versions=tuple(later),
        )
