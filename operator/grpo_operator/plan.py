"""Decides, from a run and what exists of it, what to create, what to delete and what the status is."""

from datetime import datetime, timedelta

from grpo_api.base import Json
from grpo_api.envelope import Backend
from grpo_api.run import Run
from grpo_operator import (
    goodput,
    gpu_usage,
    ledger,
    origin,
    preflight,
    rescoring,
    servers,
    side_jobs,
    supplies,
    training,
)
from grpo_operator.causes import Cause
from grpo_operator.cleanup import plan as cleanup
from grpo_operator.draft import Draft, Plan
from grpo_operator.observed import Observed
from grpo_operator.resources import network, pool, sandbox, storage
from grpo_operator.resources.workloads import attempt_objects, pool_deployment
from grpo_operator.settings import Settings
from grpo_operator.views import Child


def plan(run: Run, observed: Observed, settings: Settings, *, now: datetime) -> Plan:
    """The status says only what was observed, so a pass that is cut short leaves nothing untrue."""
    draft = Draft(run, observed, settings, now.replace(microsecond=0))
    if run.metadata.deletion_timestamp:
        return draft.plan  # the garbage collector is at work
    draft.set(observed_generation=run.metadata.generation)
    cleanup.advance(draft)
    if attempt := draft.stored.attempt:  # a replica with a late cache may have made them again
        draft.delete(obj for obj in observed.of("trainer") if obj.attempt < attempt.number)
    if draft.stored.training_end_time:
        training.wind_down(draft)
    if draft.stored.is_settled and draft.stored.observed_generation != run.metadata.generation:
        draft.plan.status = rescoring.all_reopened(draft.status)
    if draft.status.is_settled:
        # A failed preflight stays, for its log.
        draft.delete([*observed.of("sandbox"), *observed.of("pool"), *observed.of("job")])
        _expire(draft)
        return draft.plan
    no_model, no_supplies = origin.resolve(draft), supplies.provide(draft)
    blocker = preflight.advance(draft, no_model or no_supplies)
    if draft.status.training_end_time is None:
        training.advance(draft, blocker)
    servers.advance(draft)
    if run.spec.has_side_jobs:
        side_jobs.advance(draft)
    if draft.status.phase == "Finishing" and not draft.status.pending_jobs:
        _conclude(draft)
    gpu_usage.count(draft)
    goodput.count(draft)
    return draft.plan


def _expire(draft: Draft) -> None:
    seconds, finished = draft.spec.ttl_seconds_after_finished, draft.stored.completion_time
    if seconds is not None and finished and draft.is_past(finished + timedelta(seconds=seconds)):
        own = draft.run.metadata
        draft.delete(
            [Child(kind=draft.run.kind, name=own.name, namespace=own.namespace or "default", uid=own.uid)]
        )


def _conclude(draft: Draft) -> None:
    trained, published = draft.status.condition("Trained"), draft.status.condition("Published")
    if published and published.status == "False":
        place = f"in {draft.spec.storage.url}" if draft.spec.storage.url else "on the volume"
        message = f"Training ended well, and its exports are {place}. {published.message}"
        draft.enter("Failed", Cause("UploadFailed", message))
    elif ledger.has_unlisted_exports(draft.status) and (cause := rescoring.backlog(draft.status, draft.spec)):
        draft.enter("Failed", Cause(cause.reason, f"Training ended well. {cause.message}"))
    elif trained:
        draft.enter("Succeeded", Cause(trained.reason, trained.message))


def first_objects(run: Run, backend: Backend, settings: Settings) -> list[Json]:
    """What exists once the first attempt has started, but for the Secrets with tokens."""
    kept = [*storage.own_claims(run), *cleanup.objects(run, settings)]
    supplied = [*network.objects(run, settings), *kept, *sandbox.objects(run, settings)]
    objects = [*supplied, *attempt_objects(run, 1, backend, settings)]
    if pool.of(run):
        terms = pool.Terms.of_new_attempt(run, settings)
        objects.append(pool_deployment(run, 1, backend, terms, settings))
    return objects
