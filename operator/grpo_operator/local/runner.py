"""Takes one run to its end on this machine, or resumes it."""

import asyncio
import contextlib
import fcntl
import signal
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.lifecycle import Scheduling
from grpo_api.run import GRPORun, changed_fixed_fields
from grpo_api.status import Interruption, Status
from grpo_api.validation import InvalidRun, parse_run
from grpo_api.yaml_files import read_documents
from grpo_operator.cluster import Key
from grpo_operator.local import machine
from grpo_operator.local.cluster import RUN_FILE, LocalCluster, save_run
from grpo_operator.local.node import Node
from grpo_operator.pod_state import Cause
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings
from grpo_operator.status import Event, changed, with_condition, without_eta

_PASS_SECONDS = 0.25


def load_run(run_dir: Path) -> GRPORun:
    file = run_dir / RUN_FILE
    if not file.is_file():
        raise InputError(f"{run_dir}: this is not a run's folder, as it has no {RUN_FILE}.")
    documents = read_documents(file)
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise InputError(f"{file}: this is not a GRPORun. Choose another folder.")
    return parse_run(documents[0], str(file))


@contextlib.contextmanager
def _taken(run_dir: Path) -> Iterator[int]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        if not (run_dir / RUN_FILE).exists() and any(not p.name.startswith(".") for p in run_dir.iterdir()):
            raise InputError(f"--dir: {run_dir} holds other files. Choose a new or empty folder.")
        lock = (run_dir / ".lock").open("w")
    except OSError as error:
        raise InputError(f"--dir: {run_dir} cannot be written: {error.strerror}.") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(
                f"--dir: another `grpo run` is using {run_dir}. Stop it, or choose another."
            ) from None
        yield lock.fileno()


def _stopped(run: GRPORun, status: Status, cause: Cause) -> Status:
    """The status of a run that has no processes, and can be resumed."""
    now = datetime.now(UTC).replace(microsecond=0)
    last = status.attempt and Interruption(
        attempt=status.attempt.number, reason=cause.reason, message=cause.message, time=now
    )
    if last and status.last_interruption and status.last_interruption.attempt == last.attempt:
        last = status.last_interruption.model_copy(update={"retry_time": None})
    # A `grpo run` that was killed, perhaps long ago, counts up to its last sign of life.
    last_sign = status.attempt.heartbeat_time if status.attempt and cause.reason == "Resuming" else None
    active, trained = status.seconds_active(last_sign or now), status.condition("Trained")
    is_trained = trained is not None and trained.status == "True"
    kept = [c for c in status.conditions if c.type != "Failed" and (is_trained or c.type != "Trained")]
    status = changed(status, phase="Finishing", conditions=kept, completion_time=None, retries=[])
    if is_trained:  # uploads get their time again
        status = changed(status, training_end_time=now)
    else:
        status = changed(
            status,
            active_seconds=active,
            phase="Pending",
            last_interruption=last,
            training_end_time=None,
            is_export_list_final=None,
        )
    return with_condition(without_eta(status), "Running", False, cause, run.metadata.generation, now)


def _admit(run: GRPORun, run_dir: Path) -> GRPORun:
    """Does what the API server does on apply: gives the run an identity, or checks the change to it."""
    created = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    identity: Json = {"uid": str(uuid.uuid4()), "generation": 1, "creation_timestamp": created}
    status = Status()
    if (run_dir / RUN_FILE).exists():
        old = load_run(run_dir)
        status = old.status or status
        if old.metadata.name != run.metadata.name:
            raise InputError(f"--dir: {run_dir} holds the run {old.metadata.name}. Choose another folder.")
        problems = changed_fixed_fields(old.spec, run.spec)
        if problems and any(run_dir.glob("checkpoints/step-*")):
            raise InvalidRun(str(run_dir), problems)
        identity = old.metadata.model_dump(include=set(identity), by_alias=False)
        identity["generation"] += old.spec != run.spec
        if status.phase != "Succeeded":
            status = changed(Status(attempt=status.attempt) if problems else status, crashes=0)
            status = _stopped(run, status, Cause("Resuming", "The run was started again."))
    return run.model_copy(update={"metadata": run.metadata.model_copy(update=identity), "status": status})


async def run_here(
    run: GRPORun,
    companions: Sequence[Json],
    *,
    run_dir: Path,
    work_dir: Path,
    shell: Mapping[str, str],
    on_status: Callable[[Status], None],
    on_event: Callable[[Event], None],
) -> Status:
    """Returns a final status, or one that is not final if a signal stopped the run."""
    workers = run.spec.workers.model_copy(update={"backend": "Job"})
    if run.spec.suspend:
        raise InputError("spec.suspend: nothing here would ever resume the run. Add --set suspend=false.")
    here = {"workers": workers, "scheduling": Scheduling(), "ttl_seconds_after_finished": None}
    run = run.model_copy(update={"spec": run.spec.model_copy(update=here)})
    machine.check(run.spec, shell)
    with _taken(run_dir) as lock, tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        run = _admit(run, run_dir)
        save_run(run_dir, run.to_json())
        node = Node(run, run_dir.absolute(), work_dir.absolute(), Path(scratch), shell, lock)
        async with aiohttp.ClientSession() as http:
            cluster = LocalCluster(node, companions, http, on_event)
            signalled = _signalled()
            try:
                await _drive(cluster, Reconciler(cluster, Settings(), http), on_status, signalled)
            finally:
                if signalled.is_set():
                    signalled.clear()
                    on_event(
                        Event(True, "Stopping", "The trainer saves if it can. Ctrl-C again ends it now.")
                    )
                await cluster.close(hurry=signalled)
                status = Status.model_validate(cluster.run["status"])
                if not status.is_final:
                    status = _stopped(
                        run, status, Cause("Stopped", "Stopped. The same command resumes the run.")
                    )
                    await cluster.write_status(cluster.run, status)
    return status


def _signalled() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _drive(
    cluster: LocalCluster, reconciler: Reconciler, on_status: Callable[[Status], None], stop: asyncio.Event
) -> None:
    key = Key("default", cluster.run["metadata"]["name"])
    while not stop.is_set():
        await reconciler.reconcile(key)
        status = Status.model_validate(cluster.run["status"])
        on_status(status)
        if status.is_settled:
            await reconciler.reconcile(key)  # kills the pods that cannot save, and would hang for their grace
            return
        if cluster.router_failure is not None:
            raise InputError(
                f"spec.sandbox: the router cannot start on this machine: {cluster.router_failure}"
            )
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _PASS_SECONDS)
