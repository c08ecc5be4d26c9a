"""The pods that the operator makes for sessions, and what it tells routers of them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.errors import InputError
from grpo_api.session_pods import PodOrder
from grpo_api.validation import parse_run
from grpo_operator import parsing
from grpo_operator.local import machine
from grpo_operator.resources import sandbox, session_pods
from grpo_operator.session_pods.plan import order_of, plan_pods
from grpo_operator.session_pods.states import of_refusal, state_of
from grpo_operator.settings import Settings
from support.runs import manifest


def run_with(**pods):
    return parse_run(manifest(sandbox={"pods": pods}), "test")


def order(number, *, is_connected=False):
    return PodOrder(id=f"{number:012x}", image="task:1", ticket=None if is_connected else "0" * 32)


def built(number, router="r", run=None):
    owner = parsing.pod({"metadata": {"name": "router", "uid": router}, "status": {"podIP": "10.0.0.9"}})
    return session_pods.pod(run or RUN, owner, order(number), Settings())


def pod_for(number, router="r", **status):
    return parsing.pod(built(number, router) | {"status": status})


RUN = run_with(image="usual:1")


def test_pod_has_the_ordered_image_limits_and_no_token_or_secret():
    spec = built(1)["spec"]
    (main,) = spec["containers"]
    assert (main["image"], spec["automountServiceAccountToken"]) == ("task:1", False)
    assert main["resources"]["limits"] == {"memory": "2Gi", "ephemeral-storage": "10Gi"}
    assert spec["securityContext"]["runAsNonRoot"]
    assert "secret" not in str(spec).lower()
    assert all(each["name"].startswith("GRPO_") for each in main["env"]), "the image's HOME must stay"


def test_root_is_only_for_the_image_and_a_larger_request_raises_the_limit():
    spec = built(1, run=run_with(root=True, resources={"requests": {"memory": "8Gi"}}))["spec"]
    assert {"runAsUser", "runAsNonRoot"}.isdisjoint(spec["securityContext"])
    assert spec["initContainers"][0]["securityContext"]["runAsNonRoot"]
    assert "NET_RAW" not in spec["containers"][0]["securityContext"]["capabilities"]["add"]
    assert spec["containers"][0]["resources"]["limits"]["memory"] == "8Gi"


def test_routers_share_the_lower_of_the_runs_bound_and_the_admins():
    *_, deployment = sandbox.objects(run_with(max=100), Settings(max_session_pods=11))
    assert "--pods=5" in deployment["spec"]["template"]["spec"]["containers"][0]["command"]


@pytest.mark.parametrize(("network", "rules"), [("Loopback", 1), ("Internet", 3)])
def test_policy_lets_nothing_in_and_only_what_was_asked_out(network, rules):
    spec = sandbox.objects(run_with(network=network), Settings())[0]["spec"]
    assert (spec["policyTypes"], "ingress" in spec) == (["Ingress", "Egress"], False)
    assert len(spec["egress"]) == rules
    assert all(rule for rule in spec["egress"])


def test_this_machine_refuses_pods_with_the_way_out():
    with pytest.raises(InputError, match=r"--set sandbox\.pods=null"):
        machine.check(RUN.spec, {})


def ended(**terminated):
    return {
        "phase": "Failed",
        "containerStatuses": [{"name": "session", "state": {"terminated": {"exitCode": 137, **terminated}}}],
    }


def waiting(reason, message, key="containerStatuses", name="session"):
    return {key: [{"name": name, "state": {"waiting": {"reason": reason, "message": message}}}]}


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ({}, "Live"),
        (waiting("PodInitializing", ""), "Live"),
        (waiting("ErrImagePull", 'failed to resolve reference "a:1": a:1: not found'), "BadImage"),
        (waiting("ImagePullBackOff", "pull access denied, repository does not exist"), "BadImage"),
        (waiting("InvalidImageName", "repository name must be lowercase"), "BadImage"),
        (waiting("ErrImagePull", "429 Too Many Requests"), "Blocked"),
        (waiting("ErrImagePull", "dial tcp: i/o timeout"), "Blocked"),
        (waiting("ErrImagePull", "not found", "initContainerStatuses", "kit"), "Blocked"),
        ({"conditions": [{"type": "PodScheduled", "status": "False"}]}, "Blocked"),
        (ended(reason="OOMKilled"), "OutOfMemory"),
        (
            ended(reason="OOMKilled") | {"conditions": [{"type": "DisruptionTarget", "status": "True"}]},
            "Lost",
        ),
        (ended(reason="OOMKilled", exitCode=0), "Lost"),
        (ended(reason="Error", message="x" * 5000), "Lost"),
        (ended(reason="Error", exitCode=127, message="error while loading shared libraries"), "BadImage"),
        (
            ended() | {"reason": "Evicted", "message": 'Usage of EmptyDir volume "a" exceeds the limit "1".'},
            "OutOfDisk",
        ),
        (ended() | {"reason": "Evicted", "message": "The node was low on resource: memory."}, "Lost"),
        (
            ended() | {"reason": "Evicted", "message": "usage exceeds the total limit of containers"},
            "OutOfDisk",
        ),
    ],
)
def test_only_its_own_limits_are_the_sessions_doing(status, state):
    assert state_of(pod_for(1, **status)).state == state


def test_quota_may_pass_and_pod_security_will_not():
    assert of_refusal("exceeded quota: pods").state == "Blocked"
    assert "sandbox.pods.root" in of_refusal('violates PodSecurity "restricted:latest"').message


@pytest.mark.parametrize("orders", [{"r": None}, {}], ids=["silent", "not in the cache yet"])
def test_pods_of_a_router_that_is_not_heard_stay_until_they_end(orders):
    pods = [pod_for(1), pod_for(2, phase="Succeeded")]
    assert plan_pods(orders, pods, (), 9).delete == pods[1:]


def test_pod_that_has_connected_is_never_made_again():
    assert plan_pods({"r": [order(1, is_connected=True)]}, [], (), 9).create == []


_NUMBERS = st.sets(st.integers(0, 11))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(_NUMBERS, _NUMBERS, _NUMBERS, st.integers(0, 8))
def test_bound_holds_whatever_routers_order(ordered, existing, unseen, bound):
    orders = {router: [order(n) for n in ordered if n % 2 == odd] for odd, router in enumerate("ab")}
    pods = [pod_for(n, "ab"[n % 2]) for n in existing]
    planned = plan_pods(orders, pods, [order(n).id for n in unseen], bound)
    made = existing | unseen
    assert len(planned.create) == min(len(ordered - made), max(0, bound - len(made)))
    assert {int(each.id, 16) for _, each in (*planned.create, *planned.over_bound)} == ordered - made
    assert {int(order_of(pod), 16) for pod in planned.delete} == existing - ordered
    assert {pod.component for pod in pods} <= {"session"}
