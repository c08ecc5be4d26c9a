"""Answers the system calls that a session's filter refers to its keeper.

Landlock does not cover a file's mode or times. So the keeper changes them on the caller's behalf, once it has
the file in hand and knows it to be the session's.
"""

import contextlib
import ctypes
import errno
import os
import signal
import stat
import struct
import time
from collections.abc import Iterator

from .. import seccomp
from ..seccomp import Question
from .folder import Folder, refusal
from .processes import Processes

_AT_FDCWD, _AT_SYMLINK_NOFOLLOW = -100, 0x100
_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
_SA_RESTART, _SA_FLAGS_OFFSET = 0x10000000, 8
_PATH_BYTES = 4096


class Gate:
    def __init__(self, processes: Processes, folder: Folder) -> None:
        self._processes = processes
        self._folder = folder

    def answer(self, listener: int, held: list[tuple[int, Question]] | None = None) -> bool:
        """False if the call asked for one task too many. It is then left waiting.

        With `held`, a call for a new task is put there instead, for `admit`.
        """
        if not (question := seccomp.receive(listener)):
            return True
        if question.name in ("clone", "fork", "vfork"):
            if held is None:
                return self.admit(listener, question)
            held.append((listener, question))
        elif question.name in ("kill", "tkill", "tgkill"):
            seccomp.answer(listener, question, self._objection_to_signal(question.first_argument))
        elif question.name == "rt_sigaction":
            _restart_after_handler(listener, question)
            seccomp.answer(listener, question, 0)
        else:
            seccomp.conclude(listener, question, self._change_file(listener, question))
        return True

    def admit(self, listener: int, question: Question) -> bool:
        """Answers a call for a new task, unless it is one too many."""
        flags = question.first_argument if question.name == "clone" else 0
        # A thread with descriptors of its own would multiply the limit on them.
        if flags & seccomp.CLONE_THREAD and not flags & seccomp.CLONE_FILES:
            seccomp.answer(listener, question, errno.EPERM)
        elif self._processes.admit_task():
            seccomp.answer(listener, question, 0)
        else:
            return False
        return True

    def _objection_to_signal(self, target: int) -> int:
        if target == 0 or (target > 0 and self._processes.includes(target)):
            return 0
        if target < -1:
            for pid in self._processes.listed():
                with contextlib.suppress(ProcessLookupError):
                    if os.getpgid(pid) == -target:
                        return 0
        return errno.ESRCH

    def _change_file(self, listener: int, question: Question) -> int:
        try:
            with _memory_of(listener, question) as memory:
                if question.name == "utimensat":
                    self._set_times(question, memory)
                else:
                    self._set_mode(question, memory)
        except OSError as error:
            return error.errno or errno.EPERM
        except (OverflowError, struct.error):
            return errno.EFAULT
        return 0

    def _set_mode(self, question: Question, memory: int) -> None:
        first, second, third, *_ = question.arguments
        folder, address, mode = {
            "chmod": (_AT_FDCWD, first, second),
            "fchmod": (first, 0, second),
            "fchmodat": (first, second, third),
        }[question.name]
        with self._folder.pinned(_path(question, memory, folder, address)) as file:
            # The keeper must be able to measure and to empty a folder.
            file.chmod(mode & 0o777 | (stat.S_IRWXU if file.is_dir() else 0))

    def _set_times(self, question: Question, memory: int) -> None:
        folder, address, times, flags, *_ = question.arguments
        given = struct.unpack("4q", os.pread(memory, 32, times)) if times else (0, _UTIME_NOW) * 2
        follow = not (address and flags & _AT_SYMLINK_NOFOLLOW)
        with self._folder.pinned(_path(question, memory, folder, address), follow=follow) as file:
            status = file.stat()
            accessed = _nanoseconds(given[0], given[1], status.st_atime_ns)
            os.utime(file, ns=(accessed, _nanoseconds(given[2], given[3], status.st_mtime_ns)))


def _nanoseconds(seconds: int, fraction: int, present: int) -> int:
    return {_UTIME_NOW: time.time_ns(), _UTIME_OMIT: present}.get(fraction, seconds * 10**9 + fraction)


@contextlib.contextmanager
def _memory_of(listener: int, question: Question) -> Iterator[int]:
    memory = os.open(f"/proc/{question.thread}/mem", os.O_RDWR)
    try:
        if not seccomp.is_waiting(listener, question):
            raise refusal(errno.ESRCH)
        yield memory
    finally:
        os.close(memory)


def _path(question: Question, memory: int, folder: int, address: int) -> bytes:
    """What the caller means by a descriptor and the address of a path, as the keeper can open it."""
    own = b"/proc/%d/" % question.thread
    descriptor = ctypes.c_int(folder).value
    start = own + (b"cwd" if descriptor == _AT_FDCWD else b"fd/%d" % descriptor)
    if not address:
        return start
    path = os.pread(memory, _PATH_BYTES, address).partition(b"\0")[0]
    if path.startswith(b"/proc/self/"):
        return own + path.removeprefix(b"/proc/self/")
    return path if path.startswith(b"/") else start + b"/" + path


def _restart_after_handler(listener: int, question: Question) -> None:
    """Adds SA_RESTART to a handler of SIGCHLD. No promise of the jail rests on this.

    A fork that waits for the keeper can be interrupted, which a fork otherwise never is. Without the flag,
    dash says "Cannot fork" whenever one part of a pipeline ends while it starts the next.
    """
    if question.first_argument != signal.SIGCHLD or not (action := question.arguments[1]):
        return
    with contextlib.suppress(OSError, OverflowError, struct.error), _memory_of(listener, question) as memory:
        [flags] = struct.unpack("Q", os.pread(memory, 8, action + _SA_FLAGS_OFFSET))
        os.pwrite(memory, struct.pack("Q", flags | _SA_RESTART), action + _SA_FLAGS_OFFSET)
