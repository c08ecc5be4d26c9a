"""Task sets that each need a worker of their own, and workers that die."""

import json
import os
import select
import socket
import subprocess
import sys

import psutil
import pytest

from grpo_trainer.core.errors import RunFailure
from support.judge_standin import KEY, running_judge, says
from support.router import running_router, wait_until
from support.runs import ROOT
from task_sets.players import call, needs_verifiers, outcomes, playing, tokens_of, workflow_of
from workflows.inputs import trained_tokens

pytestmark = [pytest.mark.acceptance, needs_verifiers]

TOOLS = {"taskset": {"tools": {}}}


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_shared_tool_server_keeps_a_state_for_each_episode_and_the_model_gets_no_shell():
    replies = [call("add", amount=2), call("add", amount="many"), call("add", amount=4), "pay 0"]
    with playing(workflow_of("orders", TOOLS)) as play:
        (episode, other), prompts = play(replies, [call("add", amount=1), "pay 0"])
    assert (trained_tokens(episode), episode.reward, other.reward) == ([tokens_of(replies)], 3, 0.5)
    assert [text in prompts[-1] for text in ("valid integer", "The total is 6.", "bash")] == [
        True,
        True,
        False,
    ]


def test_environment_plays_the_user_and_its_hooks_guard_an_episodes_own_tools():
    replies = ["3", call("hints_reveal"), call("hints_parity"), "5", "7"]
    with playing(workflow_of("guessing-game"), sandbox=None) as play:
        (episode,), prompts = play(replies)
    assert (episode.error, episode.reward, episode.trajectories[0].role) == (None, 1, "player")
    assert trained_tokens(episode) == [tokens_of(replies)]
    assert [prompts[-1].count(text) for text in ("Play.", "Wrong.", "Not allowed.", "\nodd")] == [1, 2, 1, 1]


def test_attempts_that_are_compared_are_trajectories_and_one_can_fail_alone():
    with playing(workflow_of("orders", {"id": "best-of-n", "n": 3})) as play:
        (episode,), _ = play(["pay 2", "pay prose", "pay 1"])
    assert [(each.reward, each.flaw) for each in episode.trajectories] == [
        (2, None),
        (0, "failed"),
        (1, None),
    ]
    assert (episode.error, episode.metrics["pass_at_n"]) == (None, 1)


def test_agent_that_is_not_trainable_gets_no_reward():
    with playing(workflow_of("letters", {"id": "user-sim"}, split="[:1]")) as play:
        (episode,), _ = play(["Help me.", "Gladly.", "###DONE###"])
    assert [(each.role, each.reward) for each in episode.trajectories] == [("user", None), ("assistant", 1)]


def test_bash_harness_works_in_a_session_whose_loss_is_no_reward(tmp_path):
    workflow = workflow_of("orders", {"agent": {"harness": {"id": "bash"}}})
    replies = [
        call("bash", command=f"echo 1 >number; touch {tmp_path}/outside"),
        "run cat number",
    ]
    with running_router() as router, playing(workflow, router.url) as play:
        episodes, prompts = play(replies)
        assert (outcomes(episodes), list(tmp_path.iterdir())) == ([(None, 1)], [])
        assert "Permission denied" in prompts[-1]
        wait_until(lambda: router.metric("sessions") == 0)
        router.process.kill()
        assert outcomes(play(replies)[0]) == [("service", None)]


def test_unconfined_commands_need_no_sandbox(tmp_path):
    (tmp_path / "number").write_text("5")
    with playing(workflow_of("orders", unconfined=True), sandbox=None) as play:
        assert outcomes(play([f"run cat {tmp_path}/number"])[0]) == [(None, 5)]


def test_worker_that_is_killed_gives_no_reward_and_is_replaced(tmp_path):
    with playing(workflow_of("orders")) as play:
        assert outcomes(play([f"kill-once {tmp_path}/first"])[0]) == [("service", None)]
        episodes, prompts = play([f"kill-once {tmp_path}/second"], ["pay 2"], tries=3)
    assert (outcomes(episodes), episodes[0].tries, len(prompts)) == ([(None, 1), (None, 2)], 2, 2)


@pytest.mark.parametrize(
    ("options", "reply"),
    [(None, "crash"), (None, "freeze"), *((TOOLS, call("add", amount=n)) for n in (13, 14))],
    ids=["crash", "freeze", "tool exits", "tool hangs"],
)
def test_reply_that_ends_the_worker_counts_as_wrong_and_spares_the_others(options, reply):
    with playing(workflow_of("orders", options), episodes={"groups": 1, "timeoutSeconds": 10}) as play:
        episodes, _ = play(["pay 2"], [reply], ["pay 3"], tries=2)
    assert outcomes(episodes) == [(None, 2), ("model", 0), (None, 3)]


def test_reward_that_loops_is_interrupted_and_takes_none_of_the_others_time():
    with playing(workflow_of("orders"), episodes={"groups": 1, "timeoutSeconds": 30}) as play:
        episodes, _ = play(["spin"], ["pay 2"], timeout_seconds=10)
    assert outcomes(episodes) == [("model", 0), (None, 2)]
    assert "kept the worker's event loop" in episodes[0].error


def test_remote_tool_server_that_is_away_gives_no_reward():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        tools = {"url": f"http://127.0.0.1:{unused.getsockname()[1]}/mcp"}
        with playing(workflow_of("orders", {"taskset": {"tools": tools}})) as play:
            assert outcomes(play(["pay 1"])[0]) == [("service", None)]


def test_judge_gets_its_key_and_nothing_else_leaves_the_worker(monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as proxy,
        running_judge(lambda _: says("yes"), key=KEY) as judge,
    ):
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        monkeypatch.setenv("MY_KEY", KEY)
        own = {"id": "reference", "answer_field": "prompt", "base_url": judge.url, "api_key_var": "MY_KEY"}
        options = {"taskset": {"task": {"judges": [own]}}}
        with playing(workflow_of("letters", options, split="[:1]", passEnv=["MY_KEY"])) as play:
            assert outcomes(play(["Hello"])[0]) == [(None, 2)]
            judge.is_down = True
            assert outcomes(play(["Hello"])[0]) == [("service", None)]
        assert select.select([proxy], [], [], 0)[0] == []


def test_judge_that_never_answers_is_an_outage():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        own = {"id": "reference", "answer_field": "prompt", "base_url": url, "api_key_var": "NONE"}
        workflow = workflow_of("letters", {"taskset": {"task": {"judges": [own]}}}, split="[:1]")
        with playing(workflow, episodes={"groups": 1, "timeoutSeconds": 10}) as play:
            assert outcomes(play(["Hello"], timeout_seconds=30)[0]) == [("service", None)]


def test_worker_and_its_tool_server_die_with_the_trainer(tmp_path):
    code = (
        "import sys; from task_sets.players import *\n"
        f"with playing(workflow_of('orders', {TOOLS})) as play:\n"
        f"    play(['dump {tmp_path}/dump']); print('ready', flush=True); play(['freeze'])"
    )
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    with subprocess.Popen(
        [sys.executable, "-c", code], env=env, stdout=subprocess.PIPE, text=True
    ) as trainer:
        try:
            assert "ready\n" in trainer.stdout
            worker = psutil.Process(json.loads((tmp_path / "dump").read_text())["pid"])
            pids = [worker.pid, *(each.pid for each in worker.children())]
        finally:
            trainer.kill()
    assert len(pids) == 2
    wait_until(lambda: all(map(is_gone, pids)))


def test_model_that_would_not_see_the_tools_is_not_trained(tokenizer):
    with playing(workflow_of("orders", TOOLS), tokenizer=tokenizer) as play:
        (episode,), _ = play(["pay 1"])
    assert (episode.blame, "chat template does not show them" in episode.error) == ("task", True)


_JUDGED = {"taskset": {"task": {"judges": [{"id": "reference"}]}}}


@pytest.mark.parametrize(
    ("workflow", "said"),
    [
        (workflow_of("missing"), "taskset.id: missing cannot be imported: No module named 'missing'"),
        (workflow_of("json"), "must be written for `verifiers.v1`"),
        (workflow_of("orders", {"taskset": {"size": 1}}), "options.taskset.size: Extra inputs.* tools"),
        (workflow_of("orders", split="test"), "split: orders has no setting named split"),
        (workflow_of("orders", split="[99:]"), "split: orders has no task from position 99 on"),
        (workflow_of("letters"), "split: letters never runs out"),
        (workflow_of("orders"), "spec.sandbox.sessions: the task set orders runs commands"),
        (workflow_of("letters", {"taskset": {"image": "a:1"}}, split="[:1]"), "spec.sandbox.pods"),
        (
            workflow_of("orders", {"agent": {"runtime": {"type": "subprocess"}}}),
            "agent.runtime cannot be set",
        ),
        (workflow_of("orders", {"agent": {"harness": {"id": "codex"}}}), "agent.harness: codex needs"),
        (workflow_of("orders", {"agent": {"model": "other"}}), "agent is played by other"),
        (workflow_of("orders", _JUDGED), "options.taskset.task.judges.0.base_url is not set"),
        (
            workflow_of("guessing-game", {"taskset": {"task": {"hints": {"colocated": True}}}}),
            "tools of Hints",
        ),
    ],
)
def test_what_is_unsafe_or_cannot_work_is_refused(workflow, said, tokenizer):
    with pytest.raises(RunFailure, match=said), playing(workflow, tokenizer=tokenizer, sandbox=None):
        pass
