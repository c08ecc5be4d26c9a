"""Steps one engine that several ranks share by tensor parallelism."""

from collections.abc import Callable

from grpo_trainer.core.rollout import Request, Rollout
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.local import Steps


class SharedSteps:
    """Makes the ranks that share an engine add the same requests in the same order, and take the same steps.

    All ranks exchange their requests once, at the first step, so it serves single answers only. Each `size`
    neighbouring ranks share one engine.
    """

    def __init__(self, steps: Steps, ranks: Ranks, size: int, on_token: Callable[[], None]) -> None:
        self._steps, self._ranks, self._size, self._on_token = steps, ranks, size, on_token
        self._own: dict[str, Request] = {}
        self._unfinished: dict[str, tuple[int, str]] = {}
        """By the engine's key, the rank that asked and that rank's key."""
        self._has_exchanged = False

    def add(self, key: str, request: Request) -> None:
        if self._has_exchanged:
            raise RuntimeError("Ranks that share an engine must submit every request before they pump.")
        self._own[key] = request

    def abort(self, key: str) -> None:
        """Only drops the result, since the other ranks go on with the completion."""
        self._own.pop(key, None)

    def step(self) -> list[tuple[str, Rollout]]:
        self._exchange()
        ended = self._step_together()
        if not self._own:  # this rank will not pump again, and may go on to wait for the others
            self.finish()
        return ended

    def finish(self) -> None:
        """Takes the steps that the other ranks still need. Every rank calls it, even one with no request."""
        self._exchange()
        while self._unfinished:
            self._on_token()
            self._step_together()

    def _exchange(self) -> None:
        if self._has_exchanged:
            return
        self._has_exchanged = True
        own = [(self._ranks.rank, key, request) for key, request in self._own.items()]
        for rank, key, request in self._ranks.gather(own):
            if rank // self._size == self._ranks.rank // self._size:
                self._unfinished[f"{rank}-{key}"] = rank, key
                self._steps.add(f"{rank}-{key}", request)

    def _step_together(self) -> list[tuple[str, Rollout]]:
        ended = []
        for shared_key, rollout in self._steps.step():
            rank, key = self._unfinished.pop(shared_key)
            if rank == self._ranks.rank and key in self._own:
                del self._own[key]
                ended.append((key, rollout))
        return ended
