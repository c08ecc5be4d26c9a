import asyncio
import json
import re

import yaml
from prometheus_client.parser import text_string_to_metric_families

from controller.world import World
from grpo_api.findings import NOT_LEARNING, OF_SPEED, Finding
from grpo_operator.cluster import Key
from grpo_operator.metrics import FAMILIES, samples
from grpo_operator.scraping import Exporter
from grpo_operator.status import events
from support.local import eventually
from support.runs import ROOT

FILES = ROOT / "charts/grpo-operator/files"
RUN = {"namespace": "team", "kind": "GRPORun", "run": "demo"}


def scraped(exporter):
    async def text():
        return b"".join([part async for part in exporter.text()]).decode()

    found = (
        sample for family in text_string_to_metric_families(asyncio.run(text())) for sample in family.samples
    )
    return {
        (
            s.name.removeprefix("grpo_run_"),
            *(value for key, value in s.labels.items() if key not in RUN),
        ): s.value
        for s in found
        if RUN.items() <= s.labels.items()
    }


def exporting(world):
    runs = {Key("team", "demo"): json.dumps(world.settle().run.to_json()).encode()}
    (exporter := Exporter()).runs = lambda: runs | {Key("a", "b"): b'{"status": {"phase": 7}}'}
    return exporter, runs


def test_series_come_from_the_status_and_go_with_the_run():
    world, odd = World(), 'a "b"\\n\n{é}'
    world.start()
    metrics = {"rewards/accuracy/mean": 0.25, odd: 0.5}
    world.progress(3, reward=0.5, metrics=metrics, findings=[Finding(reason="NoSignal", message="")])
    exporter, runs = exporting(world)
    values = scraped(exporter)
    assert (values["step",], values["restarts_total",]) == (3, 0)
    assert (values["reward_part", "accuracy"], values["trainer_metric", odd]) == (0.25, 0.5)
    assert (values["finding", "NoSignal"], values["finding", "Diverged"]) == (1, 0)
    assert values["last_progress_timestamp_seconds",] == world.now.timestamp()
    runs.clear()
    assert scraped(exporter) == {}


def test_lines_that_are_kept_follow_the_run_and_those_that_count_time_move_on():
    world = World(suspend=True)
    exporter, runs = exporting(world)
    assert scraped(exporter)["phase", "Suspended"] == 1
    world.edit()
    world.start()
    world.progress(3, seconds={"updating": 5})
    runs |= exporting(world)[1]
    first = scraped(exporter)
    assert (first["phase", "Suspended"], first["phase", "Running"]) == (0, 1)
    assert eventually(lambda: scraped(exporter) != first, 60)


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
    world.progress(4, trainer_wait_share=0.5, sampler_wait_share=0, staleness=2, mean_staleness=1.5)
    assert series(world, "wait_ratio") == {"trainer": 0.5, "samplers": 0}
    assert series(world, "staleness_steps") == {"max": 2, "mean": 1.5}
    world.edit(suspend=True)
    assert series(world, "wait_ratio") == {}


def test_lack_of_servers_is_not_put_down_to_the_sandbox():
    world = World()
    world.start()
    for waiting_for, expected in (("Samplers", [0, 1]), ("Grader", [1, 0]), (None, [1, 0])):
        world.progress(3, waiting="It is down.", waiting_for=waiting_for)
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
    manual = (ROOT / "docs/guides/monitoring.md").read_text()
    for text in (
        (FILES / "alerts.yaml").read_text(),
        json.dumps(json.loads((FILES / "dashboard.json").read_text())),
    ):
        assert set(re.findall(r"grpo_run_(\w+)", text)) <= set(FAMILIES)
    assert set(re.findall(r"grpo_run_(\w+)", manual)) == set(FAMILIES)


def test_each_alert_has_a_runbook_entry_and_a_test():
    (group,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
    manual, tests = (
        (ROOT / "docs/guides/monitoring.md").read_text(),
        (ROOT / "tests/cluster/test_alerts.py").read_text(),
    )
    for rule in group["rules"]:
        assert rule["annotations"]["runbook"] == f"docs/guides/monitoring.md#{rule['alert'].lower()}"
        assert (f"### {rule['alert']}\n" in manual, f'"{rule["alert"]}"' in tests) == (True, True)
    assert f'"{"|".join(NOT_LEARNING)}"' in (FILES / "alerts.yaml").read_text()
