"""Starts a session's commands under Landlock, seccomp and resource limits."""

import contextlib
import errno
import fcntl
import os
import resource
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from .. import landlock, linux, seccomp
from ..bpf import ALLOW, ASK, DENY, NEW_LISTENER, argument, assemble, fail, if_among, if_any, install
from ..job import MIB, JailError
from ..scratch import SYSTEM_PATHS
from .folder import Folder
from .messages import MAX_OPEN_FILES, Limits

# As the zygote's channel, it lies above the limit on descriptors, so that a command cannot have it again.
_CHANNEL_FD = MAX_OPEN_FILES + 1
_CONFINED = b"confined"
# The keeper limits resident memory. Address space is only a backstop, with room for threads' stacks.
_SPARE_ADDRESS_SPACE = 2048 * MIB
_CANNOT_START = 126
# Keepers and graded programs come first. Any nicer, and a command on a worker that is fully taken would get
# less than the tenth of a core that `longest_wall_seconds` allows for.
_NICENESS = 7

_FOR_TOOLS = (
    *("/usr/share/git-core", "/usr/share/perl", "/usr/share/perl5"),
    *("/etc/group", "/etc/mime.types", "/etc/nsswitch.conf", "/etc/os-release", "/etc/passwd"),
)

_HARMLESS = "creat flock getpriority link linkat mknod mknodat statfs symlink symlinkat"
# These succeed and do nothing. A process that left its Unix session would be lost to the keeper.
_IGNORED = """
    chown fadvise64 fchown fchownat lchown setgid setpriority setresgid setresuid setsid setuid sync syncfs
"""
_UNSUPPORTED = """
    fallocate fgetxattr flistxattr fremovexattr fsetxattr getxattr lgetxattr listxattr llistxattr lremovexattr
    lsetxattr removexattr setxattr
"""
_REFERRED = "fork vfork kill tgkill tkill chmod fchmod fchmodat utimensat"
_FILE_CONTROLS = (
    *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL),
    *(fcntl.F_GETLK, fcntl.F_SETLK, fcntl.F_SETLKW),
)


def _filter(abi: int, keeper: int) -> bytes:
    # With SIGCONT as the signal of its end, a child could wake its paused parent.
    usual_signal = argument(0, 0xFF) + if_among((0, signal.SIGCHLD), ASK) + DENY
    # Of two rules for one call, the first decides.
    rules = {
        _HARMLESS: ALLOW,
        _IGNORED: fail(0),
        _UNSUPPORTED: fail(errno.EOPNOTSUPP),
        _REFERRED: ASK,
        "clone": argument(0) + if_any(seccomp.FORBIDDEN_CLONE_FLAGS, DENY) + usual_signal,
        "rt_sigaction": argument(0) + if_among((signal.SIGCHLD,), ASK) + ALLOW,
        # In the keeper's group, a signal to one's own group would reach the keeper.
        "setpgid": argument(1) + if_among((keeper,), DENY) + ALLOW,
        "sendmsg": argument(0) + if_among((_CHANNEL_FD,), ALLOW) + DENY,
        "fcntl": argument(1) + if_among(_FILE_CONTROLS, ALLOW) + DENY,
        # Landlock covers it from its third ABI.
        "truncate": ALLOW if abi >= 3 else DENY,
    }
    common = {names: rule for names, rule in seccomp.common_rules().items() if names not in rules}
    return assemble(rules | common, fail(errno.ENOSYS))


class Confinement:
    def __init__(self, folder: Folder, limits: Limits, abi: int, python_paths: Sequence[str]) -> None:
        self._folder = folder
        self._limits = limits
        readable = [*SYSTEM_PATHS, *_FOR_TOOLS, *python_paths]
        self._rules = landlock.ruleset(abi, readable, [*folder.roots, os.devnull], session=True)
        self._filter = _filter(abi, os.getpid())
        self._environment = {**os.environ, "HOME": folder.work, "TMPDIR": folder.temporary}

    def start(self, command: Sequence[str | bytes], descriptors: Mapping[int, int]) -> tuple[int, int]:
        """Returns the pid, and the descriptor on which the referred calls of it and its descendants arrive.

        `descriptors` maps each number that the command gets to one of the keeper's.
        """
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                if (pid := linux.fork()) == 0:
                    self._become(command, descriptors, theirs.fileno())
            report, listeners, _, _ = socket.recv_fds(ours, 1000, 1)
        if report != _CONFINED:
            raise JailError(report.decode(errors="replace") or "a command died before it was confined")
        return pid, listeners[0]

    def _become(
        self, command: Sequence[str | bytes], descriptors: Mapping[int, int], channel: int
    ) -> NoReturn:
        try:
            report = socket.socket(fileno=os.dup2(channel, _CHANNEL_FD, inheritable=False))
            try:
                self._confine(descriptors, report)
            except Exception as error:
                report.send(repr(error).encode()[:1000])
            else:
                os.execve(command[0], list(command), self._environment)
        except (OSError, ValueError) as error:
            os.write(2, f"The command cannot start: {error}\n".encode())
        finally:
            os._exit(_CANNOT_START)

    def _confine(self, descriptors: Mapping[int, int], report: socket.socket) -> None:
        os.setpgid(0, 0)
        os.nice(_NICENESS)
        linux.call("prctl", linux.PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        for ignored in (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM, signal.SIGINT):
            signal.signal(ignored, signal.SIG_DFL)
        os.chdir(self._folder.work)
        landlock.enter(self._rules)
        moved = {to: fcntl.fcntl(at, fcntl.F_DUPFD_CLOEXEC, _CHANNEL_FD) for to, at in descriptors.items()}
        for target, source in moved.items():
            os.dup2(source, target)
        os.closerange(max(moved) + 1, _CHANNEL_FD)
        for kind, value in (
            (resource.RLIMIT_AS, self._limits.memory_bytes + _SPARE_ADDRESS_SPACE),
            # One byte more than is allowed, so that a file that is cut short shows as too much.
            (resource.RLIMIT_FSIZE, self._limits.disk_bytes + 1),
            (resource.RLIMIT_CORE, 0),
            (resource.RLIMIT_SIGPENDING, 256),
        ):
            # A hard limit that is lower already cannot be raised.
            with contextlib.suppress(ValueError):
                resource.setrlimit(kind, (value, value))
        socket.send_fds(report, [_CONFINED], [listener := install(self._filter, NEW_LISTENER)])
        os.close(listener)
        resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))


def shell() -> str:
    return "/bin/bash" if Path("/bin/bash").exists() else "/bin/sh"
