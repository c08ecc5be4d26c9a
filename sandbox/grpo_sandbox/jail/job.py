"""What the jail is asked to run, and what comes back. No expected output reaches a program's job."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

MIB = 1 << 20

MAX_TASKS = 64
MAX_OPEN_FILES = 128
MAX_SOCKET_PAIRS = 448
MAX_CREATIONS = 16
MAX_JOBS = 5
MAX_BYTECODE_BYTES = MIB
STDERR_TAIL_BYTES = 4096

# Where a job finds the descriptor for its product, and the first of its pipes to other jobs.
PRODUCT_FD = 3
FIRST_PIPE_FD = 4

Kind = Literal["script", "function", "cell", "tester", "tested", "binary", "compiler"]
Excess = Literal["time", "memory", "output"]


class Job(NamedTuple):
    """One process tree.

    - `script`: `code` is Python, run as `__main__`.
    - `function`: `code` is a Python module; `function` is called with the JSON array on standard input,
      and the product is the result as JSON. Among the arguments, `{"$items": [[key, value], ...]}` is a
      dict whose keys need not be strings.
    - `cell`: `code` is a notebook cell; the product is JSON with its last value or its error.
    - `tester`: `code` is a marshalled `harness.tester.Plan`, with the `args` "pytest" if it needs that. It
      reports on standard output, and keeps its memory hidden.
    - `tested`: `code` is a Python module that serves the tester beside it.
    - `binary`: `code` is an executable.
    - `compiler`: `args` is a command of the image. It alone may write without Landlock.

    `files` are put in the working folder, and the file named `collect` becomes the product. `pipes` names
    pipes shared with the jobs that run beside this one, as (number, is the writing end). They appear
    from `FIRST_PIPE_FD` on, or with `piped_stdio` as standard input and output. `bytecode`, from an earlier
    outcome of the same code, saves compiling it again. A `tested` job works in the first job's folder.
    """

    kind: Kind
    code: bytes = b""
    stdin: bytes = b""
    args: Sequence[str] = ()
    files: Sequence[tuple[str, bytes]] = ()
    collect: str = ""
    function: str = ""
    preamble: bool | Literal["Verl"] = False
    pipes: Sequence[tuple[int, bool]] = ()
    piped_stdio: bool = False
    seconds: float = 5.0
    memory_bytes: int = 1024 * MIB
    file_bytes: int = 16 * MIB
    bytecode: bytes = b""


class Outcome(NamedTuple):
    """How a job ended. `status` is the exit status, or minus the signal."""

    status: int
    exceeded: Excess | None
    syntax_error: bool
    cpu_seconds: float
    stdout: bytes = b""
    stderr: bytes = b""
    product: bytes | None = None
    bytecode: bytes = b""

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and self.exceeded is None


class JailError(Exception):
    """The jail failed, through no fault of the program."""


class CannotIsolateError(JailError):
    """This machine cannot keep the jail's promises, so trying again will not help."""


def longest_wall_seconds(seconds: float) -> float:
    """When a job is stopped even though it is waiting for a CPU and has time left."""
    return 10 * seconds + 10
