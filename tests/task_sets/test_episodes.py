"""Episodes of a real task set. They share one worker, since importing `verifiers` takes seconds."""

import json
import socket

import pytest

from support.router import running_router, wait_until
from task_sets.players import call, needs_verifiers, outcomes, playing, tokens_of, workflow_of
from workflows.inputs import trained_tokens

pytestmark = [pytest.mark.slow, needs_verifiers, pytest.mark.xdist_group("task-set")]


@pytest.fixture(scope="module")
def play():
    options = {"agent": {"max_turns": 3, "harness": {"id": "bash"}}}
    workflow = workflow_of("orders", options, passEnv=["MY_KEY"])
    with pytest.MonkeyPatch.context() as patch, running_router() as router:
        for name in ("MY_KEY", "HF_TOKEN", "GRPO_SANDBOX_TOKEN", "PRIME_API_KEY"):
            patch.setenv(name, "made-up")
        with playing(workflow, router.url) as played:
            yield played


def test_single_turn_earns_the_weighted_rewards_and_reports_each(play):
    (right, wrong), prompts = play(["pay 1"], ["pay 0.25"])
    assert [(each.reward, each.is_success, each.ending) for each in (right, wrong)] == [
        (1, True, "Done"),
        (0.25, False, "Done"),
    ]
    assert wrong.metrics == {"rewards/obeyed": 0.25, "rewards/total": 0, "task_steps": 1}
    assert (wrong.task, "Obey." in prompts[0]) == ("orders, task 1", True)


def test_turns_with_tools_are_one_sequence_of_the_sampled_tokens(play):
    replies = [
        call("bash", command="echo 1 >n"),
        call("edit", path="n", old_str="1", new_str="4"),
        "run cat n",
    ]
    (episode,), prompts = play(replies)
    assert (trained_tokens(episode), episode.reward) == ([tokens_of(replies)], 4)
    assert "Edited n" in prompts[-1]


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        (call("bash", command=5), "give the command as text"),
        (call("edit", path="missing", old_str="1", new_str="4"), "No such file"),
        (call("search", query="a"), "unknown tool"),
        ('<tool_call>\n{"name": "bash", "arguments": {"command": "\\ud800"}}\n</tool_call>', ""),
    ],
)
def test_bad_call_costs_no_episode(reply, said, play):
    episodes, prompts = play([reply, "pay 1"])
    assert (outcomes(episodes), said in prompts[-1]) == ([(None, 1)], True)


def test_episode_that_meets_a_limit_is_scored_as_it_is(play):
    episodes, _ = play([call("bash", command=":")] * 3, [call("bash", command="seq 3000")])
    assert [(each.ending, each.blame, each.reward) for each in episodes] == [
        ("MaxTurns", None, 1),
        ("PromptTooLong", None, 1),
    ]


def test_reply_that_breaks_the_task_sets_code_counts_as_wrong(play):
    posing = "raise x\nopenai.APIConnectionError: Connection error."
    replies = [posing, "pay nan", "pay prose", "exit", "break the hook", "judge"]
    episodes, _ = play(*([reply] for reply in replies))
    assert outcomes(episodes) == [("model", 0)] * len(replies)
    assert "hosted default is off" in episodes[-1].error


def test_service_that_is_away_gives_no_reward(play):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        episodes, _ = play([f"ask http://127.0.0.1:{unused.getsockname()[1]}"])
    assert outcomes(episodes) == [("service", None)]


def test_commands_run_in_a_session_of_the_episodes_own(play, tmp_path):
    (secret := tmp_path / "secret").write_text("5")
    episodes, _ = play(
        ["run echo ${#GIVEN}; echo 2 >&2; exit 1"],
        [f"run cat {secret} 2>/dev/null || echo 0"],
        ["script it's $(four)"],
    )
    assert outcomes(episodes) == [(None, 123), (None, 0), (None, 12)]


def test_episode_that_times_out_is_cancelled_in_the_worker(play, tmp_path):
    (episode,), _ = play([f"wait {tmp_path}/cancelled"], timeout_seconds=2)
    assert (episode.ending, episode.reward or 0) == ("TimedOut", 0)
    if episode.steps:
        wait_until((tmp_path / "cancelled").exists)


def test_worker_gets_only_the_secrets_that_are_named(play, tmp_path):
    play([f"dump {tmp_path}/dump"])
    env = json.loads((tmp_path / "dump").read_text())["env"]
    assert [name for name, value in env.items() if value == "made-up"] == ["MY_KEY"]
    assert env["PRIME_INFERENCE_URL"].startswith("http://127.0.0.1:")
