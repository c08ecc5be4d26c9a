"""Every call to the E2B SDK. A failed one is an outage, unless E2B refuses the key or the template."""

import asyncio
import contextlib
import logging
import random
import time
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from e2b import AuthenticationException, RateLimitException, SandboxException, SandboxQuery, TemplateException
from e2b_code_interpreter import AsyncSandbox

from grpo_sandbox import capacity, jail, metrics
from grpo_sandbox.jail import remote
from grpo_sandbox.jail.job import CannotIsolateError, JailError

logger = logging.getLogger(__name__)

# E2B ends a sandbox after this long, even if the router is killed. The longest job fits in it.
LIFE_SECONDS = 900

_OWNER_KEY = "grpo-sandbox-router"
_INSTALL_SECONDS = 120
# What E2B answers to a creation that it will refuse again. The SDK has no class for these.
_REFUSALS = (400, 403, 404, 422)

_INSTALL = """
import base64, json, pathlib, sys, tempfile, zlib
root = pathlib.Path(tempfile.mkdtemp())
(root / "grpo_sandbox").mkdir()
(root / "grpo_sandbox/__init__.py").touch()
for name, text in json.loads(zlib.decompress(base64.b64decode("{sources}"))).items():
    (root / "grpo_sandbox/jail" / name).parent.mkdir(parents=True, exist_ok=True)
    (root / "grpo_sandbox/jail" / name).write_text(text)
sys.path.insert(0, str(root))
from grpo_sandbox.jail import remote
remote.start()
"""


def _is_refusal(error: Exception) -> bool:
    """Whether a creation failed because of the key or the template."""
    if isinstance(error, AuthenticationException | TemplateException):
        return True
    return isinstance(error, SandboxException) and error.status_code in _REFUSALS


@contextlib.contextmanager
def _calling(call: str, subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The SDK lets the errors of its HTTP libraries through, and they share no base class.
        metrics.E2B_CALLS.labels(
            call, "RateLimited" if isinstance(error, RateLimitException) else "Failed"
        ).inc()
        kind = CannotIsolateError if call == "create" and _is_refusal(error) else JailError
        raise kind(f"E2B failed to {call} {subject}: {type(error).__name__}: {error}") from error
    metrics.E2B_CALLS.labels(call, "Succeeded").inc()


class Sandbox:
    def __init__(self, handle: AsyncSandbox, ends_at: float, request_seconds: float) -> None:
        self.id = handle.sandbox_id
        self.ends_at = ends_at
        self.landlock_abi = 0
        self.memory_bytes = 0
        self.bytes_sent = 0
        self.is_spent = False
        """It must not be lent again."""
        self._handle = handle
        self._request_seconds = request_seconds

    async def install(self) -> None:
        root = Path(jail.__file__).parent
        sources = {str(file.relative_to(root)): file.read_text() for file in root.rglob("*.py")}
        self.landlock_abi, memory = await self.execute(
            _INSTALL.format(sources=remote.pack(sources)), _INSTALL_SECONDS
        )
        self.memory_bytes = capacity.share_of_programs(memory, workers=1)
        metrics.LANDLOCK_ABI.set(self.landlock_abi)

    async def execute(self, cell: str, seconds: float) -> Any:
        self.bytes_sent += len(cell)
        with _calling("execute", f"a job in the sandbox {self.id}"):
            execution = await self._handle.run_code(
                cell, timeout=seconds, request_timeout=self._request_seconds
            )
        if execution.error:
            raise JailError(f"the E2B sandbox failed: {execution.error.name}: {execution.error.value}")
        return await asyncio.to_thread(remote.read_reply, "".join(execution.logs.stdout))


class Account:
    """This replica's share of an E2B account."""

    def __init__(
        self, api_key: str, template: str, creations_per_second: float, replicas: int, request_seconds: float
    ) -> None:
        self._api_key = api_key
        self._template = template
        self._request_seconds = request_seconds
        self._owner = {_OWNER_KEY: uuid.uuid4().hex}
        self._interval = replicas / creations_per_second
        # Replicas start together; a random offset keeps them from creating in step.
        self._next_creation = time.monotonic() + random.uniform(0, (replicas - 1) / creations_per_second)
        self.may_have_strays = False

    async def wait_for_turn(self) -> None:
        await asyncio.sleep(self._next_creation - time.monotonic())

    async def create(self) -> Sandbox:
        began = time.monotonic()
        self._next_creation = began + self._interval
        with _calling("create", f"a sandbox from the template {self._template!r}"):
            try:
                # The SDK's own retries would not keep to the rate.
                handle = await AsyncSandbox.create(
                    self._template,
                    timeout=LIFE_SECONDS,
                    metadata=self._owner,
                    allow_internet_access=False,
                    # By default, anyone who knows a sandbox's id can reach its ports.
                    network={"allow_public_traffic": False},
                    api_key=self._api_key,
                    request_timeout=self._request_seconds,
                    retries=0,
                )
            except RateLimitException:
                self._next_creation = time.monotonic() + max(2 * self._interval, 1)
                raise
            except Exception as error:
                # The sandbox may exist although its id never arrived.
                self.may_have_strays |= not _is_refusal(error)
                raise
        return Sandbox(handle, began + LIFE_SECONDS, self._request_seconds)

    async def prolong(self, sandbox: Sandbox, seconds: int) -> None:
        """Puts off the time at which E2B ends the sandbox."""
        ends_at = time.monotonic() + seconds
        with _calling("prolong", f"the sandbox {sandbox.id}"):
            await AsyncSandbox.set_timeout(
                sandbox.id, seconds, api_key=self._api_key, request_timeout=self._request_seconds
            )
        sandbox.ends_at = ends_at
        # An account also limits how long a sandbox lives in all, so the next session gets a young one.
        sandbox.is_spent = True

    async def kill(self, sandbox_id: str) -> None:
        with _calling("kill", f"the sandbox {sandbox_id}"):
            await AsyncSandbox.kill(sandbox_id, api_key=self._api_key, request_timeout=self._request_seconds)

    async def kill_strays(self, known: Collection[str]) -> None:
        """Kills this replica's sandboxes that are not `known`. Must not run during a creation."""
        strays = []
        with _calling("list", "sandboxes"):
            pages = AsyncSandbox.list(
                SandboxQuery(metadata=self._owner),
                api_key=self._api_key,
                request_timeout=self._request_seconds,
            )
            while pages.has_next:
                strays += [
                    info.sandbox_id
                    for info in await pages.next_items()
                    if info.sandbox_id not in known
                    and info.metadata.get(_OWNER_KEY) == self._owner[_OWNER_KEY]
                ]
        for sandbox_id in strays:
            await self.kill(sandbox_id)
