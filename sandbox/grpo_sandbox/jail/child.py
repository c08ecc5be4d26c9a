"""What a fork of the zygote does: give up its rights, say so, and become the program."""

import _signal  # type: ignore[import-not-found]
import _socket
import errno
import fcntl
import marshal
import os
import resource
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from . import interpreter, landlock, linux
from .job import FIRST_PIPE_FD, MAX_OPEN_FILES, MAX_TASKS, MIB, PRODUCT_FD, Job
from .scratch import Scratch
from .seccomp import CHANNEL_FD, ChildFilter
from .shared_file import SHARED_FD

# What a child says on its channel, which it closes before any of the program runs.
CONFINED = b"confined"
SYNTAX_ERROR = b"syntax error"

SEARCH_PATH = ("/usr/local/bin", "/usr/bin", "/bin")

# The watch limits resident memory. Address space is only a backstop, with room for the huge thread stacks
# that solutions ask for and never fill.
_SPARE_ADDRESS_SPACE = 1280 * MIB
_MFD_EXEC = 0x10
_OUT_OF_THE_WAY = 128
_BYTECODE_FD = CHANNEL_FD + 1


class Descriptors(NamedTuple):
    """Memory files that the warden made for one job."""

    job: int
    stdin: int
    stdout: int
    stderr: int
    product: int
    bytecode: int


class Confinement(NamedTuple):
    scratch: Scratch
    program_filter: ChildFilter
    tester_filter: ChildFilter
    compiler_filter: ChildFilter
    asks: bool
    address_space: int


def become(
    files: Descriptors, pipes: Sequence[tuple[int, int]], channel: int, shared: int, confinement: Confinement
) -> NoReturn:
    """Never returns into the zygote's loop, whatever the program raises."""
    status = 1
    try:
        os.dup2(channel, CHANNEL_FD, inheritable=False)
        os.dup2(shared, SHARED_FD, inheritable=False)
        report = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, CHANNEL_FD)
        try:
            job, executable = _confine(files, pipes, report, confinement)
        except Exception as error:
            report.send(str(error).encode()[:1000] or repr(error).encode())
        else:
            status = _interpret(job, report) if executable is None else _replace(job, executable)
    finally:
        os._exit(status)


def _confine(
    files: Descriptors, pipes: Sequence[tuple[int, int]], report: _socket.socket, confinement: Confinement
) -> tuple[Job, int | str | None]:
    os.setpgid(0, 0)
    linux.call("prctl", linux.PR_SET_PDEATHSIG, _signal.SIGKILL)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    job = Job(*marshal.loads(os.pread(files.job, os.lseek(files.job, 0, os.SEEK_END), 0)))
    os.chdir(confinement.scratch.path)
    for name, content in job.files:
        Path(name).write_bytes(content)
    if confinement.scratch.rules is not None:
        landlock.enter(confinement.scratch.rules)
    _arrange(job, files, pipes)
    executable = _executable(job)
    _limit(job, confinement)
    special = {"compiler": confinement.compiler_filter, "tester": confinement.tester_filter}
    listener = special.get(job.kind, confinement.program_filter).install(os.getpid())
    if listener is None:
        report.send(CONFINED)
    else:
        report.sendmsg([CONFINED], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", listener))])
        os.close(listener)
    # Only now, because this also bounds the descriptors that all of the user's processes have in transit.
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, MAX_OPEN_FILES))
    return job, executable


def _arrange(job: Job, files: Descriptors, pipes: Sequence[tuple[int, int]]) -> None:
    """Leaves the job with its own descriptors, at their agreed numbers, and with none of the zygote's."""
    wanted = {0: files.stdin, 1: files.stdout, 2: files.stderr, PRODUCT_FD: files.product}
    for position, (number, writes) in enumerate(job.pipes):
        target = int(writes) if job.piped_stdio else FIRST_PIPE_FD + position
        wanted[target] = fcntl.fcntl(pipes[number][writes], fcntl.F_DUPFD, _OUT_OF_THE_WAY)
    # Processes that write to a memory file at the same moment would overwrite each other.
    for output in (files.stdout, files.stderr):
        fcntl.fcntl(output, fcntl.F_SETFL, os.O_APPEND)
    os.dup2(files.bytecode, _BYTECODE_FD, inheritable=False)
    for target, source in wanted.items():
        os.dup2(source, target)
    os.closerange(max(wanted) + 1, CHANNEL_FD)
    if job.kind not in ("function", "cell"):
        os.close(PRODUCT_FD)


def _executable(job: Job) -> int | str | None:
    if job.kind == "compiler":
        for folder in SEARCH_PATH:
            if os.access(path := f"{folder}/{job.args[0]}", os.X_OK):
                return path
        raise OSError(f"{job.args[0]} is not installed where the sandbox runs programs")
    if job.kind != "binary":
        return None
    # A memory file, so that the scratch volume may be mounted noexec.
    try:
        binary = linux.memory_file("program", _MFD_EXEC)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        binary = linux.memory_file("program")
    with os.fdopen(binary, "wb", closefd=False) as file:
        file.write(job.code)
    return binary


def _limit(job: Job, confinement: Confinement) -> None:
    limits = {
        resource.RLIMIT_AS: confinement.address_space + job.memory_bytes + _SPARE_ADDRESS_SPACE,
        # One byte more than is allowed, so that too much output can be told from just enough.
        resource.RLIMIT_FSIZE: job.file_bytes + 1,
        resource.RLIMIT_CPU: int(job.seconds) + 2,
    }
    if not confinement.asks:
        limits[resource.RLIMIT_NPROC] = MAX_TASKS
    for kind, value in limits.items():
        resource.setrlimit(kind, (value, value))


def _interpret(job: Job, report: _socket.socket) -> int:
    def compiled(bytecode: bytes | None) -> None:
        if bytecode is None:
            report.send(SYNTAX_ERROR)
        elif bytecode:
            os.write(_BYTECODE_FD, bytecode)
        os.close(_BYTECODE_FD)
        report.close()

    return interpreter.run(job, compiled)


def _replace(job: Job, executable: int | str) -> int:
    for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
        _signal.signal(ignored_by_python, _signal.SIG_DFL)
    try:
        os.execve(
            executable, list(job.args) if job.kind == "compiler" else ["program", *job.args], os.environ
        )
    except OSError as error:
        # Source code can ask the linker for a binary that does not load, so this is the program's fault.
        os.write(2, f"the program cannot start: {error}\n".encode())
        return 126
