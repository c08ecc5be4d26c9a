"""Keeps the pool of an attempt in being for as long as its trainers hold their nodes, and says how it is."""

from grpo_api.base import Json
from grpo_api.status import Attempt, Servers
from grpo_operator import attempts, endings, naming, pod_state, training
from grpo_operator.draft import Draft, Token
from grpo_operator.pod_state import Cause
from grpo_operator.resources import pool, vllm
from grpo_operator.resources.scheduling import is_suspended
from grpo_operator.resources.workloads import WORKLOADS, pool_deployment

_STARTING = Cause("ServersStarting", "The others are pulling the image or the weights, or starting vLLM.")


def advance(draft: Draft) -> None:
    """Follows `training.advance`. Nothing that happens to a server ends an attempt."""
    run, own, existing = draft.run, pool.of(draft.run), draft.observed.of("pool")
    attempt = draft.status.attempt
    workload = _live_workload(draft, attempt) if own and attempt else None
    terms = pool.Terms.carried_by(workload) if workload else None
    if own:
        _provide_token(draft, workload)
    if not (own and attempt and terms and _has_its_nodes(draft, attempt)):
        if not _is_needed_for_a_save(draft):
            draft.delete(existing)
        draft.set(pool=None)
        draft.drop_condition("PoolReady")
        return
    deployment = pool_deployment(run, attempt.number, attempt.kind, terms, draft.settings)
    draft.delete(obj for obj in existing if naming.attempt_of(obj) != attempt.number)
    draft.apply_changed([deployment])
    pods = [
        pod
        for pod in draft.observed.pods("pool")
        if naming.attempt_of(pod) == attempt.number and not naming.is_deleting(pod)
    ]
    unready = [pod for pod in pods if pod_state.is_over(pod) or not pod_state.condition(pod, "Ready")]
    ready = len(pods) - len(unready)
    draft.set(pool=Servers(ready=ready, replicas=own.replicas))
    count = f"{ready} of {own.replicas} servers are ready."
    rejection = draft.observed.rejection if deployment in draft.plan.apply else None
    if ready >= own.replicas and not rejection:
        draft.condition("PoolReady", True, Cause("Serving", count))
        return
    cause = rejection or _trouble(unready, draft.observed.find("Deployment", deployment["metadata"]["name"]))
    draft.condition("PoolReady", False, Cause(cause.reason, f"{count} {cause.message}"))


def _live_workload(draft: Draft, attempt: Attempt) -> Json | None:
    status, workload = draft.status, draft.observed.find(attempt.kind, attempt.name)
    last = status.last_interruption
    has_ended = status.training_end_time or (last and last.attempt == attempt.number)
    return None if has_ended or workload is None or is_suspended(workload) else workload


def _is_needed_for_a_save(draft: Draft) -> bool:
    """Trainers that are asked to stop within a step of several batches have to finish it."""
    attempt, last = draft.status.attempt, draft.status.last_interruption
    return bool(
        attempt and last and last.attempt == attempt.number and training.may_be_saving(draft, last.reason)
    )


def _has_its_nodes(draft: Draft, attempt: Attempt) -> bool:
    """Servers that came any earlier could take the GPUs that the trainers wait for."""
    placed = filter(pod_state.is_placed, attempts.pods_of(attempt, draft.observed))
    return sum(1 for _ in placed) >= draft.spec.workers.nodes


def _provide_token(draft: Draft, workload: Json | None) -> None:
    is_starting = any(obj["kind"] in WORKLOADS and naming.attempt_of(obj) for obj in draft.plan.create)
    if is_starting or draft.observed.lacks_secret(pool.secret_name(draft.run)):
        draft.plan.tokens.append(Token(pool.token_secret, holders=[workload] if workload else []))


def _trouble(unready: list[Json], deployment: Json | None) -> Cause:
    """Why some servers are not ready."""
    live = [pod for pod in unready if not pod_state.is_over(pod)]
    for pod in live:
        # Also while the kubelet tries again, or the cause would come and go with each try.
        if died := pod_state.last_ending(pod, vllm.CONTAINER):
            return endings.of_server(pod, died)
    if obstacle := next(filter(None, map(pod_state.obstacle, live)), None):
        return obstacle
    if refusal := pod_state.condition(deployment or {}, "ReplicaFailure"):
        return Cause("WaitingForPods", f"Kubernetes refuses the pool's pods: {refusal.get('message')}")
    for pod in unready:
        if (status := pod.get("status", {})).get("reason") == "Evicted":
            return Cause(
                "ServerFailed", f"Pod {pod['metadata']['name']} was evicted: {status.get('message')}"
            )
    return _STARTING
