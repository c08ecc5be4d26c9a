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
from grpo_trainer.sampling.own_model import drawn, shaped
from grpo_trainer.sampling.prefix_cache import Prefixes, States

_TOKENS_READ_AT_ONCE = 4096
_ATTENTION = {"full_attention", "sliding_attention"}


@dataclass
class _Row:
    key: str
    request: Request
    chance: random.Random
    ids: list[int]
    """Its prompt and its completion so far. The cache has all but the last."""
    logprobs: list[float] = field(default_factory=list)
    entropy: float = 0.0


def _tensors(cache: Any) -> list[torch.Tensor]:
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def _cache(tensors: Sequence[torch.Tensor]) -> Any:
    """With no config, so that no layer forgets tokens that have left its window."""
    return DynamicCache(zip(tensors[::2], tensors[1::2], strict=True))


def _stacked(rows: Sequence[States]) -> list[torch.Tensor]:
    return [
        pad_sequence(list(layer), True, padding_side="left").transpose(1, 2)
        for layer in zip(*rows, strict=True)
    ]


def _of_row(tensors: Sequence[torch.Tensor], row: int, start: int, end: int | None = None) -> States:
    return [tensor_BHTD[row, :, start:end].transpose(0, 1).clone() for tensor_BHTD in tensors]


class ModelSteps:
    """Rows are padded on the left. Each completion follows from its seed, whatever else is in the batch."""

    def __init__(
        self,
        model: Any,
        sampling: Sampling,
        stop_ids: Collection[int],
        text: Callable[[Sequence[int]], str],
        policy_version: int,
    ) -> None:
        if (
            model._is_stateful
            or set(getattr(model.config.get_text_config(), "layer_types", None) or ()) - _ATTENTION
        ):
            raise RunFailure(
                "InvalidSpec",
                "The model has layers other than attention, with which Transformers cannot play episodes. "
                "Use vLLM: set spec.rollout.engine to Sidecar, and give benchmarks a GPU.",
            )
        self._model, self._sampling, self._stop_ids, self._text = model, sampling, stop_ids, text
        self._version, self._prefixes = policy_version, Prefixes()
        self._waiting: dict[str, _Row] = {}
        self._live: list[_Row] = []
        self._cache: Any = None

    def add(self, key: str, request: Request) -> None:
        self._waiting[key] = _Row(key, request, random.Random(request.seed), list(request.prompt_ids))

    def abort(self, key: str) -> None:
        if self._waiting.pop(key, None) is None:
            self._keep([at for at, row in enumerate(self._live) if row.key != key])

    def _forward(self, new: Sequence[Sequence[int]], known: Sequence[int], cache: Any) -> torch.Tensor:
        """Each row has `known` tokens in the cache. Gives the logits of the last column."""
        device = self._model.device
        ids_BT = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in new], True).to(device)
        known_B1, new_B1 = (
            torch.tensor(counts, device=device)[:, None] for counts in (known, list(map(len, new)))
        )
        columns_T = torch.arange(-cache.get_seq_length(), ids_BT.shape[1], device=device)
        logits: torch.Tensor = self._model(
            input_ids=ids_BT,
            attention_mask=((columns_T >= -known_B1) & (columns_T < new_B1)).long(),
            position_ids=known_B1 + torch.minimum(columns_T[-ids_BT.shape[1] :], new_B1 - 1),
            past_key_values=cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits
        return logits[:, -1].float()

    def _read(self) -> dict[tuple[int, ...], States]:
        """The states of some waiting prompts, without their last tokens."""
        found: dict[tuple[int, ...], States] = {}
        unread: dict[tuple[int, ...], int] = {}
        for prompt in dict.fromkeys(tuple(row.ids[:-1]) for row in self._waiting.values()):
            states = self._prefixes.longest(prompt)
            count = len(states[0])
            if count < len(prompt):
                widest = max([len(prompt) - count, *(len(other) - n for other, n in unread.items())])
                # The very first goes alone, since the others are likely to start as it does.
                if unread and (self._cache is None or widest * (len(unread) + 1) > _TOKENS_READ_AT_ONCE):
                    continue
                unread[prompt] = count
            found[prompt] = states
        if unread:
            cache = _cache(_stacked([found[prompt] for prompt in unread]) if any(unread.values()) else [])
            self._forward([prompt[count:] for prompt, count in unread.items()], list(unread.values()), cache)
            for row, (prompt, count) in enumerate(unread.items()):
                start = max(unread.values()) - count
                found[prompt] = _of_row(_tensors(cache), row, start, start + len(prompt))
                self._prefixes.keep(prompt, found[prompt])
        return found

    def _admit(self) -> None:
        if not self._prefixes:  # a prompt of one token has no states of its own to show their shapes
            self._forward([[0]], [0], cache := _cache([]))
            self._prefixes.keep([0], _of_row(_tensors(cache), 0, 0))
        states = self._read()
        rows = [
            self._waiting.pop(row.key)
            for row in list(self._waiting.values())
            if tuple(row.ids[:-1]) in states
        ]
        parts = [_tensors(self._cache)] if self._live else []
        parts.append(_stacked([states[tuple(row.ids[:-1])] for row in rows]))
        width = max(part[0].shape[2] for part in parts)
        self._cache = _cache(
            [
                torch.cat([pad(t, (0, 0, width - t.shape[2], 0)) for t in layer])
                for layer in zip(*parts, strict=True)
            ]
        )
        self._live += rows

    def _keep(self, places: Sequence[int]) -> None:
        self._live = [self._live[at] for at in places]
        width = max((len(row.ids) - 1 for row in self._live), default=0)
        self._cache = _cache(
            [t[list(places), :, t.shape[2] - width :] for t in _tensors(self._cache)] if places else []
        )

    def _has_stopped(self, row: _Row) -> bool:
        if row.ids[-1] in self._stop_ids or not row.request.stop:
            return row.ids[-1] in self._stop_ids
        # A token is at least a byte.
        most = min(max(len(stop.encode()) for stop in row.request.stop) + 1, len(row.logprobs))
        tail = self._text(row.ids[-most:])
        return any(stop in tail for stop in row.request.stop)

    def _rollout(self, row: _Row, *, is_cut: bool) -> Rollout:
        request, count = row.request, len(row.logprobs)
        entropy = row.entropy / count if request.with_entropy else None
        return Rollout(
            request.prompt_ids,
            row.ids[-count:],
            row.logprobs,
            request.group,
            self._version,
            is_cut=is_cut,
            entropy=entropy,
        )

    @torch.no_grad()
    def step(self) -> list[tuple[str, Rollout]]:
        if self._waiting:
            self._admit()
        live = self._live
        logits_BV = self._forward(
            [row.ids[-1:] for row in live], [len(row.ids) - 1 for row in live], self._cache
        )
        logits_BV = shaped(logits_BV, (row.ids for row in live), self._sampling)
        tokens = (
            drawn(logits_BV, [row.chance for row in live])
            if self._sampling.temperature
            else logits_BV.argmax(-1).tolist()
        )
        logprobs_BV = logits_BV.log_softmax(-1)
        entropies = [0.0] * len(live)
        if any(row.request.with_entropy for row in live):
            likeliest_BK = logprobs_BV.topk(min(ALTERNATIVES, logprobs_BV.shape[1])).values
            entropies = torch.special.entr(likeliest_BK.exp()).sum(-1).tolist()
        logprobs = logprobs_BV[range(len(live)), tokens].tolist()
        ended, going = [], []
        for at, row in enumerate(live):
            row.ids.append(tokens[at])
            row.logprobs.append(logprobs[at])
            row.entropy += entropies[at]
            has_stopped = self._has_stopped(row)
            if has_stopped or len(row.logprobs) >= (
                row.request.max_tokens or self._sampling.max_completion_tokens
            ):
                self._prefixes.keep(row.ids[:-1], _of_row(_tensors(self._cache), at, 1 - len(row.ids)))
                ended.append((row.key, self._rollout(row, is_cut=not has_stopped)))
            else:
                going.append(at)
        if ended:
            self._keep(going)
        return ended
