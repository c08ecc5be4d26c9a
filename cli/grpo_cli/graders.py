"""What grades on this machine: the sandbox router, the workers that judge maths, and judges' keys."""

import contextlib
import os
import secrets
import selectors
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from grpo_api.contract import Env
from grpo_api.errors import InputError
from grpo_api.rewards import Reward
from grpo_api.service_keys import KeyName, KeyRef, Keys, key_refs, read_keys
from grpo_operator.local.orphans import end_with_parent
from grpo_operator.local.shell import inherited
from grpo_operator.resources import sandbox

_ROUTER_START_SECONDS = 120
_MAX_MATHS_WORKERS = 8


def maths_workers() -> int:
    return min(os.cpu_count() or 1, _MAX_MATHS_WORKERS)


def keys_from_shell(rewards: Sequence[Reward]) -> Keys:
    """The judges' keys. With one endpoint, no Secret need be named, as the key can be for no other."""
    has_one_endpoint = len({reward.url for reward in rewards if reward.url}) == 1
    unnamed = [KeyRef("", KeyName.JUDGE)] if has_one_endpoint else []
    return read_keys(key_refs(rewards) or unnamed, os.environ)


@contextlib.contextmanager
def local_router(token: str) -> Iterator[str]:
    """Runs the built-in sandbox on loopback, and yields its address."""
    command = [sys.executable, "-P", "-m", "grpo_sandbox", "--host", "127.0.0.1", "--port", "0"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*command, "--provider", "Builtin"],
            env=inherited(os.environ, sandbox.CONTAINER) | {Env.SANDBOX_TOKEN: token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            preexec_fn=end_with_parent,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        try:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ)
            line = process.stdout.readline() if selector.select(_ROUTER_START_SECONDS) else ""
            if not line.startswith("listening on "):
                log.seek(0)
                cause = (log.read().strip().splitlines() or ["it printed nothing"])[-1].rstrip(".")
                raise InputError(
                    f"the built-in sandbox did not start: {cause}. It needs Linux and the `sandbox` extra; "
                    "or name a router that runs elsewhere with --router."
                )
            yield line.split()[-1]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


@contextlib.contextmanager
def chosen_router(url: str | None, *, runs_code: bool) -> Iterator[tuple[str | None, str | None]]:
    """The address and the token: of the router that --router names, or of the built-in one if code is run."""
    if url is not None and not runs_code:
        raise InputError("--router: nothing here runs code, so no sandbox is used. Remove it.")
    if url is not None or not runs_code:
        yield url, os.environ.get(Env.SANDBOX_TOKEN)
        return
    token = secrets.token_urlsafe()
    with local_router(token) as address:
        yield address, token
