"""Takes a sweep to its end on this machine, one run at a time, with the operator's planner."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

from grpo_api import pins
from grpo_api.base import Document, Json
from grpo_api.errors import InputError
from grpo_api.kinds import SWEEP
from grpo_api.run import differing_fields
from grpo_api.saved_work import has_saved
from grpo_api.status import Status
from grpo_api.sweep import Entry, GRPOSweep, SweepStatus
from grpo_api.validation import parse_run
from grpo_api.variants import members_of
from grpo_operator.cluster import Key
from grpo_operator.local import folders, machine
from grpo_operator.local.runner import PASS_SECONDS, Place, run_here
from grpo_operator.status import Event
from grpo_operator.sweeps.plan import HALTED
from grpo_operator.sweeps.reconcile import SweepReconciler
from grpo_operator.views import Child

_OVER = ("Succeeded", "Halted")


class _Runs:
    """The cluster, as a sweep's reconciler sees it."""

    def __init__(self, sweep: GRPOSweep, place: Place, on_event: Callable[[str, Event], None]) -> None:
        self.sweep, self._place, self._on_event = sweep.to_json(), place, on_event
        self._runs: dict[str, Json] = {}
        self._task: asyncio.Task[None] | None = None
        self.stop = asyncio.Event()
        """Of the run that is under way."""

    @property
    def is_busy(self) -> bool:
        if self._task and self._task.done():
            self._task.result()
        return bool(self._task and not self._task.done())

    async def get_run(self, key: Key, *, fresh: bool) -> Json | None:
        return self.sweep

    async def runs_of(self, sweep: GRPOSweep, *, fresh: bool) -> list[Json]:
        return list(self._runs.values())

    async def create(self, obj: Json) -> bool:
        if not self.is_busy:
            self._runs[obj["metadata"]["name"]], self.stop = obj, asyncio.Event()
            self._task = asyncio.create_task(self._train(obj))
        return True

    async def _train(self, obj: Json) -> None:
        name = obj["metadata"]["name"]

        def on_status(status: Status) -> None:
            obj["status"] = status.to_json()

        place = replace(self._place, run_dir=self._place.run_dir / name)
        if has_saved(place.run_dir):
            obj["spec"]["benchmarks"] = folders.kept_benchmarks(place.run_dir, obj["spec"]["benchmarks"])
        status = await run_here(
            parse_run(obj, name),
            place,
            self.stop,
            on_status=on_status,
            on_event=lambda e: self._on_event(name, e),
        )
        is_halted = HALTED in obj["metadata"].get("annotations", ()) and not status.is_final
        on_status(status.model_copy(update={"phase": "Suspended"}) if is_halted else status)

    async def patch(self, obj: Child, changes: Json) -> None:
        """Only halving patches a run here."""
        run = self._runs[obj.name]
        run["metadata"]["annotations"] = (
            run["metadata"].get("annotations", {}) | changes["metadata"]["annotations"]
        )
        run["spec"] |= changes["spec"]
        self.stop.set()

    async def write_status(self, run: Json, status: Document) -> None:
        self.sweep = run | {"status": status.to_json()}
        folders.save_run(self._place.run_dir, self.sweep)

    async def record(self, run: Json, event: Event) -> None:
        self._on_event("", event)


def _is_over(entry: Entry, place: Place) -> bool:
    """A run that has succeeded starts again only for the scores that it lacks."""
    run_dir = place.run_dir / entry.run
    if entry.phase == "Succeeded" and (run_dir / folders.RUN_FILE).exists():
        return not folders.load_object(run_dir).to_json().get("status", {}).get("failedBenchmarks")
    return entry.phase in _OVER


def _admit(sweep: GRPOSweep, place: Place) -> GRPOSweep:
    """Runs that did not end, or failed, are waiting again: each resumes from its own folder."""
    old, status = folders.earlier(place.run_dir, sweep), SweepStatus()
    assert old is None or isinstance(old, GRPOSweep)
    if old and old.status:
        changed = differing_fields(old.spec, sweep.spec, sweep.spec.fixed_fields)  # type: ignore[arg-type]
        members = [folder for folder in place.run_dir.iterdir() if folder.is_dir()]
        if changed and any(map(has_saved, members)):
            raise InputError(
                f"{place.run_dir}: {', '.join(changed)} cannot change once a run has saved; change it back, "
                "or choose another --dir."
            )
        for run_dir in [] if changed else members:
            pins.check_files(run_dir, place.work_dir)
        board = [
            entry if _is_over(entry, place) else entry.model_copy(update={"phase": "Waiting"})
            for entry in ([] if changed else old.status.leaderboard)
        ]
        status = SweepStatus(leaderboard=board, start_time=old.status.start_time)
    identity = folders.identity(old, is_changed=old is not None and old.spec != sweep.spec)
    return sweep.model_copy(update={"metadata": sweep.metadata.model_copy(update=identity), "status": status})


async def sweep_here(
    sweep: GRPOSweep,
    place: Place,
    stop: asyncio.Event,
    *,
    on_status: Callable[[SweepStatus], None],
    on_event: Callable[[str, Event], None],
) -> SweepStatus:
    """`on_event` also gets the name of the run, or an empty one for the sweep itself."""
    if sweep.spec.suspend:
        raise InputError("spec.suspend: nothing here would ever resume the sweep. Add --set suspend=false.")
    sweep = sweep.model_copy(update={"spec": sweep.spec.model_copy(update={"max_concurrent": 1})})
    for member in members_of(sweep, sweep.metadata.name):
        machine.check(member.run.spec, place.shell)
        folders.source_of(member.run, place.shelf)
    with folders.taken(place.run_dir):
        runs = _Runs(_admit(sweep, place), place, on_event)
        folders.save_run(place.run_dir, runs.sweep)
        reconciler, is_stopping = SweepReconciler(runs), False
        while True:
            if not is_stopping:
                await reconciler.reconcile(Key("default", sweep.metadata.name, SWEEP))
            status = SweepStatus.model_validate(runs.sweep["status"])
            on_status(status)
            if not runs.is_busy and (is_stopping or status.is_final):
                return status
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), PASS_SECONDS)
                stop.clear()
                runs.stop.set()
                is_stopping = True
