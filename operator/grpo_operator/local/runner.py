"""Takes one run to its end on this machine, or resumes it."""

import asyncio
import contextlib
import signal
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import aiohttp

from grpo_api import pins
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.field_types import fields_of
from grpo_api.lifecycle import Scheduling
from grpo_api.run import Run, changed_fixed_fields, differing_fields
from grpo_api.saved_work import has_saved
from grpo_api.status import Interruption, Status
from grpo_api.validation import InvalidRun
from grpo_operator import goodput, gpu_usage, preflight, rescoring
from grpo_operator.causes import Cause
from grpo_operator.cluster import Key
from grpo_operator.local import folders, machine
from grpo_operator.local.cluster import LocalCluster
from grpo_operator.local.node import Node
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings
from grpo_operator.status import Event, changed, with_condition, without_eta

PASS_SECONDS = 0.25
_HOW = " with another --dir"


@dataclass(frozen=True)
class Place:
    """Where on this machine a run is done."""

    run_dir: Path
    work_dir: Path
    shelf: Path
    """Holds the folders of other runs, by name."""
    shell: Mapping[str, str]
    companions: Sequence[Json]


def _stopped(run: Run, status: Status, cause: Cause) -> Status:
    """The status of a run that has no processes, and can be resumed."""
    now = datetime.now(UTC).replace(microsecond=0)
    last = status.attempt and Interruption(
        attempt=status.attempt.number, reason=cause.reason, message=cause.message, time=now
    )
    if ended := status.current_interruption:
        last = ended.model_copy(update={"retry_time": None})
    # A `grpo run` that was killed, perhaps long ago, counts up to its last sign of life.
    last_sign = status.attempt.heartbeat_time if status.attempt and cause.reason == "Resuming" else None
    active, trained = status.seconds_active(last_sign or now), status.condition("Trained")
    is_trained = trained is not None and trained.status == "True"
    dropped = ("Failed", "PoolReady", *([] if is_trained else ["Trained"]))
    kept = [c for c in status.conditions if c.type not in dropped]
    status = changed(status, phase="Finishing", conditions=kept, completion_time=None, retries=[], pool=None)
    counted_to = None if cause.reason == "Resuming" else now
    status = changed(status, gpu_usage=gpu_usage.released(status.gpu_usage, counted_to))
    status = changed(status, goodput=goodput.released(status.goodput, now, was_killed=counted_to is None))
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


def _finished_earlier(old: Run, new: Run) -> Event:
    message = "The run has finished earlier, and these are its results. To train again, choose another --dir."
    if fields := differing_fields(old.spec, new.spec, fields_of(type(new.spec))):
        message = f"The change to {', '.join(fields)} has no effect. {message}"
    return Event(bool(fields), "FinishedEarlier", message)


def _admit(run: Run, place: Place, on_event: Callable[[Event], None]) -> Run:
    """Does what the API server does on apply: gives the run an identity, or checks the change to it."""
    run_dir = place.run_dir
    old, status = folders.earlier(run_dir, run), Status()
    assert old is None or isinstance(old, Run)
    if old:
        status = old.status or status
        problems, has_succeeded = changed_fixed_fields(old.spec, run.spec), status.phase == "Succeeded"
        if problems and (has_succeeded or status.exported or has_saved(run_dir)):
            raise InvalidRun(str(run_dir), [replace(each, message=each.message + _HOW) for each in problems])
        if not problems:
            pins.check_files(run_dir, place.work_dir)
        status = rescoring.all_reopened(status)
        if has_succeeded and status.is_settled:  # its results stay with the spec that made them
            on_event(_finished_earlier(old, run))
            return old
        if problems and (aside := folders.set_results_aside(run_dir, old)):
            message = f"The spec has changed, so the run starts over. Its earlier results are in {aside}."
            on_event(Event(False, "StartingOver", message))
        if has_succeeded:
            on_event(
                Event(False, "ScoringAgain", "Training has finished earlier. Failed benchmarks run again.")
            )
        else:
            status = changed(Status(attempt=status.attempt) if problems else status, crashes=0)
            # The files that it failed on may have been fixed, with no change to the spec.
            known = status.preflight if status.start_time else None
            status = changed(status, preflight=known and known.model_copy(update={"spec_digest": ""}))
            status = _stopped(run, status, Cause("Resuming", "The run was started again."))
        if problems and old.spec.storage.url:  # a new uid names a new folder there, and the old one stays
            old = None
    identity = folders.identity(old, is_changed=old is not None and old.spec.to_json() != run.spec.to_json())
    return run.model_copy(update={"metadata": run.metadata.model_copy(update=identity), "status": status})


async def run_here(
    run: Run,
    place: Place,
    stop: asyncio.Event,
    *,
    on_status: Callable[[Status], None],
    on_event: Callable[[Event], None],
) -> Status:
    """Returns a final status, or one that is not final if `stop` was set. Set again, it hurries the pods."""
    run_dir = place.run_dir
    workers = run.spec.workers.model_copy(update={"backend": "Job"})
    if run.spec.suspend:
        raise InputError("spec.suspend: nothing here would ever resume the run. Add --set suspend=false.")
    here = {"workers": workers, "scheduling": Scheduling(), "ttl_seconds_after_finished": None}
    run = run.model_copy(update={"spec": run.spec.model_copy(update=here)})
    machine.check(run.spec, place.shell)
    source, model_dir = folders.source_of(run, place.shelf) or (None, None)
    with folders.taken(run_dir) as lock, tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        run = _admit(run, place, on_event)
        folders.save_run(run_dir, run.to_json())
        node = Node(
            run, run_dir.absolute(), place.work_dir.absolute(), Path(scratch), place.shell, lock, model_dir
        )
        async with aiohttp.ClientSession() as http:
            cluster = LocalCluster(node, place.companions, http, on_event, source)
            try:
                await _drive(cluster, Reconciler(cluster, Settings(), http), on_status, stop)
            finally:
                if stop.is_set():
                    stop.clear()
                    on_event(
                        Event(True, "Stopping", "The trainer saves if it can. Ctrl-C again ends it now.")
                    )
                await cluster.close(hurry=stop)
                status = Status.model_validate(cluster.run["status"])
                if not status.is_final:
                    status = _stopped(
                        run, status, Cause("Stopped", "Stopped. The same command resumes the run.")
                    )
                    await cluster.write_status(cluster.run, status)
    return status


def signalled() -> asyncio.Event:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def _drive(
    cluster: LocalCluster, reconciler: Reconciler, on_status: Callable[[Status], None], stop: asyncio.Event
) -> None:
    key = Key("default", cluster.run["metadata"]["name"], cluster.run["kind"])
    while not stop.is_set():
        await reconciler.reconcile(key)
        status = Status.model_validate(cluster.run["status"])
        on_status(status)
        if status.is_settled:
            await reconciler.reconcile(key)  # kills the pods that cannot save, and would hang for their grace
            return
        if cluster.failure is not None:
            raise InputError(cluster.failure)
        if status.start_time and (checked := status.condition("Checked")) and checked.status == "False":
            raise InputError(checked.message.removesuffix(preflight.AFTER_A_RESIZE))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), PASS_SECONDS)
