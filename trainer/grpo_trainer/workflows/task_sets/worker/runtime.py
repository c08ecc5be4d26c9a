"""A runtime of `verifiers` whose commands and files are those of a sandbox session."""

import hashlib
import posixpath
import secrets
import shlex
from typing import Any, Literal

import verifiers.v1 as vf
from verifiers.v1 import runtimes

from grpo_trainer.workflows.task_sets.protocol import Failure, UseSession
from grpo_trainer.workflows.task_sets.worker.link import PLAYING

_COMMAND_SECONDS = 600
_MAX_ERROR_BYTES = 2**16
_KILLED = 137


class SessionRuntime(vf.Runtime):  # type: ignore[misc]
    """The session is opened by its first use, so a task that runs nothing needs no sandbox."""

    def __init__(self, config: Any, name: str | None = None) -> None:
        super().__init__(name)
        self.config, self.info = config, runtimes.DockerRuntimeInfo(id=self.name)
        self._playing, self._is_open = PLAYING.get(), False
        # Without the task's, it would be the library's default. A folder is one of that image.
        self._image = config.image if "image" in config.model_fields_set else None
        self._folder = (self._image and config.workdir) or ""

    async def _use(self, method: Literal["run", "write", "read", "close"], *arguments: Any) -> Any:
        self._is_open = method != "close"
        answer = await self._playing.ask(UseSession(self.name, self._image, method, arguments))
        if isinstance(answer, Failure):
            raise vf.SandboxError(answer.message)
        return answer

    async def start(self) -> None:
        pass

    async def teardown(self) -> None:
        if self._is_open and not self._playing.is_over:
            await self._use("close")

    async def alive(self) -> bool:
        return True  # the trainer knows if a session is lost

    async def run(self, argv: list[str], env: dict[str, str]) -> Any:
        """A session has one stream of output, so the errors go to a file and follow a marker."""
        variables = [f"{name}={value}" for name, value in self.process_env(env).items()]
        marker, errors = secrets.token_hex(16), '"${TMPDIR:-/tmp}/.stderr"'
        enter = "mkdir -p {0} && cd {0} && ".format(shlex.quote(self._folder)) if self._folder else ""
        script = (
            f"({enter}{shlex.join(['env', *variables, *argv])}) 2>{errors}; code=$?; printf {marker}; "
            f"tail -c {_MAX_ERROR_BYTES} {errors}; exit $code"
        )
        output, code = await self._use("run", script, _COMMAND_SECONDS)
        stdout, _, stderr = output.partition(marker)
        return vf.ProgramResult(_KILLED if code is None else code, stdout, stderr)

    async def write(self, path: str, data: bytes) -> None:
        await self._use("write", posixpath.join(self._folder, path), data)

    async def _read(self, path: str, max_bytes: int | None = None) -> bytes:
        data: bytes = await self._use("read", posixpath.join(self._folder, path))
        return data[:max_bytes]

    async def prepare_uv_script(
        self, script: str | bytes, env: dict[str, str] | None = None, *, activate: bool = True
    ) -> list[str]:
        """A session has no network, so the script gets the packages of the session's image.

        It is written each time, since the model may have changed it.
        """
        data = script.encode() if isinstance(script, str) else script
        path = f".scripts/{hashlib.sha256(data).hexdigest()[:16]}.py"
        await self.write(path, data)
        return ["python3", "-I", path]


def use_sessions_for_containers() -> None:
    """Makes every runtime but `subprocess` a session, so that none is hosted and no tunnel is opened.

    The library has no way to add a runtime. All that make one look its class up with this function.
    """
    assert callable(runtimes._runtime_cls)
    runtimes._runtime_cls = lambda config: (
        runtimes.SubprocessRuntime if config.type == "subprocess" else SessionRuntime
    )
