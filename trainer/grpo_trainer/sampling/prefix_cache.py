"""Keeps the keys and values of recent sequences, so that a turn reads only what it adds."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch

_MOST_BYTES = 2**30

States = list[torch.Tensor]
"""The keys and the values of each layer in turn, each by token and then by head."""


def _key(ids: Sequence[int]) -> bytes:
    return np.asarray(ids, np.int32).tobytes()


def _shared_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // 4
    differs = np.frombuffer(first, np.int32, count) != np.frombuffer(second, np.int32, count)
    return int(differs.argmax()) if differs.any() else count


class PrefixCache:
    """Holds the states of sequences up to a limit of bytes, and drops those that were used longest ago."""

    def __init__(self) -> None:
        self._states: OrderedDict[bytes, States] = OrderedDict()
        self._sorted: list[bytes] = []
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._states)

    def longest(self, ids: Sequence[int]) -> States:
        """Gives the states of as many of these tokens as are known. Empty while nothing is kept."""
        key = _key(ids)
        at = bisect.bisect_left(self._sorted, key)  # what shares most with it is next to it
        count, found = max(
            ((_shared_tokens(key, k), k) for k in self._sorted[max(at - 1, 0) : at + 1]), default=(0, None)
        )
        if found is None:
            return []
        self._states.move_to_end(found)
        return [state_THD[:count] for state_THD in self._states[found]]

    def keep(self, ids: Sequence[int], states: States) -> None:
        if (key := _key(ids)) in self._states:
            return
        self._states[key] = states
        bisect.insort(self._sorted, key)
        self._bytes += sum(state.nbytes for state in states)
        while self._bytes > _MOST_BYTES and len(self._states) > 1:
            key, oldest = self._states.popitem(last=False)
            self._sorted.remove(key)
            self._bytes -= sum(state.nbytes for state in oldest)
