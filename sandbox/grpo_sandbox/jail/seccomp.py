"""The two seccomp filters.

Installing a long filter costs more than running a small program. So the zygote installs the allow-list
once, for itself and all its forks, and each child adds a short filter that takes away what only the zygote
needs and refers new tasks, signals, socket pairs and files to the zygote.
"""

import errno
import fcntl
import os
import struct
import termios
from typing import NamedTuple

from .bpf import (
    ALLOW,
    ASK,
    DENY,
    NEW_LISTENER,
    READ_ONLY,
    argument,
    assemble,
    fail,
    if_among,
    if_any,
    install,
    masked,
    opens,
)
from .linux import PR_SET_DUMPABLE
from .syscalls import NUMBERS

# The one descriptor on which a child may send others. It lies above the child's limit on descriptors, so
# once it is closed the program cannot have it again.
CHANNEL_FD = 200

CLONE_FILES, CLONE_THREAD = 0x400, 0x10000

_CONTINUE = 1
_RECEIVE, _SEND, _IS_VALID, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103

# Namespaces, CLONE_PIDFD, CLONE_PTRACE, CLONE_PARENT and CLONE_UNTRACED.
FORBIDDEN_CLONE_FLAGS = 0x7E020000 | 0x1000 | 0x2000 | 0x8000 | 0x800000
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


def common_rules() -> dict[str, bytes]:
    """What is decided alike for graded programs and for sessions."""
    # Before its third ABI, Landlock lets O_TRUNC empty a file that is opened only for reading.
    truncating = masked(os.O_TRUNC | os.O_ACCMODE) + if_among(
        (os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE), READ_ONLY
    )
    # Shared anonymous memory can be kept without being resident in any process, where it is not counted.
    shared = _MAP_SHARED | _MAP_ANONYMOUS
    # A pair of datagram sockets could still send to any named socket.
    connected = argument(1, 0xF) + if_among((_SOCK_STREAM, _SOCK_SEQPACKET), ALLOW) + DENY
    controls = (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD)
    requests = (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD, _RECEIVE, _SEND)
    return {
        _HARMLESS: ALLOW,
        f"{_NEW_FOLDER} {_REMOVAL}": ALLOW,
        _IGNORED: fail(0),
        _REFUSED: DENY,
        **opens(truncating + ALLOW),
        "mmap": argument(3, shared) + if_among((shared,), DENY) + ALLOW,
        "clone": argument(0) + if_any(FORBIDDEN_CLONE_FLAGS, DENY) + ALLOW,
        "socketpair": argument(0) + if_among((_AF_UNIX,), connected) + DENY,
        "prlimit64": argument(0) + if_among((0,), ALLOW) + DENY,
        "fcntl": argument(1) + if_among((*controls, fcntl.F_GETFL, fcntl.F_SETFL), ALLOW) + DENY,
        "ioctl": argument(1) + if_among(requests, ALLOW) + fail(errno.ENOTTY),
    }


def install_allow_list() -> None:
    """Unlisted calls fail with ENOSYS, which makes the C library fall back on older ones."""
    rules = common_rules() | {" ".join((_ZYGOTE_ONLY, _NEW_TASK, _SIGNAL, "sendmsg")): ALLOW}
    install(assemble(rules, fail(errno.ENOSYS)), 0)


def can_ask() -> bool:
    """Whether a filter can refer calls to the zygote. Tried in a fork, since a filter is for good."""
    if (pid := os.fork()) == 0:
        try:
            install(ALLOW, NEW_LISTENER)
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
        refer = ASK if asks else ALLOW
        # A program may show its memory to the zygote, and not hide it again. Without Landlock that shows it
        # to the jobs beside it too, so one that holds tests stays hidden.
        only_one = DENY if hidden else if_among((1,), ALLOW) + DENY
        rules = {
            "prctl": argument(0) + if_among((PR_SET_DUMPABLE,), argument(1) + only_one) + DENY,
            _ZYGOTE_ONLY: DENY,
            "socketpair": refer,
            "sendmsg": argument(0) + if_among((CHANNEL_FD,), ALLOW) + DENY,
            _NEW_TASK: refer if forks else DENY,
            "clone": refer if forks else argument(0) + if_any(CLONE_THREAD, refer) + DENY,
            _SIGNAL: argument(0) + if_among((_SELF, _GROUP, 0), ALLOW) + (ASK if asks else DENY),
        }
        if writes:
            rules |= {_NEW_FOLDER: refer, **opens(if_any(_CREATING, refer) + ALLOW)}
        else:
            writing = if_any(os.O_ACCMODE | os.O_TRUNC | _CREATING, READ_ONLY) + ALLOW
            rules |= {f"{_NEW_FOLDER} {_REMOVAL}": READ_ONLY, **opens(writing)}
        self._program = assemble(rules, ALLOW)

    def install(self, pid: int) -> int | None:
        """Returns the descriptor on which referred calls arrive."""
        program = self._program.replace(struct.pack("I", _SELF), struct.pack("i", pid))
        program = program.replace(struct.pack("I", _GROUP), struct.pack("i", -pid))
        listener = install(program, NEW_LISTENER if self._asks else 0)
        return listener if self._asks else None


class Question(NamedTuple):
    """A call that waits for leave. Leave can rest only on registers: memory could still change."""

    id: int
    name: str
    first_argument: int
    """As a C `int`."""
    thread: int
    arguments: tuple[int, ...]


_NAMES = {number: name for name, number in NUMBERS.items()}


def receive(listener: int) -> Question | None:
    """None if the caller was interrupted or killed meanwhile."""
    buffer = bytearray(80)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except FileNotFoundError:
        return None
    identifier, number, first_argument = struct.unpack_from("Q8xi12xi", buffer)
    thread, *arguments = struct.unpack_from("8xI20x6Q", buffer)
    return Question(identifier, _NAMES[number], first_argument, thread, tuple(arguments))


def answer(listener: int, question: Question, error: int) -> None:
    """Lets the call go on if `error` is 0, and else fails it with that error."""
    _send(listener, question, error, 0 if error else _CONTINUE)


def conclude(listener: int, question: Question, error: int) -> None:
    """Ends a call that was made on the caller's behalf, with that error or with success."""
    _send(listener, question, error, 0)


def give(listener: int, question: Question, descriptor: int, flags: int) -> None:
    """Ends a call with a copy of the descriptor as its result. `flags` may be O_CLOEXEC."""
    request = bytearray(struct.pack("QIIII", question.id, 0, descriptor, 0, flags))
    _send(listener, question, 0, 0, fcntl.ioctl(listener, _ADD_DESCRIPTOR, request))


def is_waiting(listener: int, question: Question) -> bool:
    """Whether the caller still waits, so that its id has not gone to another process."""
    try:
        fcntl.ioctl(listener, _IS_VALID, struct.pack("Q", question.id))
    except FileNotFoundError:
        return False
    return True


def _send(listener: int, question: Question, error: int, flags: int, result: int = 0) -> None:
    try:
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", question.id, result, -error, flags))
    except FileNotFoundError:
        return
