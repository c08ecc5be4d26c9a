"""Keeps the NetworkPolicy, the volume and the sandbox router in being, for as long as they are needed."""

from grpo_api.status import Location
from grpo_operator import attempts, naming, origin, readiness, training
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft, Token
from grpo_operator.resources import network, object_storage, sandbox, storage
from grpo_operator.views import Child


def provide(draft: Draft) -> Cause | None:
    """Returns what stands in the way of an attempt."""
    run, observed = draft.run, draft.observed
    # A plan applies before it creates, and stops at a refusal, so no trainer starts without the policy.
    policies = network.objects(run, draft.settings)
    draft.apply_changed(policies)
    names = {policy["metadata"]["name"] for policy in policies}
    draft.delete(obj for obj in observed.of("network") if obj.name not in names)
    claim, url = storage.claim_name(run), object_storage.folder_url(run)
    draft.set(storage=Location(claim_name=claim, folder=naming.folder_name(run), url=url))
    draft.create_missing(storage.own_claims(run))
    volume = readiness.of_storage(run, observed)
    draft.condition("StorageReady", volume.is_ready, volume.cause)
    needed = [volume]
    if sandbox.is_managed(run) and _has_code_to_run(draft):
        _provide_sandbox(draft)
        router = readiness.of_sandbox(run, observed)
        draft.condition("SandboxReady", router.is_ready, router.cause)
        needed += [router] if run.spec.runs_code else []  # training never waits for a benchmark's sake
    else:
        draft.delete(observed.of("sandbox"))
        draft.drop_condition("SandboxReady")
    return next((check.cause for check in needed if check.blocks), None)


def _has_code_to_run(draft: Draft) -> bool:
    status = draft.stored
    if origin.is_awaited(draft.run) or (draft.spec.suspend and not training.live_pods(draft)):
        return False
    if status.training_end_time is None:
        return True
    benchmarked = status.condition("Benchmarked")
    is_over = benchmarked and benchmarked.reason in ("UpToDate", "BenchmarkFailed")
    return any(map(draft.spec.runs_code_for, draft.spec.benchmarks)) and not (
        is_over and status.is_export_list_final
    )


def _provide_sandbox(draft: Draft) -> None:
    observed, name = draft.observed, sandbox.name(draft.run)
    draft.apply_changed(sandbox.objects(draft.run, draft.settings))
    deployment = observed.deployment(name)
    if deployment is None or observed.lacks_secret(name):
        attempt = attempts.newest(draft.run, observed) if draft.spec.runs_code else None
        workload = attempt and observed.workload(attempt)
        holders: list[Child] = [holder for holder in (deployment, workload) if holder]
        draft.plan.tokens.append(Token(sandbox.token_secret, holders))
