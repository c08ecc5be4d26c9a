"""Keeps the pool of an attempt in being for as long as its trainers hold their nodes, and says how it is."""

from grpo_api.status import Attempt, Servers
from grpo_operator import attempts, causes, endings, naming, training
from grpo_operator.backends import WORKLOADS
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft, Token
from grpo_operator.resources import pool, vllm
from grpo_operator.resources.workloads import pool_deployment
from grpo_operator.views import Deployment, Job, Pod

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
    draft.delete(obj for obj in existing if obj.attempt != attempt.number)
    draft.apply_changed([deployment])
    pods = [
        pod for pod in draft.observed.pods("pool") if pod.attempt == attempt.number and not pod.is_deleting
    ]
    unready = [pod for pod in pods if pod.is_over or not pod.condition("Ready")]
    ready = len(pods) - len(unready)
    draft.set(pool=Servers(ready=ready, replicas=own.replicas))
    count = f"{ready} of {own.replicas} servers are ready."
    rejection = draft.observed.rejection if deployment in draft.plan.apply else None
    if ready >= own.replicas and not rejection:
        draft.condition("PoolReady", True, Cause("Serving", count))
        return
    cause = rejection or _trouble(unready, draft.observed.deployment(deployment["metadata"]["name"]))
    draft.condition("PoolReady", False, Cause(cause.reason, f"{count} {cause.message}"))


def _live_workload(draft: Draft, attempt: Attempt) -> Job | None:
    status, workload = draft.status, draft.observed.workload(attempt)
    has_ended = status.training_end_time or status.current_interruption
    return None if has_ended or workload is None or workload.is_suspended else workload


def _is_needed_for_a_save(draft: Draft) -> bool:
    """Trainers that are asked to stop within a step of several batches have to finish it."""
    ended = draft.status.current_interruption
    return ended is not None and training.may_be_saving(draft, ended.reason)


def _has_its_nodes(draft: Draft, attempt: Attempt) -> bool:
    """Servers that came any earlier could take the GPUs that the trainers wait for."""
    return sum(pod.is_placed for pod in attempts.pods_of(attempt, draft.observed)) >= draft.spec.workers.nodes


def _provide_token(draft: Draft, workload: Job | None) -> None:
    is_starting = any(
        obj["kind"] in WORKLOADS and naming.ATTEMPT_LABEL in obj["metadata"]["labels"]
        for obj in draft.plan.create
    )
    if is_starting or draft.observed.lacks_secret(pool.secret_name(draft.run)):
        draft.plan.tokens.append(Token(pool.token_secret, holders=[workload] if workload else []))


def _trouble(unready: list[Pod], deployment: Deployment | None) -> Cause:
    """Why some servers are not ready."""
    live = [pod for pod in unready if not pod.is_over]
    for pod in live:
        # Also while the kubelet tries again, or the cause would come and go with each try.
        if died := pod.container(vllm.CONTAINER).last_exit:
            return endings.of_server(pod, died)
    if obstacle := causes.first_obstacle(live):
        return obstacle
    if refusal := deployment and deployment.condition("ReplicaFailure"):
        return Cause("WaitingForPods", f"Kubernetes refuses the pool's pods: {refusal.message}")
    for pod in unready:
        if pod.reason == "Evicted":
            return Cause("ServerFailed", f"Pod {pod.name} was evicted: {pod.message}")
    return _STARTING
