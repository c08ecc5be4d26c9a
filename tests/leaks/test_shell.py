"""Which of the shell's secrets each process of `grpo run` gets."""

import json

import pytest

from grpo_api.status import Status
from grpo_operator.local.node import Node
from grpo_operator.plan import first_objects
from grpo_operator.resources import jobs, preflight
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task
from support.judge_standin import judge_at
from support.local import eventually
from support.runs import make_run

URL = "http://127.0.0.1:9/v1"
OF_TRAINING = {"JUDGE_API_KEY", "MCP_SEARCH_SECRET", "MINE"}
SECRETS = {*OF_TRAINING, "JUDGE_API_KEY_2", "MCP_OTHER_SECRET", "HF_TOKEN", "WANDB_API_KEY", "E2B_API_KEY"}


def owners(run):
    first = {each["kind"]: each for each in first_objects(run, "Job", Settings())}
    benchmark = jobs.objects(run, Status(), Task("bench", 0, 0), "job", Settings(), is_on_one_node=False)
    return {
        "trainer": first["Job"],
        "router": first["Deployment"],
        "benchmark": benchmark[-1],
        "hub": preflight.job_objects(run, "hub", "job", Settings(), ())[-1],
    }


@pytest.mark.parametrize(
    ("owner", "evaluation", "expected"),
    [
        ("trainer", {}, {*OF_TRAINING, "HF_TOKEN", "WANDB_API_KEY"}),
        ("router", {}, set()),
        ("hub", {}, {"HF_TOKEN"}),
        ("benchmark", {}, {"JUDGE_API_KEY_2", "MINE", "HF_TOKEN"}),
        (
            "benchmark",
            {"envFrom": [{"secretRef": {"name": "any"}}]},
            SECRETS - {"WANDB_API_KEY", "E2B_API_KEY"},
        ),
    ],
)
def test_process_gets_only_the_secrets_of_its_pod(owner, evaluation, expected, tmp_path):
    run = make_run(
        rewards=[judge_at(URL, secretName="cheap")],
        tools=[{"name": "shell"}, {"name": "mcp", "url": URL, "secretName": "search"}],
        workers={"env": [{"name": "MINE", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "key"}}}]},
        benchmarks=[{"name": "custom", "path": "a.jsonl", "reward": judge_at(URL, secretName="strong")}],
        evaluation=evaluation,
    )
    chosen, seen = owners(run)[owner], tmp_path / "seen.json"
    chosen["metadata"]["uid"] = "1"
    program = f"import json, os; json.dump(list(os.environ), open({str(seen)!r}, 'w'))"
    chosen["spec"]["template"]["spec"]["containers"][0]["command"] = ["python", "-c", program]
    shell = dict.fromkeys([*SECRETS, "EDITOR"], "something")
    with (tmp_path / "lock").open("w") as lock:
        node = Node(run, tmp_path, tmp_path, tmp_path, shell, lock.fileno())
        pod = node.start_router(chosen, {}) if owner == "router" else node.start_job(chosen, {})[0]
        eventually(lambda: pod.main.ended, pause=0.01)
    assert set(json.loads(seen.read_text())) & set(shell) == {*expected, "EDITOR"}
