"""The chart's alerts under promtool, and the stall alert in a real Prometheus."""

import contextlib
import json
import signal
import socket
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from cluster import gate
from cluster.harness import CHART, SYSTEM, call, kubectl
from support.local import condition, eventually

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("operator")]

RULES = CHART / "files/alerts.yaml"


def of_run(metric, values, **labels):
    labels = {"namespace": "team", "kind": "GRPORun", "run": "a"} | labels
    selector = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return {f"grpo_run_{metric}{{{selector}}}": values}


# An alert, series at one sample a minute, the minutes at which it fires, and those at which it does not.
CASES = [
    ("GRPORunStalled", of_run("stalled", "0 0 1 1 0"), [2, 3], [1, 4]),
    (
        "GRPORunStalled",
        of_run("stalled", "1 1 stale", pod="old") | of_run("stalled", "_ 1 1", pod="new"),
        [0, 1, 2],
        [],
    ),
    ("GRPORunRestartingOften", of_run("restarts_total", "0x70 1 2 3x90"), [75], [72, 150]),
    ("GRPORunRestartingOften", of_run("restarts_total", "9x90"), [], [1, 80]),
    (
        "GRPORunFailed",
        of_run("phase", "0 1", phase="Failed") | of_run("phase", "1 0", phase="Running"),
        [1],
        [0],
    ),
    ("GRPORunDiverged", of_run("finding", "0 1", reason="Diverged"), [1], [0]),
    (
        "GRPORunNotLearning",
        of_run("finding", "1x60", reason="NoSignal") | of_run("phase", "1x40 0x20", phase="Running"),
        [31],
        [29, 45],
    ),
    (
        "GRPORunNotLearning",
        of_run("finding", "1x60", reason="TooEarly") | of_run("phase", "1x60", phase="Running"),
        [],
        [50],
    ),
    (
        "GRPORunNotLearning",
        of_run("finding", "1x60", reason="NotImproving", kind="SFTRun")
        | of_run("phase", "1x60", phase="Running"),
        [],
        [50],
    ),
    (
        "GRPOSandboxErrors",
        of_run("waiting_for_grader", "1x15 0x30") | of_run("grading_outages", "0x20 2x20"),
        [11, 35],
        [9, 18],
    ),
    ("GRPORunHasNoSamplers", of_run("waiting_for_samplers", "1x35 0"), [31], [29, 36]),
    ("GRPORunWaitsForStorage", of_run("waiting_for_storage", "1x15 0"), [11], [9, 16]),
    (
        "GRPORunNotLearning",
        of_run("finding", "1x60", reason="TrainerWaits") | of_run("phase", "1x60", phase="Running"),
        [],
        [50],
    ),
    ("GRPOUploadsFailing", of_run("upload_failing", "1x35 0"), [31], [29, 36]),
    (
        "GRPOOperatorAbsent",
        {'grpo_operator_leader{pod="a"}': "1x9 stale", 'grpo_operator_leader{pod="b"}': "0x19 1x5"},
        [17],
        [9, 13, 21],
    ),
]


@pytest.mark.parametrize(("alert", "series", "firing", "quiet"), CASES, ids=[case[0] for case in CASES])
def test_alert_fires_when_it_should_and_only_then(tmp_path, alert, series, firing, quiet):
    count = f'count(ALERTS{{alertname="{alert}", alertstate="firing"}}) or vector(0)'
    checks = [
        {
            "expr": count,
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": "{}", "value": int(minute in firing)}],
        }
        for minute in (*firing, *quiet)
    ]
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    assert "SUCCESS" in call("promtool", "test", "rules", tmp_path / "test.yaml").stdout


def test_chart_ships_the_same_rules_a_monitor_and_a_dashboard_whose_queries_parse(tmp_path):
    switches = [f"--set=monitoring.{name}=true" for name in ("serviceMonitor", "prometheusRule", "dashboard")]
    made = {
        obj["kind"]: obj
        for obj in yaml.safe_load_all(call("helm", "template", CHART, *switches).stdout)
        if obj
    }
    assert made["PrometheusRule"]["spec"] == yaml.safe_load(RULES.read_text())
    assert (
        made["ServiceMonitor"]["spec"]["selector"]["matchLabels"].items()
        <= made["Service"]["metadata"]["labels"].items()
    )
    panels = json.loads(made["ConfigMap"]["data"]["grpo-runs.json"])["panels"]
    rules = [{"record": f"panel{panel['id']}", "expr": panel["targets"][0]["expr"]} for panel in panels]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(panels)} rules found" in call("promtool", "check", "rules", tmp_path / "panels.yaml").stdout


@contextlib.contextmanager
def prometheus(folder):
    """Scrapes the operator's replicas every second. Gives a function that runs a query."""
    addresses = kubectl("-n", SYSTEM, "get", "pods", "-ojsonpath={.items[*].status.podIP}").stdout.split()
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "operator", "static_configs": [{"targets": [f"{a}:8080" for a in addresses]}]}
        ],
    }
    (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"

    def query(expression):
        with urllib.request.urlopen(
            f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        ) as reply:
            return json.load(reply)["data"]["result"]

    def is_scraping():
        with contextlib.suppress(OSError):
            return query("grpo_operator_leader == 1")

    flags = {
        "config.file": folder / "prometheus.yaml",
        "storage.tsdb.path": folder / "tsdb",
        "web.listen-address": address,
    }
    with subprocess.Popen(
        ["prometheus", *(f"--{k}={v}" for k, v in flags.items())], stderr=subprocess.DEVNULL
    ) as server:
        try:
            eventually(is_scraping)
            yield query
        finally:
            server.terminate()


SLOW = """
import time, torch

def slow_down(module, inputs):
    if isinstance(module, torch.nn.Embedding) and not torch.is_grad_enabled():
        time.sleep(1)

torch.nn.modules.module.register_module_forward_pre_hook(slow_down)
"""


@pytest.mark.acceptance
def test_frozen_rank_fires_the_alert_until_the_run_has_restarted_and_a_slow_run_fires_nothing(team, tmp_path):
    stalls, held = {"afterSeconds": 15}, gate.hold(team.volume, 2)
    frozen = team.manifest(
        workers={"nodes": 2}, rewards=[gate.REWARD], stalls=stalls, restarts={"limit": 1, "backoffSeconds": 0}
    )
    # At a second for each token, its one generation takes three times as long as a stall.
    slow = team.manifest(
        "slow",
        python_path=[f"{gate.MOUNTS}/slow"],
        rewards=[gate.REWARD | {"configMap": "slow"}],
        rollout={"maxCompletionTokens": 45},
        training={"maxSteps": 1},
        stalls=stalls,
    )
    with prometheus(tmp_path) as query:
        team.apply(gate.CONFIG_MAP, frozen)
        gate.until_reached(held)
        team.signal(1, signal.SIGSTOP)
        held.unlink()
        team.add_volume()
        team.apply(gate.config_map(SLOW, "slow"), slow)

        alerts = f'ALERTS{{namespace="{team.name}", alertstate="firing"}}'
        (alert,) = eventually(lambda: query(alerts))
        assert (alert["metric"]["alertname"], alert["metric"]["run"]) == ("GRPORunStalled", "tiny")
        status = team.until_phase("Succeeded")
        eventually(lambda: not query(alerts))
        last = status["lastInterruption"]
        assert (last["reason"], last["rank"], status["attempt"]["number"]) == ("Stalled", 1, 2)
        stacks = [
            (team.run_dir(status) / f"logs/attempt-1/stacks/rank-{rank}.txt").read_text() for rank in (0, 1)
        ]
        assert ("in gather" in stacks[0], "most recent call first" in stacks[1]) == (True, True)
        assert "Stalled" in {event["reason"] for event in team.get("events")}

        status = team.until_phase("Succeeded", "slow")
        assert (status["progress"]["seconds"]["generating"] > 30, condition(status, "Stalled")) == (True, {})
        assert not query(f'max_over_time(ALERTS{{namespace="{team.name}", run="slow"}}[1h])')
        assert query(f'grpo_run_step{{namespace="{team.name}"}}')
        team.kubectl("delete", "grpo", "--all")
        eventually(lambda: not query(f'{{__name__=~"grpo_run_.+", namespace="{team.name}"}}'))
