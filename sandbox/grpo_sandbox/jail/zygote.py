"""The warm interpreter that forks a child for each job and watches it."""

import _socket
import array
import contextlib
import gc
import marshal
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any

from . import child, interpreter, landlock, linux, seccomp, shared_file, usage
from .child import Confinement, Descriptors
from .job import MAX_JOBS, JailError
from .scratch import Scratch, empty
from .watch import Budget, Tree, watch

MESSAGE_BYTES = 8192

_PER_JOB = len(Descriptors._fields)
_ROOM_FOR_DESCRIPTORS = _socket.CMSG_SPACE(4 * _PER_JOB * MAX_JOBS)

_NO_LANDLOCK = (
    "this kernel offers no Landlock. It needs Linux 5.13 or later with landlock among its security modules, "
    "and a seccomp profile that allows the landlock system calls. Use such a node, or a sandboxing runtime "
    "class such as gVisor (isolation Runtime), or the E2B provider"
)
NO_LISTENER = (
    "seccomp user notification is not available, most likely because the container runtime already uses it "
    "for this container. Use the runtime's default seccomp profile"
)


def _receive(connection: _socket.socket) -> tuple[bytes, list[int]]:
    message, extras, _, _ = connection.recvmsg(MESSAGE_BYTES, _ROOM_FOR_DESCRIPTORS)
    return message, list(array.array("i", extras[0][2])) if extras else []


def _adopt_orphans() -> bool:
    """False in old gVisor. There a program's orphans would stay as zombies, so it may not fork."""
    try:
        linux.call("prctl", linux.PR_SET_CHILD_SUBREAPER, 1)
    except OSError:
        return False
    return True


class Zygote:
    """Confines itself as far as it can while it still has to fork and watch."""

    def __init__(self, warden: _socket.socket, folder: Path, settings: dict[str, Any]) -> None:
        self._warden = warden
        self.abi = min(landlock.kernel_abi(), settings["max_landlock_abi"])
        if not self.abi and settings["needs_landlock"]:
            raise JailError(_NO_LANDLOCK)
        sys.path[:] = [entry for entry in sys.path[1:] if entry] + settings["site_packages"]
        interpreter.warm_up(settings["libraries"])
        scratches = [Scratch(folder / str(at), self.abi, settings["python_paths"]) for at in range(MAX_JOBS)]

        linux.hide_memory()
        linux.drop_capabilities()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # gVisor has no such limit.
        with contextlib.suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_SIGPENDING, (256, 256))
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        asks = seccomp.can_ask()
        if self.abi and not asks:
            raise JailError(NO_LISTENER)
        self._child_signals = linux.signal_descriptor(signal.SIGCHLD)
        forks = _adopt_orphans()
        filters = (
            seccomp.ChildFilter(asks=asks, writes=bool(self.abi), forks=forks),
            seccomp.ChildFilter(asks=asks, writes=bool(self.abi), forks=forks, hidden=True),
            seccomp.ChildFilter(asks=asks, writes=True, forks=True),
        )
        address_space = usage.own_address_space()
        self._confinements = [Confinement(scratch, *filters, asks, address_space) for scratch in scratches]
        seccomp.install_allow_list()
        # Frozen objects are not visited by a child's collector, so their pages stay shared.
        gc.collect()
        gc.freeze()

    def serve(self) -> None:
        while True:
            message, descriptors = _receive(self._warden)
            if not message:
                return
            budgets, pipe_count, folders = marshal.loads(message)
            confinements = [self._confinements[at] for at in folders]
            pipes = [os.pipe() for _ in range(pipe_count)]
            trees, channels, files = [], [], []
            for at, budget in enumerate(budgets):
                files.append(Descriptors(*descriptors[at * _PER_JOB : (at + 1) * _PER_JOB]))
                ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
                shared = shared_file.create()
                if (pid := linux.fork()) == 0:
                    child.become(files[at], pipes, theirs.fileno(), shared, confinements[at])
                theirs.close()
                report, listeners = _receive(ours)
                if report != child.CONFINED:
                    raise JailError(report.decode(errors="replace") or "a child died before it was confined")
                descriptors += [shared, *listeners]
                channels.append(ours)
                trees.append(Tree(pid, listeners[0] if listeners else None, shared, Budget(*budget)))
            for pipe in pipes:
                os.close(pipe[0])
                os.close(pipe[1])
            watch(trees, self._child_signals, self._warden.fileno())
            endings = list(map(_conclude, trees, channels, files, confinements))
            for descriptor in descriptors:
                os.close(descriptor)
            self._warden.send(marshal.dumps(endings))


def _conclude(
    tree: Tree, channel: _socket.socket, files: Descriptors, confinement: Confinement
) -> tuple[object, ...]:
    syntax_error = channel.recv(MESSAGE_BYTES) == child.SYNTAX_ERROR
    channel.close()
    budget = tree.budget
    collected = bool(budget.collect) and confinement.scratch.copy_out(budget.collect, files.product)
    if tree.creations or budget.has_files or tree.listener is None:
        confinement.scratch.clear()
    return tree.status, tree.exceeded, syntax_error, tree.cpu_seconds, collected


def main(descriptor: int) -> None:
    """Answers the settings with the Landlock ABI in use, and each request with how its jobs ended.

    After any failure it answers with the reason, as a string, and exits: the warden starts a clean one.
    """
    # The router chose the number, and a child closes only those below its channel.
    warden = _socket.socket(fileno=os.dup(descriptor))
    os.close(descriptor)
    settings = marshal.loads(warden.recv(MESSAGE_BYTES))
    folder = Path(settings["folder"])
    try:
        zygote = Zygote(warden, folder, settings)
        warden.send(marshal.dumps(zygote.abi))
        zygote.serve()
    except (JailError, OSError, ValueError) as error:
        with contextlib.suppress(OSError):
            warden.send(marshal.dumps(str(error)))
    finally:
        # The warden cleans up too, but it may have been killed.
        with contextlib.suppress(OSError):
            empty(folder)
            folder.rmdir()
