"""Ends an attempt that has lost a node, long before Kubernetes evicts its pod or the stall has lasted."""

from datetime import timedelta

from grpo_api.reports import ProgressReport
from grpo_api.status import Attempt
from grpo_operator import attempts
from grpo_operator.attempts import Running, Verdict
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft
from grpo_operator.endings import Cost, Ended
from grpo_operator.views import Pod

_SILENCE = timedelta(seconds=30)


def _is_out_of_touch(pod: Pod) -> bool:
    """The node controller does this to the pods of a node that has gone silent. A kubelet gives a reason."""
    unready = pod.condition("Ready", "False")
    return bool(unready and not unready.reason and pod.condition("ContainersReady") and not pod.is_over)


def _is_unheard(draft: Draft, attempt: Attempt, report: ProgressReport | None, pod: Pod) -> bool:
    if report:
        return any(
            rank // draft.spec.workers.processes_per_node == pod.node_rank for rank in report.silent_ranks
        )
    return attempt.silence_start_time is not None and draft.now - attempt.silence_start_time >= _SILENCE


def ending(draft: Draft, attempt: Attempt, report: ProgressReport | None, verdict: Verdict) -> Ended | None:
    """A node that has lost only its kubelet, or the API server, trains on and is left alone."""
    has_peers_failed = isinstance(verdict, Ended) and verdict.is_effect
    for pod in filter(_is_out_of_touch, attempts.pods_of(attempt, draft.observed)):
        if has_peers_failed or (isinstance(verdict, Running) and _is_unheard(draft, attempt, report, pod)):
            cause = Cause(
                "NodeLost", f"Node {pod.node} is not ready, and its pod {pod.name} has gone silent."
            )
            return Ended(cause, Cost.FREE, rank=pod.node_rank * draft.spec.workers.processes_per_node)
    return None
