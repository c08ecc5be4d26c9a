"""Decides, from a run and what exists of it, what to create, what to delete and what the status is."""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from grpo_api.base import Json
from grpo_api.envelope import Backend
from grpo_api.run import GRPORun
from grpo_api.status import MAX_MESSAGE_CHARS, Attempt, Interruption, Location, Phase, Status
from grpo_operator import attempts, naming, pod_state, readiness
from grpo_operator.attempts import Complete, Cost, Ended, Running, Starting
from grpo_operator.observed import Observed
from grpo_operator.pod_state import Cause
from grpo_operator.resources import sandbox, storage
from grpo_operator.resources.workloads import WORKLOADS, attempt_objects
from grpo_operator.settings import Settings
from grpo_operator.status import changed, with_condition, with_report, without_eta

_MAX_BACKOFF_SECONDS = 3600
# How long pods get to end by themselves: those of a finished run, and those past their grace period.
_STRAGGLER_WAIT = timedelta(seconds=30)
# For what no watch reports: the user's own claims, and whatever made the API server refuse a child.
_RECHECK_SECONDS = 10.0


@dataclass
class Plan:
    """Carried out in this order: token, delete, apply, create, status."""

    status: Status
    needs_token: bool = False
    """Create the sandbox's token, unless it exists. The operator cannot look."""
    token_holders: list[Json] = field(default_factory=list)
    """To delete if that made a new token, since they hold the old one."""
    delete: list[Json] = field(default_factory=list)
    apply: list[Json] = field(default_factory=list)
    create: list[Json] = field(default_factory=list)
    wake_after_seconds: float | None = None

    @property
    def touches_children(self) -> bool:
        return bool(self.needs_token or self.delete or self.apply or self.create)


def plan(run: GRPORun, observed: Observed, settings: Settings, *, now: datetime) -> Plan:
    """The status says only what was observed, so a pass that is cut short leaves nothing untrue."""
    return _Planner(run, observed, settings, now.replace(microsecond=0)).plan()


def first_objects(run: GRPORun, backend: Backend, settings: Settings) -> list[Json]:
    """What exists once the first attempt has started, but for the sandbox's token."""
    claims = [] if run.spec.storage.existing_claim else [storage.claim(run)]
    return [*claims, *sandbox.objects(run, settings), *attempt_objects(run, 1, backend, settings)]


class _Planner:
    def __init__(self, run: GRPORun, observed: Observed, settings: Settings, now: datetime) -> None:
        self._run, self._observed, self._settings, self._now = run, observed, settings, now
        self._plan = Plan(run.status or Status())

    def plan(self) -> Plan:
        if self._run.metadata.deletion_timestamp:
            return self._plan  # the garbage collector is at work
        self._set(observed_generation=self._run.metadata.generation)
        if self._plan.status.is_final:
            self._wind_down()
            return self._plan
        attempt = attempts.newest(self._run, self._observed)
        location = Location(claim_name=storage.claim_name(self._run), folder=naming.folder_name(self._run))
        self._set(attempt=attempt, storage=location)
        blocker = self._provide(attempt)
        last = self._plan.status.last_interruption
        if attempt and not (last and last.attempt == attempt.number):
            self._follow(attempt)
        else:
            self._start_next(attempt.number + 1 if attempt else 1, blocker)
        return self._plan

    def _set(self, **fields: object) -> None:
        self._plan.status = changed(self._plan.status, **fields)

    def _condition(self, type_: str, holds: bool, cause: Cause) -> None:
        generation = self._run.metadata.generation
        self._plan.status = with_condition(self._plan.status, type_, holds, cause, generation, self._now)

    def _wake_at(self, time: datetime) -> None:
        self._plan.wake_after_seconds = max((time - self._now).total_seconds(), 1.0)

    def _create_missing(self, objects: list[Json]) -> None:
        self._plan.create += [o for o in objects if not self._observed.find(o["kind"], o["metadata"]["name"])]

    def _delete(self, objects: list[Json]) -> None:
        # Pods go with their owner.
        self._plan.delete += [obj for obj in objects if obj["kind"] != "Pod" and not naming.is_deleting(obj)]

    def _enter(self, phase: Phase, cause: Cause) -> None:
        self._set(phase=phase)
        self._condition("Running", phase == "Running", cause)
        if phase != "Running":
            self._plan.status = without_eta(self._plan.status)
        if self._plan.status.is_final:
            self._condition(phase, True, cause)
            self._plan = Plan(changed(self._plan.status, completion_time=self._now))

    def _wait(self, cause: Cause) -> None:
        if self._observed.rejection:
            cause = Cause("Rejected", self._observed.rejection)
        self._enter("Restarting" if self._plan.status.start_time else "Pending", cause)

    def _provide(self, attempt: Attempt | None) -> Cause | None:
        """Keeps the volume and the sandbox in being. Returns what stands in the way of an attempt."""
        run, observed = self._run, self._observed
        checks = {"StorageReady": readiness.of_storage(run, observed)}
        if run.spec.storage.existing_claim is None:
            self._create_missing([storage.claim(run)])
        if sandbox.is_managed(run):
            checks["SandboxReady"] = readiness.of_sandbox(run, observed)
            self._provide_sandbox(attempt)
        else:
            self._delete(observed.of("sandbox"))
            self._set(conditions=[c for c in self._plan.status.conditions if c.type != "SandboxReady"])
        for type_, check in checks.items():
            self._condition(type_, check.is_ready, check.cause)
        return next((check.cause for check in checks.values() if check.blocks), None)

    def _provide_sandbox(self, attempt: Attempt | None) -> None:
        observed, name = self._observed, sandbox.name(self._run)
        for wanted in sandbox.objects(self._run, self._settings):
            found = observed.find(wanted["kind"], name)
            hashes = {naming.annotation_of(obj, naming.HASH_ANNOTATION) for obj in (wanted, found or wanted)}
            if found is None or len(hashes) > 1:
                self._plan.apply.append(wanted)
        deployment = observed.find("Deployment", name)
        obstacles = filter(
            None, map(pod_state.obstacle, [*observed.pods("sandbox"), *observed.pods("trainer")])
        )
        if deployment is None or any(f'secret "{name}" not found' in cause.message for cause in obstacles):
            workload = attempt and observed.find(attempt.kind, attempt.name)
            self._plan.needs_token = True
            self._plan.token_holders = [holder for holder in (deployment, workload) if holder]

    def _follow(self, attempt: Attempt) -> None:
        if report := attempts.latest_report(attempt, self._observed):
            self._plan.status = with_report(self._plan.status, report)
        verdict = attempts.judge(self._run, attempt, self._observed)
        if isinstance(verdict, Running | Complete):
            self._set(start_time=self._plan.status.start_time or self._now)
        if isinstance(verdict, Running | Starting):
            # The workload exists and is never edited. What it leans on may have been deleted.
            self._create_missing(
                attempt_objects(self._run, attempt.number, attempt.kind, self._settings)[:-1]
            )
        match verdict:
            case Running():
                self._enter("Running", Cause("Training", f"Attempt {attempt.number} is running."))
                self._plan.wake_after_seconds = self._settings.poll_seconds
            case Starting(cause):
                self._wait(cause)
            case Complete():
                self._enter("Succeeded", Cause("Complete", "Training is complete."))
            case Ended():
                self._record(attempt, verdict)

    def _record(self, attempt: Attempt, ended: Ended) -> None:
        """Deletes nothing: the cause must be in the status before the pods go."""
        restarts, cause = self._run.spec.restarts, ended.cause
        crashes = self._plan.status.crashes + (ended.cost is Cost.RETRY)
        is_fatal = ended.cost is Cost.FATAL or (ended.cost is Cost.RETRY and crashes > restarts.limit)
        backoff = (
            min(restarts.backoff_seconds * 2 ** (crashes - 1), _MAX_BACKOFF_SECONDS)
            if ended.cost is Cost.RETRY
            else 0
        )
        interruption = Interruption(
            attempt=attempt.number,
            reason=cause.reason,
            message=cause.message[:MAX_MESSAGE_CHARS],
            time=self._now,
            retry_time=None if is_fatal else self._now + timedelta(seconds=backoff),
        )
        self._set(crashes=crashes, last_interruption=interruption)
        if is_fatal:
            self._enter("Failed", cause)
        else:
            self._wait(cause)

    def _start_next(self, number: int, blocker: Cause | None) -> None:
        def is_stale(obj: Json) -> bool:
            # A ConfigMap of this attempt is left over if its workload was refused and the spec then mended.
            generation = naming.annotation_of(obj, naming.GENERATION_ANNOTATION)
            return naming.attempt_of(obj) < number or generation != str(self._run.metadata.generation)

        last = self._plan.status.last_interruption
        waiting = Cause(last.reason, last.message) if last else Cause("Starting", "Creating the workload.")
        stale = [obj for obj in self._observed.of("trainer") if is_stale(obj)]
        self._delete(stale)
        backend = self._backend()
        if backend == "PyTorchJob" and not self._observed.serves_pytorchjob:
            blocker = Cause(
                "BackendNotServed",
                "The cluster has no PyTorchJob. Install it, or set spec.workers.backend to Job.",
            )
        self._wait(blocker or waiting)
        self._plan.wake_after_seconds = _RECHECK_SECONDS
        if last and last.retry_time and last.retry_time > self._now:
            self._wake_at(last.retry_time)
        elif not (blocker or self._plan.delete or any(map(self._may_still_run, stale))):
            self._create_missing(attempt_objects(self._run, number, backend, self._settings))

    def _may_still_run(self, obj: Json) -> bool:
        if obj["kind"] != "Pod" or pod_state.is_over(obj):
            return False
        # A pod on a lost node stays for ever. Should it wake, the run's folder shuts it out.
        deadline = obj["metadata"].get("deletionTimestamp")
        return deadline is None or datetime.fromisoformat(deadline) + _STRAGGLER_WAIT > self._now

    def _backend(self) -> Backend:
        return self._run.spec.workers.backend or ("PyTorchJob" if self._observed.serves_pytorchjob else "Job")

    def _wind_down(self) -> None:
        """Frees what a finished run holds. Pods that have ended stay, for their logs."""
        self._delete(self._observed.of("sandbox"))
        workloads = [obj for obj in self._observed.of("trainer") if obj["kind"] in WORKLOADS]
        is_idle = all(map(pod_state.is_over, self._observed.pods("trainer")))
        if is_idle and all(map(attempts.finishing_condition, workloads)):
            return
        deadline = (self._plan.status.completion_time or self._now) + _STRAGGLER_WAIT
        if deadline > self._now:
            self._wake_at(deadline)
        else:
            self._delete(workloads)
