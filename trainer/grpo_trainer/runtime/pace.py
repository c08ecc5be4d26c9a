"""Finds a rank that always computes more slowly than the others.

Ranks wait for each other within a pass, so their passes all take as long as the slowest one's. A linear
layer holds no collective under any sharding, and its work is in proportion to its tokens. So those are timed.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median, median_low
from typing import Any

import torch

from grpo_api.reports import SlowRank

logger = logging.getLogger(__name__)

Pace = tuple[float, float]
"""The seconds that a rank's timed layers took in a step, and their multiplications."""

_LAYERS, _CALLS_A_STEP = 32, 512
_STEPS, _STEPS_TO_REPORT, _STEPS_TO_STAY = 20, 18, 10
_RATIO = 1.25
_NOISE_SECONDS = 0.001


def _mark(device: torch.device) -> Any:
    if device.type != "cuda":
        return time.perf_counter()
    # It follows any wait of the stream for gathered weights, and holds up nothing.
    (event := torch.cuda.Event(enable_timing=True)).record()
    return event


def _seconds(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return float(end - start)
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def _timed_layers(model: Any) -> list[torch.nn.Linear]:
    """The larger half, spread over the model. That leaves out adapters and routers."""
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    usual = median([each.in_features * each.out_features for each in layers] or [0])
    large = [each for each in layers if each.in_features * each.out_features >= usual]
    return large[:: -(-len(large) // _LAYERS) or 1]


class LayerTimer:
    def __init__(self) -> None:
        self._wrapping: ExitStack | None = None
        self._calls: list[tuple[Any, Any, int]] = []

    def take(self, model: Any) -> Pace:
        """Of the passes since the last call. Timing starts with the first, and so after the warm-up."""
        if self._wrapping is None:
            self._wrapping = ExitStack()
            for layer in _timed_layers(model):
                self._wrapping.enter_context(self._timing(layer))
        calls, self._calls = self._calls, []
        seconds = sum(_seconds(start, end) for start, end, _ in calls)
        return float(seconds), float(sum(work for _, _, work in calls))

    def stop(self) -> None:
        if self._wrapping:
            self._wrapping.close()
        self._wrapping = None

    @contextmanager
    def _timing(self, layer: Any) -> Iterator[None]:
        """Not by hooks: ZeRO-3's own wait for the layer's weights, and each generation adds them anew."""
        forward, was_replaced = layer.forward, "forward" in vars(layer)

        def timed(*inputs: Any, **options: Any) -> Any:
            # Timing would break a compiled graph. A pass with no gradient may be a sampler's, of one token.
            is_timed = not torch.compiler.is_compiling() and torch.is_grad_enabled() and bool(inputs)
            if not is_timed or len(self._calls) >= _CALLS_A_STEP:
                return forward(*inputs, **options)
            device, start = inputs[0].device, _mark(inputs[0].device)
            output = forward(*inputs, **options)
            self._calls.append((start, _mark(device), inputs[0].numel() * layer.out_features))
            return output

        layer.forward = timed
        yield
        if was_replaced:
            layer.forward = forward
        else:
            del layer.forward


def _slow_ranks(paces: Sequence[Pace]) -> dict[int, float]:
    """With their ratios. Few tokens make a rank slow for each, and many in all, so it must be both."""
    timed = {
        rank: (seconds, seconds / work) for rank, (seconds, work) in enumerate(paces) if seconds and work
    }
    if len(timed) < 2:
        return {}
    # The lower median is a sound rank's even if half are slow, as on one node of two.
    usual_seconds, usual_rate = map(median_low, zip(*timed.values(), strict=True))
    return {
        rank: rate / usual_rate
        for rank, (seconds, rate) in timed.items()
        if rate > _RATIO * usual_rate and seconds > usual_seconds + _NOISE_SECONDS
    }


class Comparison:
    def __init__(self) -> None:
        self._steps: deque[dict[int, float]] = deque(maxlen=_STEPS)
        self._found: SlowRank | None = None

    def add(self, paces: Sequence[Pace]) -> SlowRank | None:
        """Takes each rank's pace in a step. A finding stays as it is for as long as it holds."""
        self._steps.append(_slow_ranks(paces))
        counts = Counter(rank for step in self._steps for rank in step)
        if self._found and counts[self._found.rank] >= _STEPS_TO_STAY:
            return self._found
        ratios = {
            rank: median(step[rank] for step in self._steps if rank in step)
            for rank, count in counts.items()
            if count >= _STEPS_TO_REPORT
        }
        self._found = None
        if ratios:
            rank = max(ratios, key=ratios.__getitem__)
            self._found = SlowRank(rank=rank, ratio=round(min(ratios[rank], 1e6), 2))
            logger.warning(
                "Rank %d takes %g times as long as the others for its tokens", rank, self._found.ratio
            )
        return self._found
