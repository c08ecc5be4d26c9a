"""`grpo check-gpu`: reads the options, and prints the outcomes and the table."""

import asyncio
import signal
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_api.errors import InputError, Outage
from grpo_cli.gpu_check.outcomes import Outcome, is_success, table
from grpo_cli.targets import ContextOption, is_refusal

if TYPE_CHECKING:
    from grpo_api.run import Run


class Account:
    """Prints the pod's log for people, and keeps each test's outcome."""

    def __init__(self) -> None:
        self._outcomes: dict[str, Outcome] = {}

    def read(self, line: str) -> None:
        from grpo_cli.display import printable

        if (outcome := Outcome.in_line(line)) is None:
            print(printable(line), flush=True)
            return
        self._outcomes[outcome.test] = outcome
        if outcome.state != "not run":
            done = sum(each.state != "not run" for each in self._outcomes.values())
            print(printable(f"[{done}/{len(self._outcomes)}] {outcome.text}"), flush=True)

    def conclude(self, early_ending: str | None) -> bool:
        """Prints the table. True if something was shown to work, and nothing failed."""
        from grpo_cli.display import printable

        outcomes = list(self._outcomes.values())
        if outcomes:
            print(printable(f"\n{table(outcomes)}"))
        if early_ending:
            print(printable(early_ending))
        elif not outcomes:
            print("No test ran. The image must be a trainer image of this release or a later one.")
        return is_success(outcomes) and not early_ending


async def _check(
    run: "Run",
    account: Account,
    *,
    namespace: str | None,
    context: str | None,
    selection: str | None,
    wait_seconds: int,
    timeout_seconds: int,
) -> str | None:
    """Returns why the pod ended early, if it did."""
    from kubernetes.aio.config import ConfigException

    from grpo_cli.gpu_check import cluster
    from grpo_cli.gpu_check.pod import pod_for
    from grpo_operator.kube_api import REQUEST_ERRORS, connect, default_namespace
    from grpo_operator.settings import Settings

    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C does, so that the pod is deleted
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    try:
        async with connect(context) as api:
            settings = Settings() if run.spec.workers.image else await cluster.operator_settings(api)
            pod = pod_for(run, settings, selection=selection, seconds=timeout_seconds)
            async with cluster.started(api, namespace or default_namespace(context), pod) as running:
                await running.wait_for_start(wait_seconds)
                return cluster.early_ending(await running.follow(account.read))
    except ConfigException as error:
        raise InputError(f"There is no kubeconfig that names a cluster: {error}") from None
    except REQUEST_ERRORS as error:
        if is_refusal(error):
            raise InputError(f"The cluster refuses: {error}") from None
        raise Outage(f"The cluster did not answer: {str(error) or 'timed out'}") from None


def check_gpu(
    gpus: Annotated[
        int | None,
        typer.Option(
            min=1, max=8, metavar="N", help="GPUs of one node. Default: 1. With 3, no test lacks any."
        ),
    ] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Let the CPU stand in, in the CPU image.")] = False,
    selection: Annotated[
        str | None,
        typer.Option(
            "-k", metavar="WORDS", help="Only the tests whose names match, as in 'basics or sidecar'."
        ),
    ] = None,
    namespace: Annotated[
        str | None,
        typer.Option("--namespace", "-n", metavar="NAME", help="Where the pod runs. Default: the context's."),
    ] = None,
    context: ContextOption = None,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="FIELD=VALUE",
            help="Change the pod as a run's spec would, as in `workers.nodeSelector.pool=h100` or "
            "`workers.image=IMAGE`.",
        ),
    ] = None,
    wait_seconds: Annotated[
        int, typer.Option(min=0, metavar="N", help="How long to wait for a node and the image.")
    ] = 1800,
    timeout_seconds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How long the pod may hold its node.")
    ] = 4 * 3600,
) -> None:
    """Run the GPU tests on the cluster, and print what works. Exits 1 if any fails, or none passes."""
    from grpo_cli.gpu_check.pod import stand_in_run

    if cpu and gpus:
        raise InputError("--gpus: with --cpu the pod gets no GPU. Give one of the two.")
    run, account = stand_in_run(0 if cpu else gpus or 1, set_ or ()), Account()
    check = _check(
        run,
        account,
        namespace=namespace,
        context=context,
        selection=selection,
        wait_seconds=wait_seconds,
        timeout_seconds=timeout_seconds,
    )
    try:
        early_ending = asyncio.run(check)
    except (KeyboardInterrupt, asyncio.CancelledError):
        account.conclude("Stopped.")
        raise typer.Exit(130) from None
    if not account.conclude(early_ending):
        raise typer.Exit(1)
