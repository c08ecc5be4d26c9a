"""Makes `multiprocessing` work in the jail, which has no `/dev/shm`, no named sockets and no source on disk.

Each of its modules is adapted when a program imports it, so other programs pay nothing. All of this runs
with the program's own rights: it is a convenience, and no promise of the jail rests on it.
"""

import contextlib
import functools
import gc
import os
import signal
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from . import shared_blocks, shared_lines

# What programs are told on any machine, so that neither a verdict nor the size of a pool depends on it.
CORES = 4
# Leaves room, among a job's tasks, for a manager with a thread for each worker.
MAX_POOL_WORKERS = 24

_NO_PROCESS = (1 << 31) - 1


def install() -> None:
    os.cpu_count = lambda: CORES
    if hasattr(os, "process_cpu_count"):
        os.process_cpu_count = os.cpu_count
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: types.ModuleType) -> None:
        super().exec_module(module)
        _ADAPTERS[module.__name__](module)


def _adapt_context(context: Any) -> None:
    os.register_at_fork(before=shared_blocks.prepare_to_fork)
    context.SpawnProcess._Popen = context.ForkServerProcess._Popen = staticmethod(_fork_as_if_spawned)


def _fork_as_if_spawned(process: Any) -> Any:
    """Forks, since a new interpreter could not load the program, and drops what that would not inherit."""
    given = _connections_held_by(process)
    run = process.run

    def run_afresh() -> None:
        # A reader sees the end of a pipe only when every copy of the writing end is closed.
        if connection := sys.modules.get("multiprocessing.connection"):
            for other in gc.get_objects():
                if type(other) is connection.Connection and id(other) not in given:
                    other.close()
        # The parent's executors, which this process would try to shut down at its exit.
        if executors := sys.modules.get("concurrent.futures.process"):
            executors._threads_wakeups.clear()
        if executors := sys.modules.get("concurrent.futures.thread"):
            executors._threads_queues.clear()
        run()

    process.run = run_afresh
    try:
        return sys.modules["multiprocessing.context"].ForkProcess._Popen(process)
    finally:
        del process.run


def _connections_held_by(process: Any) -> set[int]:
    """The ids of the connections among a process's arguments and attributes, at any depth."""
    found, seen, pending = set(), set(), [process]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        if type(value).__name__ == "Connection":
            found.add(id(value))
        pending += filter(gc.is_tracked, gc.get_referents(value))
    return found


def _adapt_synchronize(synchronize: Any) -> None:
    synchronize._multiprocessing = types.SimpleNamespace(SemLock=shared_blocks.new_semaphore)


def _adapt_heap(heap: Any) -> None:
    heap.Arena = shared_blocks.Arena


def _adapt_shared_memory(shared_memory: Any) -> None:
    shared_memory.SharedMemory.__init__ = shared_blocks.open_block
    shared_memory.SharedMemory.unlink = shared_blocks.unlink_block


def _adapt_resource_tracker(resource_tracker: Any) -> None:
    # Nothing outlives a job, so there is nothing to track.
    resource_tracker.ensure_running = lambda: None


def _adapt_managers(managers: Any) -> None:
    managers.listener_client["pickle"] = (shared_lines.Listener, shared_lines.connect)


class _InheritedDescriptor:
    """A pipe's end in a message. Descriptors cannot be sent, but a worker that was forked later has it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._inode = os.fstat(descriptor).st_ino

    def detach(self) -> int:
        with contextlib.suppress(OSError):
            if os.fstat(self._descriptor).st_ino == self._inode:
                return os.dup(self._descriptor)
        raise OSError("in the sandbox, a connection can be sent only to a process that was forked after it")


def _adapt_reduction(reduction: Any) -> None:
    reduction.DupFd = _InheritedDescriptor


def _limit_workers(pool: Any, parameter: str) -> None:
    """A larger pool would pass the limit on tasks, and gain nothing: the time limit is for all workers."""
    start = pool.__init__

    @functools.wraps(start)
    def start_with_fewer(self: Any, *args: Any, **options: Any) -> None:
        workers = args[0] if args else options.pop(parameter, None)
        start(self, workers and min(workers, MAX_POOL_WORKERS), *args[1:], **options)

    pool.__init__ = start_with_fewer


def _may_signal_others() -> bool:
    """The zygote answers that there is no such process. Where it cannot be asked, the filter refuses."""
    try:
        os.kill(_NO_PROCESS, 0)
    except PermissionError:
        return False
    except ProcessLookupError:
        pass
    return True


def _adapt_popen(popen_fork: Any) -> None:
    """Where the zygote cannot be asked, as in gVisor, a job may signal only its whole group.

    There `terminate` and `kill` set a flag for the one process, and then wake all with a harmless signal.
    """
    if _may_signal_others():
        return
    launch = popen_fork.Popen._launch

    def launch_with_flag(popen: Any, process: Any) -> None:
        popen.flag = sys.modules["multiprocessing"].RawValue("B")
        bootstrap = process._bootstrap

        def leave_if_flagged(*_: object) -> None:
            if popen.flag.value:
                os._exit(128 + popen.flag.value)

        def bootstrap_until_flagged(**options: Any) -> Any:
            signal.signal(signal.SIGURG, leave_if_flagged)
            leave_if_flagged()
            return bootstrap(**options)

        process._bootstrap = bootstrap_until_flagged
        launch(popen, process)
        del process._bootstrap

    def flag_and_wake(popen: Any, number: int) -> None:
        popen.flag.value = number
        os.kill(0, signal.SIGURG)

    popen_fork.Popen._launch, popen_fork.Popen._send_signal = launch_with_flag, flag_and_wake


_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "concurrent.futures.process": lambda module: _limit_workers(module.ProcessPoolExecutor, "max_workers"),
    "multiprocessing.context": _adapt_context,
    "multiprocessing.heap": _adapt_heap,
    "multiprocessing.managers": _adapt_managers,
    "multiprocessing.pool": lambda module: _limit_workers(module.Pool, "processes"),
    "multiprocessing.popen_fork": _adapt_popen,
    "multiprocessing.reduction": _adapt_reduction,
    "multiprocessing.resource_tracker": _adapt_resource_tracker,
    "multiprocessing.shared_memory": _adapt_shared_memory,
    "multiprocessing.synchronize": _adapt_synchronize,
}
