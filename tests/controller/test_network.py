"""Who may reach a run's pods."""

import pytest

from controller.every_pod import templates
from controller.gpu_runs import EVERYTHING, every_run
from controller.world import World
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from support.runs import make_run

OPERATOR = {"app.kubernetes.io/name": "grpo-operator", "app.kubernetes.io/instance": "any"}


def selects(selector, labels):
    assert {rule["operator"] for rule in selector.get("matchExpressions", ())} <= {"In"}
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(rule["key"]) in rule["values"] for rule in selector.get("matchExpressions", ())
    )


def admits(objects, target, port, source, namespace="team"):
    """Kubernetes' rules for ingress, between pods with those labels."""

    def is_source(peer):
        own = {"matchLabels": {"kubernetes.io/metadata.name": "team"}}
        place = {"kubernetes.io/metadata.name": namespace}
        return selects(peer.get("namespaceSelector", own), place) and selects(peer["podSelector"], source)

    policies = [obj["spec"] for obj in objects if obj["kind"] == "NetworkPolicy"]
    guarding = [policy for policy in policies if selects(policy["podSelector"], target)]
    return not guarding or any(
        any(map(is_source, rule["from"])) and port in [p["port"] for p in rule.get("ports", [{"port": port}])]
        for policy in guarding
        for rule in policy["ingress"]
    )


def labels(run):
    return {name: pod["metadata"]["labels"] for name, pod in templates(run).items()}


@every_run
def test_no_pod_of_a_run_is_open_to_strangers_or_to_other_runs(run):
    objects, other = first_objects(run, "Job", Settings()), labels(make_run(uid="other"))["trainer"]
    for target in labels(run).values():
        for port in (8000, 8001, 8090, 8091, 23456, 41234):
            assert not admits(objects, target, port, {})
            assert not admits(objects, target, port, other)
            assert not admits(objects, target, port, OPERATOR)
            assert not admits(objects, target, port, labels(run)["trainer"], "elsewhere")


def test_ranks_reach_each_other_and_the_router_and_the_operator_reaches_progress_alone():
    run = make_run(**EVERYTHING)
    objects, pods = first_objects(run, "Job", Settings()), labels(run)
    trainer = pods.pop("trainer")
    assert all(admits(objects, trainer, port, trainer) for port in (8090, 23456, 41234))
    assert admits(objects, pods["router"], 8000, trainer)
    assert [admits(objects, trainer, port, OPERATOR, "grpo-system") for port in (8090, 23456)] == [
        True,
        False,
    ]
    assert not any(admits(objects, trainer, 23456, source) for source in pods.values())
    assert not admits(objects, pods["router"], 8000, OPERATOR, "grpo-system")


def test_only_trainers_reach_a_server_and_a_server_reaches_only_the_weights():
    run = make_run(**EVERYTHING, rollout={"engine": "Pool", "pool": {"replicas": 2}})
    objects, pods, ports = first_objects(run, "Job", Settings()), labels(run), (8000, 8001, 8090, 8091, 23456)
    server = pods["server"]
    inward = [(name, port) for name in pods for port in ports if admits(objects, server, port, pods[name])]
    assert inward == [("trainer", 8001)]
    assert [port for port in ports if admits(objects, pods["trainer"], port, server)] == [8091]


def test_policy_names_the_operator_where_the_chart_has_put_it():
    env = {"GRPO_OPERATOR_NAMESPACE": "ml", "GRPO_OPERATOR_NAME": "rl"}
    objects = first_objects(run := make_run(), "Job", Settings.from_environment(env))
    assert admits(objects, labels(run)["trainer"], 8090, {"app.kubernetes.io/name": "rl"}, "ml")
    assert not admits(objects, labels(run)["trainer"], 8090, OPERATOR, "grpo-system")


@pytest.mark.parametrize("is_checked", [True, False])
def test_policy_is_made_once_and_before_any_job(is_checked):
    kinds = [kind for kind, _ in World(preflight={"enabled": is_checked}).settle().wait(600).created]
    assert (kinds.count("NetworkPolicy"), kinds.index("NetworkPolicy") < kinds.index("Job")) == (1, True)


def test_run_under_way_with_no_policy_gets_one_and_nothing_else_changes():
    world = World(workers={"nodes": 2})
    world.start()
    world.remove(world.of("NetworkPolicy")[0])
    planned = world.plan()
    assert [obj["kind"] for obj in planned.apply] == ["NetworkPolicy"]
    assert (planned.create, planned.delete, planned.kill, planned.status) == ([], [], [], world.status)


def test_admin_can_turn_the_policies_off():
    world = World()
    world.start()
    world.settings = Settings.from_environment({"GRPO_NETWORK_POLICIES": "false"})
    assert (world.settle().of("NetworkPolicy"), world.status.phase) == ([], "Running")
