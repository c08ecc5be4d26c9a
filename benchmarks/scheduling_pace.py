"""How long an H100 would take for a model of 7.6 billion parameters, such as Qwen2.5-7B, in bfloat16.

Nothing here was measured. It follows from 990 TFLOPS and 3.35 TB/s, of which decoding is given 50% and 70%,
and training 40%.
"""

import heapq
import math
import random
from collections.abc import Iterable
from statistics import NormalDist
from typing import Generic, TypeVar

T = TypeVar("T")

PROMPT_TOKENS, MEDIAN_TOKENS, MOST_TOKENS = 256, 1000, 16384
_SIGMA = math.log(8) / NormalDist().inv_cdf(0.99)

_PARAMETERS, _CACHE_BYTES_A_TOKEN = 7.6e9, 57_344
_BYTES_A_SECOND, _FLOPS = 0.7 * 3.35e12, 990e12
_READING_WEIGHTS = 2 * _PARAMETERS / _BYTES_A_SECOND
_READING_CACHE = _CACHE_BYTES_A_TOKEN / _BYTES_A_SECOND
_FORWARD = 2 * _PARAMETERS / (0.5 * _FLOPS)
CACHE_TOKENS = (0.9 * 80e9 - 2 * _PARAMETERS) / _CACHE_BYTES_A_TOKEN
TRAINING_A_TOKEN = 8 * _PARAMETERS / (0.4 * _FLOPS)
"""With gradient checkpointing."""
PUBLISHING_SECONDS, LOADING_SECONDS = 3.0, 2.0
"""For which new weights hold up the learner, and each server."""


def length_of(seed: int) -> int:
    """Lengths are log-normal, and their 99th percentile is 8 times their median."""
    return min(math.ceil(random.Random(seed).lognormvariate(math.log(MEDIAN_TOKENS), _SIGMA)), MOST_TOKENS)


def least_sampling_seconds(length: int) -> float:
    """A completion's share of a GPU whose batch is so large that reading the weights costs nothing."""
    return length * (_FORWARD + _READING_CACHE * (PROMPT_TOKENS + length / 2))


class Gpu(Generic[T]):
    """Decodes all its sequences together. A round reads their caches, and the weights once."""

    def __init__(self) -> None:
        self._rounds, self._context, self._owed = 0.0, 0.0, 0.0
        self._running: list[tuple[float, int, float, T]] = []
        """A heap of the round that ends each sequence, a tie-breaker, its context then, and its key."""
        self.tokens = 0.0

    def add(self, key: T, context: int, tokens: int, uncached: float) -> None:
        heapq.heappush(self._running, (self._rounds + tokens, id(key), context + tokens, key))
        self._context += context
        self._owed += uncached * _FORWARD
        if self._context > CACHE_TOKENS:
            raise RuntimeError("The KV cache is full, and preemption is not simulated.")

    def _terms(self) -> tuple[float, float]:
        """`m` more rounds take `first * m + second * m**2` seconds."""
        count = len(self._running)
        first = max(_READING_WEIGHTS, count * _FORWARD) + _READING_CACHE * self._context
        return first, _READING_CACHE * count / 2

    def seconds_to_next_end(self) -> float:
        if not self._running:
            return math.inf
        (first, second), rounds = self._terms(), self._running[0][0] - self._rounds
        return self._owed + first * rounds + second * rounds**2

    def work(self, seconds: float) -> list[T]:
        """Returns the sequences that end in that time."""
        ended = []
        while self._running and (needed := self.seconds_to_next_end()) <= seconds:
            seconds, self._owed = seconds - needed, 0
            self._decode(self._running[0][0] - self._rounds)
            *_, context, key = heapq.heappop(self._running)
            self._context -= context
            ended.append(key)
        seconds, self._owed = max(seconds - self._owed, 0), max(self._owed - seconds, 0)
        if self._running:
            first, second = self._terms()
            self._decode((math.sqrt(first**2 + 4 * second * seconds) - first) / (2 * second))
        return ended

    def _decode(self, rounds: float) -> None:
        self._rounds += rounds
        self._context += rounds * len(self._running)
        self.tokens += rounds * len(self._running)

    def abort(self) -> list[tuple[T, float]]:
        """Returns each sequence, with the tokens that it lacks."""
        running, self._running, self._context, self._owed = self._running, [], 0.0, 0.0
        return [(key, end - self._rounds) for end, *_, key in running]


def seconds_to_sample(lengths: Iterable[int], group_size: int) -> float:
    """For one GPU that gets them all at once."""
    gpu, seconds = Gpu[object](), 0.0
    for length in lengths:
        gpu.add(object(), PROMPT_TOKENS, length, PROMPT_TOKENS / group_size)
    while (step := gpu.seconds_to_next_end()) < math.inf:
        gpu.work(step)
        seconds += step
    return seconds
