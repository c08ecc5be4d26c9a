"""`python -m grpo_sandbox`: serves the sandbox router until SIGTERM."""

import argparse
import asyncio
import contextlib
import gc
import ipaddress
import logging
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from aiohttp import web

from grpo_api.contract import Env
from grpo_api.open_files import raise_open_file_limit
from grpo_api.sandbox import SessionLimits
from grpo_api.session_pods import POD_PORT
from grpo_api.sessions import MAX_FILE_BYTES, MAX_OUTPUT_BYTES
from grpo_sandbox import capacity
from grpo_sandbox.jail import linux
from grpo_sandbox.jail.job import MIB, JailError
from grpo_sandbox.jail.session.messages import Limits
from grpo_sandbox.jail.syscalls import SUPPORTED
from grpo_sandbox.jail.warden import Isolation
from grpo_sandbox.providers import Provider
from grpo_sandbox.providers.builtin import Builtin
from grpo_sandbox.providers.builtin_sessions import BuiltinSessions
from grpo_sandbox.providers.pod_pool import PodPool
from grpo_sandbox.providers.pod_sessions import PodSessions
from grpo_sandbox.providers.sessions import SessionProvider
from grpo_sandbox.server import Admission, Server
from grpo_sandbox.sessions import Sessions

logger = logging.getLogger("grpo_sandbox")

_E2B_DEFAULT_CONNECTIONS = 200
_SESSIONS = SessionLimits()


class _SetupError(Exception):
    """The flags or the environment must change before the router can run."""


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise ValueError(text)
        return value

    return positive_number


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m grpo_sandbox",
        description="Grades programs and holds sessions. "
        f"Clients must send the token in ${Env.SANDBOX_TOKEN}.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        allow_abbrev=False,
    )
    count, amount = _positive(int), _positive(float)
    add: Callable[..., object] = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on; all but loopback need a token")
    add("--port", type=int, default=8000, help="0 picks a free one")
    add("--provider", choices=["Builtin", "E2B"], default="Builtin", help="where programs run")
    add("--queue-programs", type=count, default=1024, help="ungraded programs at which requests get 429")
    add("--queue-mib", type=count, default=128, help="size of requests in progress at which more get 429")
    add("--drain-seconds", type=amount, default=60, help="how long work may go on after SIGTERM")
    add(
        "--sessions",
        type=count,
        help=f"sessions at once, else {_SESSIONS.per_replica}; if given, one is tried at start-up",
    )
    add("--session-memory-mib", type=count, default=_SESSIONS.memory_mib, help="for a session's processes")
    add("--session-disk-mib", type=count, default=_SESSIONS.disk_mib, help="for a session's files")
    add("--session-idle-seconds", type=amount, default=_SESSIONS.idle_seconds, help="until one expires")
    add = parser.add_argument_group(
        "Pods", f"The operator makes them, and sends ${Env.ORDERS_TOKEN}."
    ).add_argument
    add("--pods", type=count, help="session pods at once; else there are none")
    add("--pod-port", type=int, default=POD_PORT, help="where they connect")
    add("--pod-image", default="", help="of a session that names none")
    add("--warm-pods", type=int, default=0, help="pods that wait for a session")
    add("--pod-network", action="store_true", help="let their commands reach more than loopback")
    owners: dict[str, str] = {}

    def group(provider: str, description: str | None = None) -> Callable[..., None]:
        own = parser.add_argument_group(provider, description)

        def add_own(flag: str, **options: Any) -> None:
            owners[flag] = provider
            own.add_argument(flag, **options)

        return add_own

    add = group("Builtin")
    add("--workers", type=count, default=capacity.cores(), help="programs that run at once")
    add("--memory-mib", type=count, help="for all running programs; else what the container's limit leaves")
    add(
        "--isolation",
        type=str.capitalize,
        choices=["Landlock", "Runtime"],
        default="Landlock",
        help="Runtime declares a sandboxing runtime such as gVisor, which may lack Landlock",
    )
    add("--max-landlock-abi", type=int, default=99, help="use no later ABI, as an older kernel would")
    add = group("E2B", "The key is read from $E2B_API_KEY.")
    add("--replicas", type=count, default=1, help="routers that share the account's limits")
    add("--e2b-max-concurrent", type=count, default=20, help="sandboxes at once, for all replicas")
    add("--e2b-creations-per-second", type=amount, default=1, help="for all replicas")
    add("--e2b-template", default="code-interpreter-v1", help="needs Python 3.11 or later, and g++ for C++")
    add("--e2b-idle-seconds", type=amount, default=60, help="after which an unused sandbox is killed")
    add("--e2b-request-seconds", type=amount, default=30, help="time-out of a call to E2B's API")
    flags = parser.parse_args(arguments)
    for flag in (argument.partition("=")[0] for argument in arguments):
        if owners.get(flag, flags.provider) != flags.provider:
            parser.error(f"{flag} is for the provider {owners[flag]}, and {flags.provider} would ignore it")
    return flags


def _take_secret(name: str) -> str | None:
    value = os.environ.get(name, "").strip()
    linux.erase_variable(name)
    return value or None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _providers(flags: argparse.Namespace, e2b_key: str | None) -> tuple[Provider, SessionProvider]:
    places = flags.sessions or _SESSIONS.per_replica
    limits = Limits(
        flags.session_memory_mib * MIB, flags.session_disk_mib * MIB, MAX_OUTPUT_BYTES, MAX_FILE_BYTES
    )
    if flags.provider == "Builtin":
        isolation = Isolation(flags.isolation == "Landlock", max(0, flags.max_landlock_abi))
        memory = flags.memory_mib * MIB if flags.memory_mib else capacity.memory_for_programs(flags.workers)
        builtin = Builtin(isolation, flags.workers, memory)
        return builtin, BuiltinSessions(builtin, limits, places)
    if e2b_key is None:
        raise _SetupError("the E2B provider needs a key in E2B_API_KEY")
    if flags.e2b_max_concurrent < flags.replicas:
        raise _SetupError(
            f"{flags.replicas} replicas cannot share {flags.e2b_max_concurrent} sandboxes: use fewer replicas"
        )
    share = flags.e2b_max_concurrent // flags.replicas
    # Each job holds a connection, and past this many they would wait. The SDK reads it when it is imported.
    os.environ.setdefault("E2B_MAX_CONNECTIONS", str(max(share, _E2B_DEFAULT_CONNECTIONS)))
    # The SDK takes most of a second to import.
    from grpo_sandbox.providers.e2b import E2B
    from grpo_sandbox.providers.e2b_account import Account
    from grpo_sandbox.providers.e2b_sessions import E2BSessions

    rate = flags.e2b_creations_per_second
    account = Account(e2b_key, flags.e2b_template, rate, flags.replicas, flags.e2b_request_seconds)
    e2b = E2B(account, share, flags.e2b_idle_seconds)
    return e2b, E2BSessions(e2b.pool, account, limits, places)


async def _pod_sessions(flags: argparse.Namespace, stack: contextlib.AsyncExitStack) -> PodSessions:
    pods = PodSessions(PodPool(flags.pods, flags.warm_pods, flags.pod_image), has_network=flags.pod_network)
    try:
        stack.callback((await pods.listen(flags.host, flags.pod_port)).close)
    except (OSError, OverflowError) as error:
        raise _SetupError(f"cannot listen on {flags.host}, port {flags.pod_port}: {error}") from error
    return pods


async def _listen(server: Server, flags: argparse.Namespace, stack: contextlib.AsyncExitStack) -> None:
    runner = web.AppRunner(
        server.app, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=0.5
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, flags.host, flags.port, backlog=4096).start()
    except (OSError, OverflowError) as error:
        raise _SetupError(f"cannot listen on {flags.host}, port {flags.port}: {error}") from error
    host = f"[{flags.host}]" if ":" in flags.host else flags.host
    print(f"listening on http://{host}:{runner.addresses[0][1]}", flush=True)


async def _serve(flags: argparse.Namespace, admission: Admission, e2b_key: str | None) -> None:
    if flags.pods and admission.operator_token is None:
        raise _SetupError(f"anyone could pose as the operator: with --pods, set {Env.ORDERS_TOKEN}")
    if admission.token is None and not _is_loopback(flags.host):
        raise _SetupError(f"anyone could run code through {flags.host}: set {Env.SANDBOX_TOKEN}")
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        provider, session_provider = _providers(flags, e2b_key)
        stack.push_async_callback(provider.close)
        await provider.start()
        pods = await _pod_sessions(flags, stack) if flags.pods else None
        sessions = Sessions(session_provider, pods, flags.session_idle_seconds)
        stack.push_async_callback(sessions.close)
        if flags.sessions:
            await session_provider.start()
        server = Server(provider, sessions, admission, pods.pool if pods else None)
        gc.freeze()  # later collections pass over all that was imported, and so are quick
        await _listen(server, flags, stack)
        await stop.wait()
        logger.info("Draining for up to %g s. A second signal stops at once.", flags.drain_seconds)
        stop.clear()
        endings = [asyncio.create_task(server.drain()), asyncio.create_task(stop.wait())]
        await asyncio.wait(endings, timeout=flags.drain_seconds, return_when=asyncio.FIRST_COMPLETED)


def main() -> int:
    flags = _parse(sys.argv[1:])
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logger.setLevel(logging.INFO)
    token, e2b_key = _take_secret(Env.SANDBOX_TOKEN), _take_secret("E2B_API_KEY")
    admission = Admission(token, flags.queue_programs, flags.queue_mib * MIB, _take_secret(Env.ORDERS_TOKEN))
    if SUPPORTED:
        linux.hide_memory()
    raise_open_file_limit()
    try:
        asyncio.run(_serve(flags, admission, e2b_key))
    except (JailError, _SetupError) as error:
        message = f"The sandbox router cannot start: {error}"
    else:
        return 0
    print(message, file=sys.stderr)
    if result_file := os.environ.get(Env.RESULT_FILE):
        with contextlib.suppress(OSError):
            Path(result_file).write_text(message)
    return 2


if __name__ == "__main__":
    sys.exit(main())
