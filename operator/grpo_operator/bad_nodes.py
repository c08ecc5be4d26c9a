"""Blames nodes for the ends of attempts, keeps later attempts off them, and names the node of a slow rank."""

from dataclasses import replace
from datetime import timedelta

from grpo_api.nodes import CHECK_FAILED, CLEAR_ANNOTATION, MAX_BAD_NODES, BadNode
from grpo_api.reports import ProgressReport
from grpo_api.status import Attempt
from grpo_operator import attempts, naming
from grpo_operator.attempts import Starting
from grpo_operator.causes import Cause
from grpo_operator.draft import Draft
from grpo_operator.endings import Blame, Cost, Ended
from grpo_operator.resources.affinity import names_in
from grpo_operator.views import Pod

NO_OTHER_NODE, CLEARED = "NoOtherNode", "NodesCleared"
# Checks that may fail at no cost between two checkpoints. More speak of a fault that the run takes along.
_FREE_CHECKS = 3
# Time for an autoscaler to bring a node. An attempt that ends in a queue loses its place, so it waits longer.
_FIRST_WAIT, _LONGEST_WAIT, _QUEUE_WAIT = timedelta(minutes=5), timedelta(hours=1), timedelta(hours=6)


def clear_if_asked(draft: Draft) -> None:
    asked = (draft.run.metadata.annotations or {}).get(CLEAR_ANNOTATION)
    if asked is not None and (digest := naming.digest(asked, 16)) != draft.status.bad_nodes_cleared_by:
        draft.set(bad_nodes=None, bad_nodes_cleared_by=digest)


def _suspects(draft: Draft, attempt: Attempt, ended: Ended) -> dict[str, Pod]:
    """By node."""
    pods, workers = attempts.pods_of(attempt, draft.observed), draft.spec.workers
    # To its peers, a pod that is taken away looks like one whose node has failed.
    is_disturbed = any(pod.is_deleting or pod.condition("DisruptionTarget") for pod in pods)
    if ended.blame is None or is_disturbed or len(pods) < (attempt.nodes or workers.nodes):
        return {}
    if ended.blame is Blame.NODE_OR_RUN and len({pod.node for pod in pods}) < 2:
        return {}
    places = {rank // workers.processes_per_node for rank in ended.suspects or (ended.rank or 0,)}
    if ended.blame is Blame.NODE_OR_RUN and len(places) > 1:
        return {}
    return {pod.node: pod for pod in pods if pod.node and pod.node_rank in places}


def _is_news(old: BadNode, place: int | None, saved_step: int) -> bool:
    """Whether one fault in the run would not explain both blames. Rank 0 does work that no other does."""
    return place is None or place != old.pod or (place != 0 and saved_step != old.saved_step)


def blame(draft: Draft, attempt: Attempt, ended: Ended) -> Ended:
    """Notes the nodes that are at fault. Returns the ending, with what it costs."""
    if not (suspects := _suspects(draft, attempt, ended)):
        return ended
    known, saved_step = {node.name: node for node in draft.status.bad_nodes or ()}, draft.status.saved_step
    is_check = ended.cause.reason == CHECK_FAILED
    checks = [node for node in known.values() if node.reason == CHECK_FAILED]
    is_free = is_check and not any(node.name in suspects for node in checks)
    is_free &= len({node.attempt for node in checks if node.saved_step == saved_step}) < _FREE_CHECKS
    for name, pod in suspects.items():
        old, place = known.pop(name, None), pod.node_rank if ended.blame is Blame.NODE_OR_RUN else None
        left = [
            n.name for n in known.values() if place is not None and (n.state, n.pod) == ("Suspected", place)
        ]
        for other in left:  # the fault has moved with the pod
            del known[other]
        is_again = old is not None and not left and _is_news(old, place, saved_step)
        known[name] = BadNode(
            name=name,
            state="Avoided" if is_check or is_again else old.state if old else "Suspected",
            reason=ended.cause.reason,
            blames=old.blames + is_again if old else 1,
            attempt=attempt.number,
            time=draft.now,
            saved_step=saved_step,
            pod=place,
        )
    kept = sorted(known.values(), key=lambda node: (node.state != "Suspected", node.attempt))[-MAX_BAD_NODES:]
    draft.set(bad_nodes=sorted(kept, key=lambda node: node.attempt))
    cause = replace(ended.cause, message=f"On node {', '.join(suspects)}. {ended.cause.message}")
    return replace(ended, cause=cause, cost=Cost.FREE if is_free and ended.cost is Cost.RETRY else ended.cost)


def while_starting(draft: Draft, attempt: Attempt, starting: Starting) -> Starting | Ended:
    """Sees to it that avoiding nodes never keeps an attempt waiting for good, or without a word."""
    workload, cause = draft.observed.workload(attempt), starting.cause
    if not (
        attempt.avoided_nodes and workload and cause.reason in ("Unschedulable", "Queued", "WaitingForPods")
    ):
        return starting
    names, nodes = ", ".join(attempt.avoided_nodes), draft.status.bad_nodes or []
    if not set(attempt.avoided_nodes) <= set(names_in(draft.status, "Avoided")):
        return Ended(Cause(CLEARED, f"Attempt {attempt.number} waited, and kept off {names}."), Cost.FREE)
    deadline = workload.creation_time + _QUEUE_WAIT
    if cause.reason == "Unschedulable":
        blames = max(node.blames for node in nodes if node.state == "Avoided")
        wait = min(_FIRST_WAIT * 2 ** min(blames - 1, 8), _LONGEST_WAIT)
        deadline = min(deadline, (workload.start_time or workload.creation_time) + wait)
    if not draft.is_past(deadline):
        told = (
            f"The pods keep off {names} (status.badNodes) until {deadline:%Y-%m-%d %H:%M} UTC, or until the "
            f"annotation {CLEAR_ANNOTATION} gets a new value."
        )
        return Starting(replace(cause, message=f"{told} {cause.message}"))
    eased = {"state": "LastResort"}
    draft.set(
        bad_nodes=[node.model_copy(update=eased) if node.state == "Avoided" else node for node in nodes]
    )
    message = f"The pods have found no place without {names}, which the next attempt may use. {cause.message}"
    return Ended(Cause(NO_OTHER_NODE, message), Cost.FREE)


def note_slow_rank(draft: Draft, attempt: Attempt, report: ProgressReport) -> None:
    if (slow := report.slow_rank) is None:
        if draft.status.condition("SlowRank"):
            draft.drop_condition("SlowRank")
        return
    place = slow.rank // draft.spec.workers.processes_per_node
    node = next(
        (pod.node for pod in attempts.pods_of(attempt, draft.observed) if pod.node_rank == place), None
    )
    where, fix = f", on node {node},", "To move the run, cordon the node and delete its pod."
    if node is None:
        where, fix = "", "Look at what else uses its device."
    message = (
        f"Rank {slow.rank}{where} takes {slow.ratio:g} times as long as the others for the same work, and "
        f"they wait for it. {fix}"
    )
    draft.condition("SlowRank", True, Cause("SlowRank", message))
