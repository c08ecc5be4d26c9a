"""Starts the process of users' functions, sends it calls, and kills it when one passes its deadline."""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping, Sequence
from typing import Any, Self

from grpo_api.contract import Env
from grpo_trainer.rewards.custom.protocol import LENGTH_BYTES, Call, Failure, Reply, Signature, framed

_EXIT_SECONDS = 5
_LEFT_OUT = ("MASTER_", Env.POOL_TOKEN)


def environment_of_functions(trainers: Mapping[str, str]) -> dict[str, str]:
    """The trainer's environment. `cuda` is the rank's own GPU, and the ways to its peers are left out."""
    environment = {name: value for name, value in trainers.items() if not name.startswith(_LEFT_OUT)}
    if "LOCAL_RANK" in trainers:
        rank, visible = int(trainers["LOCAL_RANK"]), trainers.get("CUDA_VISIBLE_DEVICES")
        own = str(rank) if visible is None else "".join(visible.split(",")[rank : rank + 1])
        environment |= {"CUDA_VISIBLE_DEVICES": own, "LOCAL_RANK": "0"}
    return environment


class _Worker:
    """One life of the process."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}
        self._listening: asyncio.Task[None] | None = None
        self.is_over = False

    @classmethod
    async def start(cls) -> Self:
        # A new interpreter, as a fork would copy the locks of the trainer's threads. It has a session of its
        # own, so that whatever a function starts is killed with it.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "grpo_trainer.rewards.custom.worker"),
            stdin=PIPE,
            stdout=PIPE,
            env=environment_of_functions(os.environ),
            start_new_session=True,
        )
        return cls(process)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        self._process.stdin.write(framed(message))

    async def _receive(self) -> Any:
        assert self._process.stdout
        length = await self._process.stdout.readexactly(LENGTH_BYTES)
        return pickle.loads(await self._process.stdout.readexactly(int.from_bytes(length)))

    async def load(self, names: Sequence[str], seconds: float) -> dict[str, Signature | Failure]:
        self._send((sys.path, names))
        try:
            loaded: dict[str, Signature | Failure] = await asyncio.wait_for(self._receive(), seconds)
        except TimeoutError:
            await self.kill()
            return dict.fromkeys(names, Failure("timeout", f"was not imported within {seconds:g} s"))
        except asyncio.IncompleteReadError:
            return dict.fromkeys(names, await self._crash())
        self._listening = asyncio.create_task(self._listen())
        return loaded

    async def _listen(self) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                number, reply = await self._receive()
                self._answer(number, reply)
        # A call that was stopped for another's sake gets None.
        reply = None if self.is_over else Reply(await self._crash())
        for number in list(self._replies):
            self._answer(number, reply)

    def _answer(self, number: int, reply: Reply | None) -> None:
        if not (waiting := self._replies.pop(number)).done():
            waiting.set_result(reply)

    async def _crash(self) -> Failure:
        await self.close()
        code = self._process.returncode or 0
        how = f"status {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
        return Failure("crash", f"ended its process with {how}")

    async def call(self, call: Call, *, is_alone: bool) -> Reply | None:
        number = next(self._numbers)
        self._send((number, call, is_alone))
        self._replies[number] = asyncio.get_running_loop().create_future()
        return await self._replies[number]

    async def kill(self) -> None:
        self.is_over = True
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        await self._process.wait()

    async def close(self) -> None:
        """Lets it end by itself first, so that what functions have written is flushed."""
        self.is_over = True
        assert self._process.stdin
        self._process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), _EXIT_SECONDS)
        await self.kill()


class FunctionProcess:
    """Runs users' functions in a child process, which it starts again when it has ended.

    All of a grader's functions share it, as they may share a module and the models that it loads.
    """

    def __init__(self, names: Sequence[str], load_seconds: float) -> None:
        self._names, self._load_seconds = names, load_seconds
        self._worker: _Worker | None = None
        self._loaded: dict[str, Signature | Failure] = {}
        self._entrance, self._idle = asyncio.Lock(), asyncio.Event()
        self._idle.set()
        self._running = self._begun = 0

    async def load(self) -> dict[str, Signature | Failure]:
        """Starts the process unless it runs."""
        if self._worker is None or self._worker.is_over:
            self._worker = await _Worker.start()
            self._loaded = await self._worker.load(self._names, self._load_seconds)
        return self._loaded

    async def call(self, call: Call, seconds: float) -> Reply:
        """Calls a function, with `seconds` as its deadline.

        A workflow's episodes call side by side. A call that fails in company is made again, alone: the fault
        may be another's, or the function may need the main thread.
        """
        reply, was_alone = await self._call_once(call, seconds, must_be_alone=False)
        while reply is None or (reply.has_failure and not was_alone):
            reply, was_alone = await self._call_once(call, seconds, must_be_alone=reply is not None)
        return reply

    async def _call_once(
        self, call: Call, seconds: float, *, must_be_alone: bool
    ) -> tuple[Reply | None, bool]:
        async with self._entrance:
            if must_be_alone:
                await self._idle.wait()
            if isinstance(loaded := (await self.load())[call.function], Failure):
                await self.close()
                # It was imported once, so no completion is to blame.
                return Reply(Failure("outage", loaded.summary, loaded.traceback)), True
            assert self._worker
            worker, is_first = self._worker, not self._running
            self._begun = number = self._begun + 1
            if must_be_alone:
                return await self._timed(worker, call, seconds, is_alone=True), True
        reply = await self._timed(worker, call, seconds, is_alone=is_first)
        return reply, is_first and self._begun == number

    async def _timed(self, worker: _Worker, call: Call, seconds: float, *, is_alone: bool) -> Reply | None:
        self._running += 1
        self._idle.clear()
        try:
            async with asyncio.timeout(seconds):
                return await worker.call(call, is_alone=is_alone)
        except TimeoutError:
            await worker.kill()
            return Reply(Failure("timeout", f"was stopped after {seconds:.4g} s, its timeoutSeconds"))
        finally:
            self._running -= 1
            if not self._running:
                self._idle.set()

    async def close(self) -> None:
        if self._worker:
            await self._worker.close()
