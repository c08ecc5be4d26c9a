import json
import re

import yaml
from prometheus_client import CollectorRegistry, generate_latest

from controller.world import World
from grpo_api.findings import NOT_LEARNING, OF_SPEED, Finding
from grpo_operator.metrics import FAMILIES, RunCollector, samples
from grpo_operator.status import events
from support.runs import ROOT

FILES = ROOT / "charts/grpo-operator/files"
RUN = {"namespace": "team", "kind": "GRPORun", "run": "demo"}


def test_series_come_from_the_status_and_go_with_the_run():
    world = World()
    world.start()
    metrics = {"rewards/accuracy/mean": 0.25, "kl": 0.5}
    world.progress(3, reward=0.5, metrics=metrics, findings=[Finding(reason="NoSignal", message="")])
    runs = [
        world.settle().run.to_json(),
        {"metadata": {"namespace": "a", "name": "b"}, "status": {"phase": 7}},
    ]
    registry = CollectorRegistry()
    registry.register(RunCollector(lambda: runs))
    value = registry.get_sample_value
    assert (value("grpo_run_step", RUN), value("grpo_run_restarts_total", RUN)) == (3, 0)
    assert value("grpo_run_reward_part", RUN | {"reward": "accuracy"}) == 0.25
    assert [value("grpo_run_finding", RUN | {"reason": reason}) for reason in ("NoSignal", "Diverged")] == [
        1,
        0,
    ]
    assert value("grpo_run_last_progress_timestamp_seconds", RUN) == world.now.timestamp()
    runs.clear()
    assert b"demo" not in generate_latest(registry)


def test_goodput_leaves_out_loading_saving_and_lost_steps():
    world = World()
    world.start()
    world.progress(3, seconds={"loading": 10, "generating": 50, "updating": 25, "saving": 5})
    assert series(world.wait(100), "goodput_ratio") == {None: 0.75}


def series(world, family):
    found = samples(world.settle().status, world.now)
    return {label: value for name, label, value in found if name == family and value is not None}


def test_waits_are_exported_only_where_they_are_known_and_while_the_run_trains():
    world = World()
    world.start()
    world.progress(3)
    assert series(world, "wait_ratio") == series(world, "staleness_steps") == series(world, "gpu_hours") == {}
    world.progress(4, learner_wait_share=0.5, sampler_wait_share=0, staleness=2, mean_staleness=1.5)
    assert series(world, "wait_ratio") == {"learner": 0.5, "samplers": 0}
    assert series(world, "staleness_steps") == {"max": 2, "mean": 1.5}
    world.edit(suspend=True)
    assert series(world, "wait_ratio") == {}


def test_lack_of_servers_is_not_put_down_to_the_sandbox():
    world = World()
    world.start()
    for waiting_for, expected in (("Samplers", [0, 1]), ("Grader", [1, 0]), (None, [1, 0])):
        world.progress(3, waiting="It is away.", waiting_for=waiting_for)
        assert [series(world, f"waiting_for_{name}")[None] for name in ("grader", "samplers")] == expected


def test_slow_split_is_no_warning_and_changes_no_condition():
    world = World()
    world.start()
    world.progress(3)
    before = world.settle().status
    world.progress(3, findings=[Finding(reason=reason, message="Slow.") for reason in OF_SPEED])
    after = world.settle().status
    assert [event.is_warning for event in events(before, after)] == [False, False]
    assert after.conditions == before.conditions
    assert not [reason for reason in OF_SPEED if reason in (FILES / "alerts.yaml").read_text()]


def test_alerts_dashboard_and_manual_name_only_metrics_that_exist():
    manual = (ROOT / "docs/monitoring.md").read_text()
    for text in (
        (FILES / "alerts.yaml").read_text(),
        json.dumps(json.loads((FILES / "dashboard.json").read_text())),
    ):
        assert set(re.findall(r"grpo_run_(\w+)", text)) <= set(FAMILIES)
    assert set(re.findall(r"grpo_run_(\w+)", manual)) == set(FAMILIES)


def test_each_alert_has_a_runbook_entry_and_a_test():
    (group,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    manual, tests = (
        (ROOT / "docs/monitoring.md").read_text(),
        (ROOT / "tests/cluster/test_alerts.py").read_text(),
    )
    for rule in group["rules"]:
        assert rule["annotations"]["runbook"] == f"docs/monitoring.md#{rule['alert'].lower()}"
        assert (f"### {rule['alert']}\n" in manual, f'"{rule["alert"]}"' in tests) == (True, True)
    assert f'"{"|".join(NOT_LEARNING)}"' in (FILES / "alerts.yaml").read_text()
