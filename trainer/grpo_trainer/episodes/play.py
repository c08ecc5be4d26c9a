"""One try of an episode, in a thread of its own, so that one which hangs or blocks holds up no other."""

import ctypes
import threading
import time
import traceback
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from grpo_api.errors import Outage
from grpo_api.redaction import redacted
from grpo_trainer.core.episode import Blame, Trajectory, Verdict
from grpo_trainer.core.errors import RewardError, SandboxAway
from grpo_trainer.core.rollout import Request, Rollout, Sampler, seed_of
from grpo_trainer.rewards.custom.exceptions import failure_of

_PARTING_SECONDS = 2
_ERROR_CHARS = 1000
_LIBRARIES = (str(Path(threading.__file__).parent), str(Path(__file__).parent), "<")


@dataclass(frozen=True)
class Job:
    """A task, which every episode of a group plays."""

    task: str
    tag: str
    play: Callable[["Try"], Verdict]


def described(error: BaseException) -> str:
    """With the innermost line that is no library's."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(_LIBRARIES) and "site-packages" not in f.filename]
    where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return redacted(f"{type(error).__name__}: {error}")[:_ERROR_CHARS] + where


def _blame(error: BaseException) -> Blame:
    if isinstance(error, BaseExceptionGroup):
        return "service" if "service" in map(_blame, error.exceptions) else "model"
    if isinstance(error, Outage | SandboxAway) or failure_of(error).kind == "outage":
        return "service"
    return "task" if isinstance(error, RewardError) else "model"


class Stopwatch:
    """The time that counts towards a time-out. Any thread may use it, and pauses may overlap."""

    def __init__(self) -> None:
        self._lock, self._pauses = threading.Lock(), 0
        self._counted, self._read_at = 0.0, time.monotonic()

    def _read(self, more_pauses: int) -> float:
        with self._lock:
            before, self._read_at = self._read_at, time.monotonic()
            self._counted += 0 if self._pauses else self._read_at - before
            self._pauses += more_pauses
            return self._counted

    @property
    def seconds(self) -> float:
        return self._read(0)

    @property
    def is_paused(self) -> bool:
        return self._pauses > 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._read(1)
        try:
            yield
        finally:
            self._read(-1)


class Try:
    """A try that follows an `earlier` one gets that one's replies again, for the same prompts."""

    def __init__(
        self,
        job: Job,
        sampler: Sampler,
        *,
        group: int,
        seed: int,
        with_entropy: bool,
        earlier: "Try | None" = None,
    ) -> None:
        self._sampler, self._group, self._with_entropy = sampler, group, with_entropy
        self.seed, self.started, self.stopwatch = seed, time.monotonic(), Stopwatch()
        self.trajectories: list[Trajectory] = []
        self.verdict: Verdict | None = None
        """Set when it ends by itself."""
        self.outage: str | None = None
        """Set if grading has met one, whatever the workflow then makes of it."""
        self._calls = Counter[int]()
        self._asked: list[tuple[Hashable, Future[Rollout]]] = []
        self._to_replay = earlier._replies() if earlier else {}
        self._on_stop: list[Callable[[], object]] = []
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, args=(job,), name="episode", daemon=True)
        self._thread.start()

    def _run(self, job: Job) -> None:
        try:
            self.verdict = job.play(self)
        except BaseException as error:
            self.verdict = Verdict("Error", error=described(error), blame=_blame(error))

    def _replies(self) -> dict[Hashable, deque[Future[Rollout]]]:
        """Those that it got, and those of earlier tries that it did not come to."""
        replies: dict[Hashable, deque[Future[Rollout]]] = defaultdict(deque)
        for call, future in list(self._asked):
            if future.done() and not future.cancelled() and future.exception() is None:
                replies[call].append(future)
        for call, futures in self._to_replay.items():
            replies[call] += futures
        return replies

    @property
    def has_asked(self) -> bool:
        return bool(self._asked)

    @property
    def has_replayed_all(self) -> bool:
        return not any(self._to_replay.values())

    def trajectory(self, role: str) -> Trajectory:
        self.trajectories.append(Trajectory(role))
        return self.trajectories[-1]

    def sample(
        self,
        trajectory: Trajectory,
        prompt_ids: Sequence[int],
        *,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Future[Rollout]:
        """The seed follows from the call's place in its trajectory, and not from which call came first."""
        if self._is_stopped:
            raise CancelledError
        place = next(at for at, each in enumerate(self.trajectories) if each is trajectory)
        self._calls[place] += 1
        seed = seed_of(self.seed, zlib.crc32(trajectory.role.encode()), place, self._calls[place])
        request = Request(prompt_ids, self._group, seed, max_tokens, tuple(stop), self._with_entropy)
        call = place, hash(tuple(prompt_ids)), max_tokens, request.stop
        known = self._to_replay.get(call)
        future = known.popleft() if known else self._sampler.submit(request)
        self._asked.append((call, future))
        self.on_stop(future.cancel)
        return future

    def on_stop(self, undo: Callable[[], object]) -> None:
        self._on_stop.append(undo)
        if self._is_stopped:
            undo()

    def stop(self) -> None:
        """Gives up whatever it still waits for. Also for one that has ended, which may have left calls."""
        self._is_stopped = True
        while self._on_stop:
            self._on_stop.pop()()
        if self.verdict is None:
            timer = threading.Timer(_PARTING_SECONDS, self._interrupt)
            timer.daemon = True
            timer.start()

    def _interrupt(self) -> None:
        """An endless loop would take a share of the interpreter for the rest of the run."""
        if self._thread.is_alive() and self._thread.ident:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident), ctypes.py_object(SystemExit)
            )
