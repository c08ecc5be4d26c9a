"""The two seccomp filters.

Installing a long filter costs more than running a small program. So the zygote installs the allow-list
once, for itself and all its forks, and each child adds a short filter that takes away what only the zygote
needs and refers new tasks, signals, socket pairs and files to the zygote.
"""

import ctypes
import errno
import fcntl
import os
import struct
import termios
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .linux import PR_SET_DUMPABLE, call
from .syscalls import AUDIT_ARCH, NUMBERS

# The one descriptor on which a child may send others. It lies above the child's limit on descriptors, so
# once it is closed the program cannot have it again.
CHANNEL_FD = 200

CLONE_FILES, CLONE_THREAD = 0x400, 0x10000

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_ANY, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_SET_FILTER, _NEW_LISTENER, _CONTINUE = 1, 1 << 3, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101

# Namespaces, CLONE_PIDFD, CLONE_PTRACE, CLONE_PARENT and CLONE_UNTRACED.
_FORBIDDEN_CLONE_FLAGS = 0x7E020000 | 0x1000 | 0x2000 | 0x8000 | 0x800000
_MAP_SHARED, _MAP_ANONYMOUS = 0x01, 0x20
_AF_UNIX, _SOCK_STREAM, _SOCK_SEQPACKET = 1, 1, 5
_CREATING = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)

# Stand for the child's pid and its negative in a filter that is assembled before the fork.
_SELF, _GROUP = 0x5E1F5E1F, 0x6E0F6E0F

_HARMLESS = """
    access alarm arch_prctl brk chdir clock_getres clock_gettime clock_nanosleep close close_range dup dup2
    dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_wait eventfd2 execve execveat exit exit_group
    faccessat faccessat2 fchdir fstat fstatfs ftruncate futex getcpu getcwd getdents64 getegid geteuid getgid
    getgroups getitimer getpeername getpgid getpgrp getpid getppid getrandom getresgid getresuid getrlimit
    getrusage getsid getsockname getsockopt gettid gettimeofday getuid lseek lstat madvise mprotect mremap
    msync munmap nanosleep newfstatat pause pipe pipe2 poll ppoll pread64 preadv pselect6 pwrite64
    pwritev read readlink readlinkat readv recvfrom recvmsg restart_syscall rseq rt_sigaction rt_sigpending
    rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigtimedwait sched_getaffinity select sendfile sendto
    set_robust_list set_tid_address setitimer setrlimit shutdown sigaltstack stat statx sysinfo time times
    umask uname wait4 waitid write writev
"""
_ZYGOTE_ONLY = "chmod fchmodat landlock_restrict_self memfd_create prctl seccomp setpgid"
_NEW_TASK = "fork vfork"
_SIGNAL = "kill tgkill tkill"
_NEW_FOLDER = "mkdir mkdirat"
_REMOVAL = "rename renameat renameat2 rmdir unlink unlinkat"
# These succeed and do nothing: a program could use them to stall the disk or to hide from the clock.
_IGNORED = "fdatasync fsync sched_yield"
_REFUSED = "bind connect setsid socket"


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _fail(number: int) -> bytes:
    return _instruction(_RETURN, 0x00050000 | number)


_ALLOW = _instruction(_RETURN, 0x7FFF0000)
_ASK = _instruction(_RETURN, 0x7FC00000)
_DENY = _fail(errno.EPERM)
_READ_ONLY = _fail(errno.EACCES)


def _argument(index: int, mask: int | None = None) -> bytes:
    """Loads the low half of an argument, which is all that the kernel reads of those tested here."""
    load = _instruction(_LOAD, 16 + 8 * index)
    return load if mask is None else load + _instruction(_AND, mask)


def _if_among(values: Iterable[int], then: bytes) -> bytes:
    """Runs `then`, which must return, if the loaded value is one of these; else falls through."""
    *others, last = values
    jumps = [_instruction(_JUMP_IF_EQUAL, value, len(others) - at) for at, value in enumerate(others)]
    return b"".join(jumps) + _instruction(_JUMP_IF_EQUAL, last, 0, len(then) // 8) + then


def _if_any(bits: int, then: bytes) -> bytes:
    return _instruction(_JUMP_IF_ANY, bits, 0, len(then) // 8) + then


def _assemble(rules: Mapping[str, bytes], otherwise: bytes) -> bytes:
    """`rules` maps blank-separated system calls to what decides them. Other architectures get nothing."""
    program = _instruction(_LOAD, 4) + _instruction(_JUMP_IF_EQUAL, AUDIT_ARCH, 1) + _fail(errno.ENOSYS)
    program += _instruction(_LOAD, 0)
    for names, decision in rules.items():
        if numbers := [NUMBERS[name] for name in names.split() if name in NUMBERS]:
            program += _if_among(numbers, decision)
    return program + otherwise


def _opens(decision: bytes) -> dict[str, bytes]:
    return {"open": _argument(1) + decision, "openat": _argument(2) + decision}


def _install(program: bytes, flags: int) -> int:
    address = ctypes.cast(ctypes.c_char_p(program), ctypes.c_void_p).value
    return call("seccomp", _SET_FILTER, flags, struct.pack("HP", len(program) // 8, address))


def install_allow_list() -> None:
    """Unlisted calls fail with ENOSYS, which makes the C library fall back on older ones."""
    # Before its third ABI, Landlock lets O_TRUNC empty a file that is opened only for reading.
    truncating = _instruction(_AND, os.O_TRUNC | os.O_ACCMODE) + _if_among(
        (os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE), _READ_ONLY
    )
    # Shared anonymous memory can be kept without being resident in any process, where it is not counted.
    shared = _MAP_SHARED | _MAP_ANONYMOUS
    # A pair of datagram sockets could still send to any named socket.
    connected = _argument(1, 0xF) + _if_among((_SOCK_STREAM, _SOCK_SEQPACKET), _ALLOW) + _DENY
    controls = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD)
    requests = (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD, _RECEIVE, _SEND)
    rules = {
        _HARMLESS: _ALLOW,
        " ".join((_ZYGOTE_ONLY, _NEW_TASK, _SIGNAL, _NEW_FOLDER, _REMOVAL, "sendmsg")): _ALLOW,
        _IGNORED: _fail(0),
        _REFUSED: _DENY,
        **_opens(truncating + _ALLOW),
        "mmap": _argument(3, shared) + _if_among((shared,), _DENY) + _ALLOW,
        "clone": _argument(0) + _if_any(_FORBIDDEN_CLONE_FLAGS, _DENY) + _ALLOW,
        "socketpair": _argument(0) + _if_among((_AF_UNIX,), connected) + _DENY,
        "prlimit64": _argument(0) + _if_among((0,), _ALLOW) + _DENY,
        "fcntl": _argument(1) + _if_among((*controls, fcntl.F_GETFL, fcntl.F_SETFL), _ALLOW) + _DENY,
        "ioctl": _argument(1) + _if_among(requests, _ALLOW) + _fail(errno.ENOTTY),
    }
    _install(_assemble(rules, _fail(errno.ENOSYS)), 0)


def can_ask() -> bool:
    """Whether a filter can refer calls to the zygote. Tried in a fork, since a filter is for good."""
    if (pid := os.fork()) == 0:
        try:
            _install(_ALLOW, _NEW_LISTENER)
            os._exit(0)
        finally:
            os._exit(1)
    release = tuple(int(part) for part in os.uname().release.split("-")[0].split(".")[:2])
    # Letting a referred call go on came with Linux 5.5.
    return os.waitpid(pid, 0)[1] == 0 and release >= (5, 5)


class ChildFilter:
    """The short filter. Without `asks`, RLIMIT_NPROC has to bound tasks, and nothing bounds new files."""

    def __init__(self, *, asks: bool, writes: bool, forks: bool, hidden: bool = False) -> None:
        self._asks = asks
        refer = _ASK if asks else _ALLOW
        # A program may show its memory to the zygote, and not hide it again. Without Landlock that shows it
        # to the jobs beside it too, so one that holds tests stays hidden.
        only_one = _DENY if hidden else _if_among((1,), _ALLOW) + _DENY
        rules = {
            "prctl": _argument(0) + _if_among((PR_SET_DUMPABLE,), _argument(1) + only_one) + _DENY,
            _ZYGOTE_ONLY: _DENY,
            "socketpair": refer,
            "sendmsg": _argument(0) + _if_among((CHANNEL_FD,), _ALLOW) + _DENY,
            _NEW_TASK: refer if forks else _DENY,
            "clone": refer if forks else _argument(0) + _if_any(CLONE_THREAD, refer) + _DENY,
            _SIGNAL: _argument(0) + _if_among((_SELF, _GROUP, 0), _ALLOW) + (_ASK if asks else _DENY),
        }
        if writes:
            rules |= {_NEW_FOLDER: refer, **_opens(_if_any(_CREATING, refer) + _ALLOW)}
        else:
            writing = _if_any(os.O_ACCMODE | os.O_TRUNC | _CREATING, _READ_ONLY) + _ALLOW
            rules |= {f"{_NEW_FOLDER} {_REMOVAL}": _READ_ONLY, **_opens(writing)}
        self._program = _assemble(rules, _ALLOW)

    def install(self, pid: int) -> int | None:
        """Returns the descriptor on which referred calls arrive."""
        program = self._program.replace(struct.pack("I", _SELF), struct.pack("i", pid))
        program = program.replace(struct.pack("I", _GROUP), struct.pack("i", -pid))
        listener = _install(program, _NEW_LISTENER if self._asks else 0)
        return listener if self._asks else None


class Question(NamedTuple):
    """A call that waits for the zygote's leave. Only a register is given: memory could still change."""

    id: int
    name: str
    first_argument: int


_NAMES = {number: name for name, number in NUMBERS.items()}


def receive(listener: int) -> Question | None:
    """None if the caller was interrupted or killed meanwhile."""
    buffer = bytearray(80)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except FileNotFoundError:
        return None
    identifier, number, first_argument = struct.unpack_from("Q8xi12xi", buffer)
    return Question(identifier, _NAMES[number], first_argument)


def answer(listener: int, question: Question, error: int) -> None:
    """Lets the call go on if `error` is 0, and else fails it with that error."""
    try:
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", question.id, 0, -error, 0 if error else _CONTINUE))
    except FileNotFoundError:
        return
