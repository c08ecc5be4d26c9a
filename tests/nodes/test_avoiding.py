"""The operator avoids a node for the node's faults, never for the run's, and never for good."""

import pytest

from controller.every_pod import roles
from controller.world import World
from grpo_api.nodes import CLEAR_ANNOTATION, MAX_BAD_NODES
from grpo_api.reports import Failure, Result, SlowRank
from grpo_api.status import Status
from grpo_operator.metrics import samples
from grpo_operator.status import events

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
SEGFAULT = "Root Cause (first observed failure):\n[0]:\n  traceback : Signal 11 (SIGSEGV) received by PID 7"


class Fleet(World):
    """Two pods with two GPUs each, unless told otherwise."""

    def __init__(self, limit=100, backends=("Job",), **workers):
        restarts = {"limit": limit, "backoffSeconds": 0}
        super().__init__(backends=backends, workers={"nodes": 2, "gpus": 2} | workers, restarts=restarts)
        self.told = []

    def step(self, **options):
        before, planned = self.status or Status(), super().step(**options)
        self.told += events(before, planned.status)
        return planned

    def on(self, *nodes):
        self.report, self.pods = None, self.settle().start_pods()
        for pod, node in zip(self.pods, nodes, strict=True):
            pod["spec"] = {"nodeName": node}
        return self.settle()

    def ends(self, reason, *suspects, pod=0):
        failure = Failure(
            reason=reason,
            message="It broke.",
            is_retryable=True,
            rank=2 * pod,
            time=self.now,
            suspects=suspects or None,
        )
        self.end(self.pods[pod], 1, Result(failure=failure).encode().decode())
        return self.settle()

    def dies(self, pod, message=SEGFAULT, **fields):
        self.end(self.pods[pod], 1, message, **fields)
        return self.settle()

    def saves(self, step):
        self.progress(step, total=1000, exports=[step])
        return self.settle()

    def finds_no_node(self):
        for pod in self.settle().start_pods():
            unplaced = {"type": "PodScheduled", "status": "False", "message": "0/1 nodes are available"}
            pod["status"] = {"phase": "Pending", "conditions": [unplaced]}
        return self.settle()

    def annotate(self, value):
        metadata = self.run.metadata.model_copy(update={"annotations": {CLEAR_ANNOTATION: value}})
        self.run = self.run.model_copy(update={"metadata": metadata})
        return self

    @property
    def states(self):
        return {node.name: node.state for node in self.status.bad_nodes or ()}

    @property
    def affinity(self):
        (workload,) = self.of(self.status.attempt.kind, "trainer")
        first, *others = (role["template"]["spec"].get("affinity") for role in roles(workload).values())
        assert all(other == first for other in others)
        return first

    def said(self, reason):
        return [event.message for event in self.told if event.reason == reason]


def not_named(name):
    return {"key": "metadata.name", "operator": "NotIn", "values": [name]}


def keeping_off(*names):
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchFields": list(map(not_named, names))}]}}}


@pytest.mark.parametrize("backend", ["Job", "JobSet"])
def test_node_that_fails_the_check_costs_one_restart_and_no_retry(backend):
    fleet = Fleet(limit=0, backends=(backend,)).on("a", "b").ends("NodeCheckFailed", 2)
    status = fleet.status
    assert (fleet.states, status.crashes, status.restarts) == ({"b": "Avoided"}, 0, 1)
    assert (status.attempt.number, status.attempt.avoided_nodes, fleet.affinity) == (
        2,
        ["b"],
        keeping_off("b"),
    )
    assert [message[:17] for message in fleet.said("NodeAvoided")] == ["Node b is avoided"]
    assert status.last_interruption.message == "On node b. It broke."
    assert ("avoided_node", "b", 1) in samples(status, fleet.now)


def test_affinity_narrows_each_of_the_users_terms_and_keeps_the_rest():
    zone = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["x"]}]}
    liked = [{"weight": 1, "preference": zone}]
    terms = [zone, {"matchFields": [not_named("z")]}, {}]
    own = {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}, PREFERRED: liked}, "podAffinity": {}}
    fleet = Fleet(affinity=own).on("a", "b").ends("NodeCheckFailed", 0)
    narrowed = [
        zone | {"matchFields": [not_named("a")]},
        {"matchFields": [not_named("z"), not_named("a")]},
        {},
    ]
    assert fleet.affinity == own | {
        "nodeAffinity": {REQUIRED: {"nodeSelectorTerms": narrowed}, PREFERRED: liked}
    }
    assert fleet.run.spec.workers.affinity == own


def test_checks_that_keep_failing_use_up_the_limit():
    fleet = Fleet(limit=1)
    crashes = [fleet.on("a", f"n{n}").ends("NodeCheckFailed", 2).status.crashes for n in range(5)]
    assert (crashes, fleet.status.phase) == ([0, 0, 0, 1, 2], "Failed")


def test_check_that_names_no_node_is_a_crash():
    fleet = Fleet().on("a", "b").ends("NodeCheckFailed")
    assert (fleet.states, fleet.status.crashes, fleet.affinity) == ({}, 1, None)


def test_list_is_bounded_and_a_checkpoint_makes_checks_free_again():
    fleet = Fleet(limit=0)
    for number in range(MAX_BAD_NODES + 2):
        fleet.on("a", f"n{number}").saves(number + 1).ends("NodeCheckFailed", 2)
    assert fleet.affinity == keeping_off(*(f"n{number}" for number in range(2, MAX_BAD_NODES + 2)))


def refused(fleet):
    fleet.pods[1]["status"] = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    fleet.settle()


def silent(fleet, ranks=(2, 3)):
    fleet.report = fleet.progress(1, idle=1000).model_copy(update={"silent_ranks": list(ranks)})
    fleet.settle()


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda fleet: fleet.ends("DeviceFailed", 3, pod=1), id="an ECC error"),
        pytest.param(lambda fleet: fleet.dies(1, "", reason="Unknown"), id="a reboot"),
        pytest.param(lambda fleet: fleet.dies(1), id="a signal"),
        refused,
        silent,
    ],
)
def test_node_that_is_blamed_twice_is_avoided(fault):
    fault(fleet := Fleet().on("a", "b"))
    assert (fleet.states, fleet.affinity, len(fleet.said("NodeSuspected"))) == ({"b": "Suspected"}, None, 1)
    fault(fleet.on("a", "b").saves(5))
    assert (fleet.states, fleet.affinity, fleet.status.crashes) == ({"b": "Avoided"}, keeping_off("b"), 1)


def drained(fleet):
    """Its peer is the first to tell, and holds it to be silent."""
    fleet.pods[1]["status"]["conditions"] = [{"type": "DisruptionTarget", "status": "True"}]
    fleet.ends("NodeCheckFailed", 2)


def removed(fleet):
    fleet.remove(fleet.pods[1])
    fleet.ends("NodeCheckFailed", 0)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda fleet: fleet.ends("Crashed"), id="an exception at rank 0"),
        pytest.param(lambda fleet: fleet.ends("Crashed", pod=1), id="an exception elsewhere"),
        pytest.param(lambda fleet: fleet.dies(0), id="a signal at rank 0"),
        pytest.param(lambda fleet: fleet.dies(1, SEGFAULT.replace("SEGV", "KILL")), id="a kill"),
        pytest.param(lambda fleet: silent(fleet, ()), id="a deadlock"),
        pytest.param(lambda fleet: silent(fleet, (1, 2)), id="silence in two pods"),
        drained,
        removed,
    ],
)
def test_fault_of_the_run_or_of_nobody_has_no_node_avoided(fault):
    fleet = Fleet()
    for step in range(1, 4):
        fault(fleet.on("a", "b").saves(step))
    assert (fleet.status.attempt.number, fleet.affinity) == (4, None)


def test_lack_of_memory_blames_no_node():
    fleet = Fleet().on("a", "b").dies(1, reason="OOMKilled")
    assert (fleet.reason, fleet.states) == ("OutOfMemory", {})


def test_signal_counts_again_only_if_one_bug_would_not_explain_it():
    assert Fleet().on("a", "b").dies(1).on("a", "b").dies(1).states == {"b": "Suspected"}
    assert Fleet().on("a", "b").dies(1).on("a", "c").saves(5).dies(1).states == {"c": "Suspected"}
    assert Fleet().on("a", "b").dies(1).on("b", "a").dies(0).states == {"b": "Avoided"}
    assert Fleet().on("a", "a").dies(1).states == {}


def test_only_node_is_used_again_after_a_wait_that_is_told_and_grows():
    fleet = Fleet(limit=1, nodes=1).on("a").ends("NodeCheckFailed", 0).finds_no_node()
    waiting = fleet.status
    assert "keep off a (status.badNodes) until 2026-01-01 12:05 UTC" in fleet.said("Unschedulable")[0]
    assert (fleet.plan().wake_after_seconds, fleet.wait(299).status) == (300, waiting)
    fleet.wait(1)
    assert (fleet.states, fleet.status.restarts, len(fleet.said("NoOtherNode"))) == (
        {"a": "LastResort"},
        1,
        1,
    )
    preference = {"weight": 100, "preference": {"matchFields": [not_named("a")]}}
    assert fleet.affinity == {"nodeAffinity": {PREFERRED: [preference]}}

    fleet.on("a").ends("NodeCheckFailed", 0).finds_no_node()
    assert (fleet.wait(599).states, fleet.status.crashes) == ({"a": "Avoided"}, 1)
    assert fleet.wait(1).on("a").ends("NodeCheckFailed", 0).status.phase == "Failed"


def test_attempt_that_its_queue_never_admits_stops_avoiding():
    fleet = Fleet().on("a", "b").ends("NodeCheckFailed", 2)
    fleet.of("Job", "trainer")[0]["spec"]["suspend"] = True
    assert (fleet.wait(5 * 3600).reason, fleet.states) == ("Queued", {"b": "Avoided"})
    assert fleet.wait(3600).states == {"b": "LastResort"}


def test_annotation_clears_the_list_once_and_frees_an_attempt_that_waits():
    fleet = Fleet().on("a", "b").ends("NodeCheckFailed", 2).finds_no_node().annotate("1").settle()
    assert (fleet.states, fleet.affinity, fleet.status.restarts) == ({}, None, 1)
    assert fleet.on("a", "b").ends("NodeCheckFailed", 2).states == {"b": "Avoided"}
    running = fleet.on("a", "c").status.attempt
    assert (fleet.annotate("2").settle().states, fleet.status.attempt.number) == ({}, running.number)


@pytest.mark.parametrize("passes", range(5))
def test_attempt_knows_what_its_pods_avoid_whenever_the_list_is_cleared(passes):
    fleet = Fleet().on("a", "b")
    fleet.settle = lambda: fleet
    fleet.ends("NodeCheckFailed", 2)
    del fleet.settle
    for _ in range(passes + 1):
        fleet.step()
    fleet.annotate("now").settle()
    assert (fleet.affinity, fleet.status.attempt.avoided_nodes) == (None, None)


def test_slow_rank_is_named_with_its_node_until_it_keeps_up():
    fleet = Fleet().on("a", "b")
    fleet.report = fleet.progress(30).model_copy(update={"slow_rank": SlowRank(rank=3, ratio=1.6)})
    (message,) = fleet.settle().wait(40).said("SlowRank")
    assert message.startswith("Rank 3, on node b, takes 1.6 times as long")
    assert (("slow_rank", None, True) in samples(fleet.status, fleet.now), fleet.states) == (True, {})
    fleet.progress(50)
    assert fleet.settle().status.condition("SlowRank") is None
