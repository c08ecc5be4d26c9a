"""Continuous batching with a Transformers model: a completion can join or leave at any token."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import ALTERNATIVES, Request, Rollout
from grpo_trainer.sampling.drawing import draw_tokens, process_logits
from grpo_trainer.sampling.prefix_cache import PrefixCache, States

_TOKENS_READ_AT_ONCE = 4096
_ATTENTION = {"full_attention", "sliding_attention"}

_Prompt = tuple[int, ...]


@dataclass
class _Row:
    key: str
    request: Request
    generator: random.Random
    ids: list[int]
    """Its prompt and its completion so far. The cache has all but the last."""
    logprobs: list[float] = field(default_factory=list)
    entropy_sum: float = 0.0

    @property
    def completion_length(self) -> int:
        return len(self.ids) - len(self.request.prompt_ids)


def has_only_attention(model: Any) -> bool:
    """Says whether the model remembers a sequence only as keys and values, which can be cut and joined."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return not model._is_stateful and set(layer_types) <= _ATTENTION


def require_only_attention(model: Any) -> None:
    if not has_only_attention(model):
        raise RunFailure(
            "InvalidSpec",
            "The model has layers other than attention, with which Transformers cannot play episodes. "
            "Use vLLM: set spec.rollout.engine to Sidecar, and give benchmarks a GPU.",
        )


def _cache_of(rows: Sequence[States]) -> Any:
    """Makes a cache with no config, so that no layer forgets tokens that have left its window."""
    shapes = next((states for states in rows if states), [])
    filled = [states or [state_THD[:0] for state_THD in shapes] for states in rows]
    tensors = [
        pad_sequence(list(layer), batch_first=True, padding_side="left").transpose(1, 2)
        for layer in zip(*filled, strict=True)
    ]
    return DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))


def _states_of(cache: Any, row: int, length: int) -> States:
    tensors = (tensor for layer in cache.layers for tensor in (layer.keys, layer.values))
    return [tensor_BHTD[row, :, -length:].transpose(0, 1).clone() for tensor_BHTD in tensors]


def _select_rows(cache: Any, rows: Sequence[int], width: int) -> None:
    """Keeps these rows and the last `width` tokens. It goes by layer, so the cache is never held twice."""
    rows_B = torch.tensor(rows, device=cache.layers[0].keys.device)
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, -width:].index_select(0, rows_B)
        layer.values = layer.values[:, :, -width:].index_select(0, rows_B)
        if layer.is_sliding:
            layer.cumulative_length = width


def _append_rows(cache: Any, other: Any) -> None:
    """Moves the rows of `other` to the end of `cache`."""
    length = max(cache.get_seq_length(), other.get_seq_length())

    def joined(*parts: torch.Tensor) -> torch.Tensor:
        width = max(part_BHTD.shape[2] for part_BHTD in parts)
        return torch.cat([pad(part_BHTD, (0, 0, width - part_BHTD.shape[2], 0)) for part_BHTD in parts])

    for layer in cache.layers:
        new = other.layers.pop(0)
        layer.keys, layer.values = joined(layer.keys, new.keys), joined(layer.values, new.values)
        if layer.is_sliding:
            layer.cumulative_length = length


class ModelSteps:
    """Advances a batch of completions, padded on the left. Each follows from its own seed alone.

    A prompt is read once for all requests that wait with it. With `for_episodes`, what has been read and
    written is kept for later turns, and rollouts have their log-probabilities. Single answers need neither.
    """

    def __init__(
        self,
        model: Any,
        sampling: Sampling,
        stop_ids: Collection[int],
        text: Callable[[Sequence[int]], str],
        policy_version: int,
        *,
        for_episodes: bool = True,
    ) -> None:
        require_only_attention(model)
        self._model, self._sampling, self._stop_ids, self._text = model, sampling, stop_ids, text
        self._version, self._for_episodes = policy_version, for_episodes
        self._device = model.device
        self._prefixes = PrefixCache()
        self._waiting: dict[str, _Row] = {}
        self._live: list[_Row] = []
        self._cache: Any = None

    def add(self, key: str, request: Request) -> None:
        self._waiting[key] = _Row(key, request, random.Random(request.seed), list(request.prompt_ids))

    def abort(self, key: str) -> None:
        if self._waiting.pop(key, None) is None:
            self._keep([at for at, row in enumerate(self._live) if row.key != key])

    @torch.no_grad()
    def step(self) -> list[tuple[str, Rollout]]:
        self._draw(self._next_logits())
        ended, going = [], []
        for at, row in enumerate(self._live):
            has_stopped = self._has_stopped(row)
            limit = row.request.max_tokens or self._sampling.max_completion_tokens
            if not has_stopped and row.completion_length < limit:
                going.append(at)
                continue
            ended.append((row.key, self._rollout(row, is_cut=not has_stopped)))
            if self._for_episodes:
                self._prefixes.keep(row.ids[:-1], _states_of(self._cache, at, len(row.ids) - 1))
        if ended:
            self._keep(going)
        return ended

    def _next_logits(self) -> torch.Tensor:
        """Gives the logits of every live row, after some of those that wait have joined."""
        if not self._live:
            return self._admit()
        logits_BV = self._forward([row.ids for row in self._live], 1, self._cache)
        return torch.cat([logits_BV, self._admit()]) if self._waiting else logits_BV

    def _forward(self, sequences: Sequence[Sequence[int]], width: int, cache: Any) -> torch.Tensor:
        """Reads the last `width` tokens of each sequence, whose others are cached. Gives the next logits."""
        tails = [ids[-width:] for ids in sequences]
        ids_BT = torch.tensor([[0] * (width - len(tail)) + list(tail) for tail in tails], device=self._device)
        lengths_B1 = torch.tensor([[len(ids)] for ids in sequences], device=self._device)
        # Padding has negative positions.
        positions_BT = lengths_B1 + torch.arange(-cache.get_seq_length() - width, 0, device=self._device)
        logits_BTV: torch.Tensor = self._model(
            input_ids=ids_BT,
            attention_mask=(positions_BT >= 0).long(),
            position_ids=positions_BT[:, -width:].clamp(min=0),
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits_BTV[:, -1].float()

    def _choose_prompts(self) -> tuple[dict[_Prompt, States], int]:
        """Gives the prompts to read in one pass, with what is known of each, and the most that one lacks."""
        chosen: dict[_Prompt, States] = {}
        width = 0
        for prompt in dict.fromkeys(tuple(row.ids) for row in self._waiting.values()):
            states = self._prefixes.longest(prompt[:-1])  # the last token is read for its logits
            unread = len(prompt) - len(states[0]) if states else len(prompt)
            if chosen and max(width, unread) * (len(chosen) + 1) > _TOKENS_READ_AT_ONCE:
                continue
            chosen[prompt], width = states, max(width, unread)
            if self._for_episodes and not self._prefixes:
                break  # the very first goes alone, since the others are likely to start as it does
        return chosen, width

    def _admit(self) -> torch.Tensor:
        """Reads some of the prompts that wait, and makes their rows live. Gives those rows' logits."""
        prompts, width = self._choose_prompts()
        # All read as many tokens as the one that lacks most, so that no padding falls inside a row.
        known = [
            [state_THD[: len(prompt) - width] for state_THD in states] if len(prompt) > width else []
            for prompt, states in prompts.items()
        ]
        # Only a later turn could need the tokens that have left a layer's window.
        cache = _cache_of(known) if self._for_episodes else DynamicCache(config=self._model.config)
        logits_BV = self._forward(list(prompts), width, cache)
        places = {prompt: at for at, prompt in enumerate(prompts)}
        if self._for_episodes:
            for prompt, at in places.items():
                self._prefixes.keep(prompt, _states_of(cache, at, len(prompt)))
        rows = [row for row in self._waiting.values() if tuple(row.ids) in places]
        sources = [places[tuple(row.ids)] for row in rows]
        _select_rows(cache, sources, cache.get_seq_length())
        if self._live:
            _append_rows(self._cache, cache)
        else:
            self._cache = cache
        self._live += [self._waiting.pop(row.key) for row in rows]
        return logits_BV[sources]

    def _keep(self, places: Sequence[int]) -> None:
        """Drops every live row but these."""
        self._live = [self._live[at] for at in places]
        if self._live:
            _select_rows(self._cache, places, max(len(row.ids) for row in self._live) - 1)
        else:
            self._cache = None

    def _draw(self, logits_BV: torch.Tensor) -> None:
        """Adds a token to each live row."""
        live = self._live
        logits_BV = process_logits(logits_BV, (row.ids for row in live), self._sampling)
        if self._sampling.temperature == 0:
            tokens = logits_BV.argmax(-1).tolist()
        else:
            tokens = draw_tokens(logits_BV, [row.generator for row in live])
        for row, token in zip(live, tokens, strict=True):
            row.ids.append(token)
        needs_entropy = any(row.request.with_entropy for row in live)
        if not (self._for_episodes or needs_entropy):
            return
        logprobs_BV = logits_BV.log_softmax(-1)
        for row, logprob in zip(live, logprobs_BV[range(len(live)), tokens].tolist(), strict=True):
            row.logprobs.append(logprob)
        if needs_entropy:
            likeliest_BK = logprobs_BV.topk(min(ALTERNATIVES, logprobs_BV.shape[1])).values
            entropies = torch.special.entr(likeliest_BK.exp()).sum(-1).tolist()
            for row, entropy in zip(live, entropies, strict=True):
                row.entropy_sum += entropy

    def _has_stopped(self, row: _Row) -> bool:
        if row.ids[-1] in self._stop_ids:
            return True
        if not row.request.stop:
            return False
        longest_stop = max(len(stop.encode()) for stop in row.request.stop)  # a token is at least a byte
        tail = self._text(row.ids[-min(longest_stop + 1, row.completion_length) :])
        return any(stop in tail for stop in row.request.stop)

    def _rollout(self, row: _Row, *, is_cut: bool) -> Rollout:
        request = row.request
        return Rollout(
            request.prompt_ids,
            row.ids[len(request.prompt_ids) :],
            row.logprobs if self._for_episodes else None,
            request.group,
            self._version,
            is_cut=is_cut,
            entropy=row.entropy_sum / row.completion_length if request.with_entropy else None,
        )
