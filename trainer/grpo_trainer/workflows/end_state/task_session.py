"""A session whose calls start in a task's working folder, with the task's variables."""

import os
import posixpath
import shlex
from collections.abc import Mapping
from dataclasses import replace

from grpo_trainer.sessions import Result, Session
from grpo_trainer.sessions.session import DEFAULT_TIMEOUT_SECONDS

# Once for each interpreter, so that the model's own changes last and a restarted one is set up again.
_ENTER = """import os, sys
if not hasattr(sys, "task_folder"):
    sys.task_folder = folder
    os.environ.update(variables)
    further = filter(None, variables.get("PYTHONPATH", "").split(":"))
    sys.path[:0] = [folder, *(os.path.join(folder, each) for each in further)]
    if os.path.isdir(folder):
        os.chdir(folder)
"""


def exports(variables: Mapping[str, str]) -> str:
    """The start of a command that sets these."""
    return "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items())


class TaskSession:
    """It has the calls of a `Session`. Relative paths start at `folder`. `scratch` is for our own files."""

    def __init__(
        self, session: Session, folder: str, scratch: str, variables: Mapping[str, str], *, is_moved: bool
    ) -> None:
        self.plain, self.folder, self.scratch = session, folder, scratch
        self._prefix = (f"cd {shlex.quote(folder)}; " if is_moved else "") + exports(variables)
        names = {"folder": folder, "variables": dict(variables)}
        self._first_cell = f"exec({_ENTER!r}, {names!r})"

    def path(self, path: str | os.PathLike[str]) -> str:
        return posixpath.join(self.folder, os.fspath(path))

    async def run(self, command: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        return await self.plain.run(self._prefix + command, timeout_seconds)

    async def python(self, code: str, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS) -> Result:
        if not self._prefix:
            return await self.plain.python(code, timeout_seconds)
        entered = await self.plain.python(self._first_cell, timeout_seconds)
        if entered.exit_code not in (0, 1):  # there is no interpreter
            return entered
        result = await self.plain.python(code, timeout_seconds)
        return replace(result, output=entered.output + result.output)

    async def write(self, path: str | os.PathLike[str], content: bytes | str) -> None:
        await self.plain.write(self.path(path), content)

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        return await self.plain.read(self.path(path))

    async def end_processes(self) -> None:
        await self.plain.end_processes()
