"""Watches running jobs: enforces their limits, answers their referred calls and ends all they started."""

import contextlib
import errno
import os
import select
import signal
import time
from collections.abc import Sequence
from typing import NamedTuple

from . import seccomp, shared_file, usage
from .job import MAX_CREATIONS, MAX_SOCKET_PAIRS, MAX_TASKS, Excess, longest_wall_seconds

_SAMPLE_SECONDS = 0.02
_MOST_HIDDEN_SAMPLES = 10
_MOST_SAMPLES_PER_COUNT = 100


class Budget(NamedTuple):
    """All that the zygote learns about a job."""

    seconds: float
    memory_bytes: int
    is_compiler: bool
    has_files: bool
    collect: str


class Tree:
    """A job's processes. They cannot leave their process group, so the group is the job."""

    def __init__(self, pid: int, listener: int | None, shared: int, budget: Budget) -> None:
        self.pid = pid
        self.listener = listener
        self.budget = budget
        self.status: int | None = None
        self.exceeded: Excess | None = None
        self.cpu_seconds = 0.0
        self.creations = 0
        self._shared = shared
        self._socket_pairs = 0
        self._most_bytes = 0
        self._last_memory: dict[int, usage.Memory] = {}
        self._last_shared_bytes = 0
        self._idle_seconds = 0.0
        self._hidden_samples = 0
        self._may_have_forked = listener is None

    def measure(self) -> usage.Usage:
        return usage.measure(usage.members(self.pid, os.getpgid) if self._may_have_forked else [self.pid])

    def judge(self, used: usage.Usage, idle_seconds: float, wall_seconds: float) -> None:
        """Time spent asleep counts as CPU time does. Time spent waiting for a CPU is not the job's fault."""
        self._idle_seconds += idle_seconds
        self.cpu_seconds = used.cpu_seconds
        seconds = self.budget.seconds
        # A process that is ending can be hidden for a moment. One that stays so could hold any amount.
        self._hidden_samples = self._hidden_samples + 1 if used.hidden else 0
        if self._is_over_memory(used.memory) or self._hidden_samples > _MOST_HIDDEN_SAMPLES:
            self.exceeded = self.exceeded or "memory"
        elif used.cpu_seconds + self._idle_seconds > seconds or wall_seconds > longest_wall_seconds(seconds):
            self.exceeded = self.exceeded or "time"
        if self.exceeded:
            self.kill()

    def _is_over_memory(self, memory: dict[int, usage.Memory]) -> bool:
        """Counts each page once. That is slow, so it is done only if two quick bounds are over the limit."""
        limit = self.budget.memory_bytes
        resident = [process.resident_bytes for process in memory.values()]
        shared_bytes = shared_file.used_bytes(self._shared)
        growth = usage.most_growth(self._last_memory, memory) + max(0, shared_bytes - self._last_shared_bytes)
        # A count that was made while a process started or ended can be too low, so none is kept for long.
        growth += limit // _MOST_SAMPLES_PER_COUNT
        self._last_memory, self._last_shared_bytes = memory, shared_bytes
        self._most_bytes = min(self._most_bytes + growth, sum(resident) + shared_bytes)
        if max(resident, default=0) > limit:
            return True
        if self._most_bytes <= limit:
            return False
        self._most_bytes = usage.distinct_bytes(list(memory), shared_bytes)
        return self._most_bytes > limit

    def answer(self, listener: int) -> None:
        began = time.process_time()
        if question := seccomp.receive(listener):
            seccomp.answer(listener, question, self._objection(question))
        self._idle_seconds += time.process_time() - began

    def _objection(self, question: seccomp.Question) -> int:
        if question.name in ("clone", "fork", "vfork"):
            return self._objection_to_task(question.first_argument if question.name == "clone" else 0)
        if question.name in ("kill", "tkill", "tgkill"):
            return self._objection_to_signal(question.first_argument)
        if question.name == "socketpair":
            # Their buffers are in no process's memory. In one process, the limit on open files bounds them.
            if self._may_have_forked:
                self._socket_pairs += 1
            return errno.ENFILE if self._socket_pairs > MAX_SOCKET_PAIRS else 0
        # Files are counted as they are made, because one that is deleted but open cannot be found later.
        self.creations += 1
        return errno.EDQUOT if self.creations > MAX_CREATIONS and not self.budget.is_compiler else 0

    def _objection_to_task(self, flags: int) -> int:
        if self.measure().tasks >= MAX_TASKS:
            return errno.EAGAIN
        if flags & seccomp.CLONE_THREAD:
            # A thread with descriptors of its own would multiply the limit on them.
            return 0 if flags & seccomp.CLONE_FILES else errno.EPERM
        self._may_have_forked = True
        return 0

    def _objection_to_signal(self, target: int) -> int:
        try:
            return 0 if target > 0 and os.getpgid(target) == self.pid else errno.EPERM
        except OSError:
            return errno.ESRCH

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> None:
        """If the first process has ended, ends the rest and waits until they are gone."""
        pid, status, used = os.wait4(self.pid, os.WNOHANG)
        if not pid:
            return
        self.status = os.waitstatus_to_exitcode(status)
        self.cpu_seconds = max(self.cpu_seconds, used.ru_utime + used.ru_stime)
        if max(used.ru_maxrss * 1024, shared_file.used_bytes(self._shared)) > self.budget.memory_bytes:
            self.exceeded = self.exceeded or "memory"
        if self.cpu_seconds > self.budget.seconds:
            self.exceeded = self.exceeded or "time"
        if self._may_have_forked:
            self.kill()
            with contextlib.suppress(ChildProcessError):
                while True:
                    os.waitpid(-self.pid, 0)


def watch(trees: Sequence[Tree], child_signals: int, warden: int) -> None:
    """Returns when all the jobs have ended. If the warden goes away, they are killed."""
    poller = select.poll()
    listeners = {tree.listener: tree for tree in trees if tree.listener is not None}
    for descriptor in (child_signals, warden, *listeners):
        poller.register(descriptor, select.POLLIN)
    began = sampled = time.monotonic()
    running = list(trees)
    while running:
        for descriptor, event in poller.poll(_SAMPLE_SECONDS * 1000):
            if descriptor == child_signals:
                os.read(child_signals, 4096)
                for tree in running:
                    tree.reap()
                running = [tree for tree in running if tree.status is None]
            elif descriptor == warden:
                poller.unregister(warden)
                for tree in running:
                    tree.kill()
            elif event & select.POLLIN and listeners[descriptor].status is None:
                listeners[descriptor].answer(descriptor)
            else:
                poller.unregister(descriptor)
        if (now := time.monotonic()) - sampled >= _SAMPLE_SECONDS:
            usages = [tree.measure() for tree in running]
            # Jobs that talk to each other wait for each other, so they are idle only if all are.
            idle = 0.0 if any(used.runnable for used in usages) else min(now - sampled, 5 * _SAMPLE_SECONDS)
            for tree, used in zip(running, usages, strict=True):
                tree.judge(used, idle, now - began)
            sampled = now
