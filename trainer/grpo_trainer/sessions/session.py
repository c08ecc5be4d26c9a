"""What can be done in a session."""

import errno
import os
from dataclasses import dataclass
from typing import Literal

from grpo_api.grading import MAX_SOURCE_BYTES, MIB
from grpo_api.sessions import (
    MAX_CALL_SECONDS,
    MAX_FILE_BYTES,
    EndProcesses,
    Execute,
    Executed,
    FileError,
    Moved,
    Read,
    Write,
)
from grpo_trainer.sessions.connection import Connection

DEFAULT_TIMEOUT_SECONDS = 30
_LONGEST_PATH = 4095


@dataclass(frozen=True)
class Result:
    """How a command or a cell ended."""

    output: str
    """Standard output and error together. A last line in brackets says so if a limit stopped it."""
    exit_code: int | None
    """None if a limit stopped it. A cell has 1 if it raised, and else 0."""
    is_timed_out: bool
    is_cut: bool
    """The middle of the output is left out."""


class Session:
    """Calls take turns. Each raises `SandboxUnavailable` if the router or the session is lost."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def run(self, command: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        """Runs a command in a new shell, in the working folder."""
        return await self._execute("Shell", command, timeout_seconds)

    async def python(self, code: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        """Runs a cell in the session's interpreter, and prints the value of a last expression."""
        return await self._execute("Python", code, timeout_seconds)

    async def write(self, path: str | os.PathLike[str], content: bytes | str) -> None:
        """Writes a file, and makes the folders that are missing. Raises `OSError` as `open` would."""
        data = _encoded(content) if isinstance(content, str) else content
        if len(data) > MAX_FILE_BYTES:
            raise _file_error("EFBIG", path)
        await self._move(Write(path=_encoded_path(path), content=data), path)

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        """Raises `OSError` as `open` would, and `PermissionError` for a path outside the session."""
        return await self._move(Read(path=_encoded_path(path)), path)

    async def end_processes(self) -> None:
        """Kills all that the session runs, its interpreter too. Files stay, and further calls work."""
        await self._connection.call(EndProcesses())

    async def _execute(self, kind: Literal["Shell", "Python"], text: str, seconds: float) -> Result:
        if not 0 < seconds <= MAX_CALL_SECONDS:
            raise ValueError(f"timeout_seconds must be above 0 and at most {MAX_CALL_SECONDS}, not {seconds}")
        if len(source := _encoded(text)) > MAX_SOURCE_BYTES:
            return Result(
                f"[Not run: it is longer than {MAX_SOURCE_BYTES // MIB} MiB.]\n", None, False, False
            )
        answer = await self._connection.call(Execute(kind=kind, source=source, timeout_seconds=seconds))
        assert isinstance(answer, Executed)
        return Result(answer.output, answer.exit_code, answer.exceeded == "time", answer.is_cut)

    async def _move(self, call: Read | Write, path: str | os.PathLike[str]) -> bytes:
        answer = await self._connection.call(call)
        if isinstance(answer, FileError):
            raise _file_error(answer.code, path)
        assert isinstance(answer, Moved)
        return answer.content


def _encoded(text: str) -> bytes:
    """A model can write half of a surrogate pair in JSON."""
    return text.encode(errors="surrogatepass")


def _encoded_path(path: str | os.PathLike[str]) -> bytes:
    if len(encoded := _encoded(os.fspath(path))) > _LONGEST_PATH:
        raise _file_error("ENAMETOOLONG", path)
    return encoded


def _file_error(code: str, path: str | os.PathLike[str]) -> OSError:
    number = getattr(errno, code, errno.EINVAL)
    limit = f" (at most {MAX_FILE_BYTES // MIB} MiB can be moved)" if code == "EFBIG" else ""
    return OSError(number, os.strerror(number) + limit, os.fspath(path))
