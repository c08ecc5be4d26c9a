"""One server of a pool. It pulls the model from the trainer, and runs vLLM on it behind a gate.

Its arguments are vLLM's command. It ends when vLLM dies, hangs or holds wrong weights, and is started again.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from pathlib import Path

import psutil
from yarl import URL

from grpo_api.contract import Env
from grpo_api.open_files import raise_open_file_limit
from grpo_api.redaction import redacted
from grpo_trainer.engines.vllm_process import VllmProcess
from grpo_trainer.sampling.server.gate import Gate
from grpo_trainer.sampling.server.keeper import Keeper, WeightsUnavailable
from grpo_trainer.sampling.server.pulled import PulledWeights
from grpo_trainer.sampling.server.vllm_client import VllmAway, VllmClient, VllmFault
from grpo_trainer.sampling.wire import GIVEN_UP, Release, listen, session_with

logger = logging.getLogger("grpo_trainer.engines.pool_server")

_LOOK_SECONDS = 0.2
_STUCK_SECONDS_BORNE = 180
_HAND_BACK_SECONDS = 5
_EXIT_SECONDS = 5


async def _first_pull(weights: PulledWeights, keeper: Keeper) -> Release:
    logger.info("Waiting for the trainer's weights")
    while True:
        if await weights.has_news(None, 1):
            try:
                return await weights.fetch()
            except WeightsUnavailable as error:
                keeper.note_failed_fetch(error)
                await asyncio.sleep(1)


async def _await_fault(vllm: VllmProcess, keeper: Keeper, start_seconds: int) -> str:
    state, since = keeper.state, time.monotonic()
    while vllm.process.poll() is None:
        if keeper.state != state:
            state, since = keeper.state, time.monotonic()
        seconds = time.monotonic() - since
        if state in GIVEN_UP or (state == "stuck" and seconds > _STUCK_SECONDS_BORNE):
            return f"The server was taken out of use: {keeper.problem}."
        if state == "starting" and seconds > start_seconds:
            return (
                f"It was not ready in {start_seconds} s (spec.rollout.pool.timeoutSeconds). {keeper.problem}"
            )
        await asyncio.sleep(_LOOK_SECONDS)
    return f"vLLM ended with status {vllm.process.returncode}. {vllm.cause()}"


def _end(vllm: VllmProcess) -> None:
    """Its workers hold the GPUs, and one that hangs would outlive it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if vllm.process.poll() is None:
            server = psutil.Process(vllm.process.pid)
            family = [server, *server.children(recursive=True)]
            server.terminate()
            for survivor in psutil.wait_procs(family, timeout=_EXIT_SECONDS)[1]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    survivor.kill()


async def _serve(command: list[str], token: str) -> str | None:
    """Returns the fault that has ended it, or None after SIGTERM."""
    env, task = os.environ, asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(session_with(token))
        client, roster_url = VllmClient(int(env[Env.SIDECAR_PORT])), env[Env.POOL_URL]
        stack.push_async_callback(client.aclose)
        gate, weights = Gate(client), PulledWeights(Path(env[Env.WEIGHTS_DIR]), roster_url, session)
        host, port, is_listening = env[Env.POD_IP], int(env[Env.SERVER_PORT]), False

        async def open_port() -> None:
            """The pod is ready from then on, so a rolling update waits for a server that works."""
            nonlocal is_listening
            if not is_listening:
                runner, _ = await listen(gate.routes(), token, host, port)
                stack.push_async_callback(runner.cleanup)
                is_listening = True

        url = str(URL.build(scheme="http", host=host, port=port))
        keeper, fault = Keeper(client, gate, weights, url, open_port), None
        async with asyncio.TaskGroup() as tasks:
            reporting = tasks.create_task(keeper.keep_reporting(session, roster_url))
            with contextlib.suppress(asyncio.CancelledError):
                release = await _first_pull(weights, keeper)
                vllm = VllmProcess(command)
                stack.push_async_callback(asyncio.to_thread, _end, vllm)
                keeping = tasks.create_task(keeper.keep_current())
                try:
                    fault = await _await_fault(vllm, keeper, release.timeout_seconds)
                finally:
                    keeping.cancel()
            reporting.cancel()
        gate.refuse()
        if keeper.state not in GIVEN_UP:
            keeper.become("leaving", fault or "it was stopped, as by a resize or a drain")
        await keeper.report(session, roster_url)
        # Requests return with the tokens that they have, and go on from those elsewhere.
        with contextlib.suppress(TimeoutError, VllmAway, VllmFault):
            await asyncio.wait_for(gate.close(interrupts=True), _HAND_BACK_SECONDS)
        return fault


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", stream=sys.stdout)
    logging.getLogger("grpo_trainer").setLevel(logging.INFO)
    raise_open_file_limit()
    # vLLM has no need of the token, and may run a model's own code.
    if fault := asyncio.run(_serve(sys.argv[1:], os.environ.pop(Env.POOL_TOKEN))):
        Path(os.environ[Env.RESULT_FILE]).write_text(redacted(fault))
        sys.exit(redacted(fault))


if __name__ == "__main__":
    main()
