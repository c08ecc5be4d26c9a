"""The trusted side of the jail: starts zygotes, hands them jobs and reads what the jobs wrote."""

import contextlib
import marshal
import os
import signal
import site
import socket
import subprocess
import sys
import tempfile
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import linux, usage
from .child import SEARCH_PATH, Descriptors
from .job import STDERR_TAIL_BYTES, JailError, Job, Outcome, longest_wall_seconds
from .scratch import empty
from .zygote import MESSAGE_BYTES

_START_SECONDS = 60

# The room for the main thread's stack is fixed at exec, so the limit is raised in a step before it.
_LAUNCH = """
import os, resource, sys
resource.setrlimit(resource.RLIMIT_STACK, (resource.getrlimit(resource.RLIMIT_STACK)[1],) * 2)
os.execv(sys.executable, [sys.executable, "-S", "-s", "-B", "-c", *sys.argv[1:]])
"""
_ENTER = (
    f"import sys; sys.path[0] = sys.argv[1]; from {__package__}.zygote import main; main(int(sys.argv[2]))"
)

ENVIRONMENT = {
    "PATH": ":".join((str(Path(sys.executable).parent), *SEARCH_PATH)),
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
    # The order of a set, and so a verdict, must not depend on which worker or replica ran the program.
    "PYTHONHASHSEED": "0",
    "HOME": ".",
    "TMPDIR": ".",
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # Binds every symbol once in the zygote, and not again in each fork.
    "LD_BIND_NOW": "1",
}


class Isolation(NamedTuple):
    """What the jail insists on. The second field makes it behave as it does on a kernel that offers less."""

    needs_landlock: bool = True
    max_landlock_abi: int = 99


def patience_seconds(jobs: Sequence[Job]) -> float:
    """After this long without an answer, the zygote itself has failed."""
    return longest_wall_seconds(max(job.seconds for job in jobs)) + _START_SECONDS


def python_paths() -> list[str]:
    """The interpreter and its packages, but not the rest of a prefix, which may be a home folder."""
    parts = ("bin", "lib", "lib64", "pyvenv.cfg")
    return [f"{prefix}/{part}" for prefix in {sys.prefix, sys.base_prefix} for part in parts]


class _ZygoteProcess:
    def __init__(self, isolation: Isolation, libraries: tuple[str, ...]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="grpo-jail-"))
        self.connection, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        root = Path(__file__).parents[2]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-S", "-I", "-c", _LAUNCH, _ENTER, str(root), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=ENVIRONMENT,
                cwd=self._folder,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        settings = {
            **isolation._asdict(),
            "folder": str(self._folder),
            "libraries": libraries,
            "site_packages": site.getsitepackages(),
            "python_paths": python_paths() + site.getsitepackages(),
        }
        self.connection.send(marshal.dumps(settings))

    def receive(self) -> Any:
        message = self.connection.recv(MESSAGE_BYTES)
        if not message:
            raise JailError("the jail's process ended")
        if isinstance(reply := marshal.loads(message), str):
            raise JailError(reply)
        return reply

    def close(self) -> None:
        """Ends the zygote and whatever is left in its session."""
        self.connection.close()
        # The zygote is not reaped before this, so its id cannot have gone to another session.
        for group in {self.process.pid, *_groups_of_session(self.process.pid)}:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)
        self.process.wait()
        with contextlib.suppress(OSError):
            empty(self._folder)
            self._folder.rmdir()


def _groups_of_session(session: int) -> Iterator[int]:
    for pid in usage.members(session, os.getsid):
        with contextlib.suppress(ProcessLookupError):
            yield os.getpgid(pid)


class Warden:
    """Runs one set of jobs at a time. Zygotes start when needed, and again after a failure.

    Jobs that need numpy or the harness get a zygote that has imported it; it would slow all other forks.
    """

    def __init__(self, isolation: Isolation) -> None:
        self._isolation = isolation
        self._zygotes: dict[tuple[str, ...], _ZygoteProcess] = {}
        self.landlock_abi = 0

    def steps(self, jobs: Sequence[Job], outcomes: list[Outcome]) -> Generator[socket.socket, None, None]:
        """Runs the jobs side by side and fills `outcomes`.

        Yields a socket whenever it has to wait until that is readable, so that it serves callers with and
        without an event loop. Closing it early kills the jobs.
        """
        libraries = _libraries(jobs)
        descriptors: list[int] = []
        try:
            if libraries not in self._zygotes:
                self._zygotes[libraries] = _ZygoteProcess(self._isolation, libraries)
                yield self._zygotes[libraries].connection
                self.landlock_abi = self._zygotes[libraries].receive()
            zygote = self._zygotes[libraries]
            for job in jobs:
                # Input travels on its own, so the child does not hold a second copy of it.
                fields: Any = tuple(job._replace(stdin=b""))
                for content in (marshal.dumps(fields), job.stdin, b"", b"", b"", b""):
                    descriptors.append(linux.memory_file("job"))
                    _fill(descriptors[-1], content)
            socket.send_fds(zygote.connection, [_request(jobs)], descriptors)
            yield zygote.connection
            size = len(Descriptors._fields)
            for at, ending in enumerate(zygote.receive()):
                outcomes.append(_outcome(jobs[at], ending, Descriptors(*descriptors[at * size :][:size])))
        except BaseException as error:
            if broken := self._zygotes.pop(libraries, None):
                broken.close()
            if isinstance(error, OSError):
                raise JailError(f"the jail failed: {error}") from error
            raise
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        with contextlib.closing(self.steps(jobs, outcomes)) as steps:
            for connection in steps:
                connection.settimeout(patience_seconds(jobs))
        return outcomes

    def close(self) -> None:
        while self._zygotes:
            self._zygotes.popitem()[1].close()


def _libraries(jobs: Sequence[Job]) -> tuple[str, ...]:
    """The modules that the zygote of these jobs should have imported."""
    names = ["numpy"] if any(job.kind != "binary" and b"numpy" in job.code for job in jobs) else []
    if jobs[0].kind == "tester":
        names += [".harness.tester_main", ".harness.program"]
        names += [".harness.pytest_file"] if "pytest" in jobs[0].args else []
    return tuple(names)


def _fill(descriptor: int, content: bytes) -> None:
    written = 0
    while written < len(content):
        written += os.pwrite(descriptor, memoryview(content)[written:], written)


def _request(jobs: Sequence[Job]) -> bytes:
    budgets = [
        (job.seconds, job.memory_bytes, job.kind == "compiler", bool(job.files), job.collect) for job in jobs
    ]
    pipe_count = max((number + 1 for job in jobs for number, _ in job.pipes), default=0)
    folders = [0 if job.kind == "tested" else at for at, job in enumerate(jobs)]
    return marshal.dumps((budgets, pipe_count, folders))


def _outcome(job: Job, ending: Any, files: Descriptors) -> Outcome:
    status, exceeded, syntax_error, cpu_seconds, collected = ending
    stdout, stderr, product, bytecode = (os.lseek(file, 0, os.SEEK_END) for file in files[2:])
    if max(stdout, stderr, product) > job.file_bytes or status == -signal.SIGXFSZ:
        exceeded, stdout, product = "output", 0, 0
    return Outcome(
        status,
        exceeded,
        syntax_error,
        cpu_seconds,
        os.pread(files.stdout, stdout, 0),
        os.pread(files.stderr, STDERR_TAIL_BYTES, max(0, stderr - STDERR_TAIL_BYTES)),
        os.pread(files.product, product, 0) if product or collected else None,
        os.pread(files.bytecode, bytecode, 0) if status == 0 else b"",
    )
