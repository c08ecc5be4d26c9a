"""The system calls that the standard library does not wrap."""

import contextlib
import ctypes
import os
import struct

from .syscalls import NUMBERS

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38

_CAPABILITY_VERSION_3 = 0x20080522
_MFD_CLOEXEC = 1

# PyDLL keeps the interpreter's lock during a call, which `fork` relies on.
_libc = ctypes.PyDLL(None, use_errno=True)
_syscall = _libc.syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long, *[ctypes.c_void_p] * 5]
_fork = _libc.fork


def _checked(result: int, name: str) -> int:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def call(name: str, a: int | bytes = 0, b: int | bytes = 0, c: int | bytes = 0) -> int:
    """Makes a system call. Bytes are passed by address, and the kernel must only read them."""
    return _checked(_syscall(NUMBERS[name], a, b, c, 0, 0), name)


def memory_file(name: str, flags: int = 0) -> int:
    """As `os.memfd_create`, which conda's builds of Python lack."""
    return call("memfd_create", name.encode(), _MFD_CLOEXEC | flags)


def fork() -> int:
    """Forks a process that has one thread.

    `os.fork` would also run the hooks that repair a threaded process, which doubles the cost of a fork.
    """
    return _checked(_fork(), "fork")


def drop_capabilities() -> None:
    """For good: with no new privileges, not even root regains them through `exec`."""
    call("prctl", PR_SET_NO_NEW_PRIVS, 1)
    call("capset", struct.pack("Ii", _CAPABILITY_VERSION_3, 0), bytes(24))


def hide_memory() -> None:
    """Closes this process's memory and descriptors to other processes of the same user."""
    call("prctl", PR_SET_DUMPABLE, 0)


def show_memory() -> None:
    """Lets the zygote see which of this process's pages are shared. A tester's filter refuses."""
    with contextlib.suppress(PermissionError):
        call("prctl", PR_SET_DUMPABLE, 1)


def erase_variable(name: str) -> None:
    """Removes a variable from the environment, and from the copy that `/proc/PID/environ` shows."""
    _libc.getenv.restype = ctypes.c_void_p
    if address := _libc.getenv(name.encode()):
        ctypes.memset(address, 0, len(ctypes.string_at(address)))
    os.environ.pop(name, None)


def signal_descriptor(number: int) -> int:
    """A descriptor that is readable while the blocked signal is pending."""
    mask = struct.pack("Q", 1 << (number - 1))
    flags = os.O_CLOEXEC | os.O_NONBLOCK
    return _checked(_syscall(NUMBERS["signalfd4"], -1, mask, len(mask), flags, 0), "signalfd4")
