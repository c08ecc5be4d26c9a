"""Whole episodes on tasks, their traces, and preflight."""

import pytest

from episodes.players import Script, play_jobs
from grpo_cli.traces import traces as print_traces
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.prompts import load_prompts
from grpo_trainer.episodes import traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.workflows.playing import player_of
from support.families import tokenizer_of, trl_template
from support.router import TOKEN
from support.runs import rows_file
from tasks.inputs import END_STATE, FIX, SHELL, task_row, write_harbor_task
from tools.inputs import FAMILY, call, tool_spec

pytestmark = pytest.mark.slow
FIXING = (call("shell", command=FIX), "Done.")
INSTALLING = {
    "workdir": "repo",
    "tests": {"command": "[ -e ~/installed ]", "session": "Both"},
    "solution": {"command": "touch ~/installed"},
}


def spec_of(folder, rows, **spec):
    least = {"dataset": {"path": rows_file(folder, rows, "tasks.jsonl")}, "rewards": [END_STATE]}
    return tool_spec(folder, None if "workflow" in spec else [SHELL], **least | spec)


@pytest.fixture
def play(tmp_path, router):
    def played(row, *replies, limits=None, **spec):
        tokenizer, parsed, left = tokenizer_of(FAMILY), spec_of(tmp_path, [row], **spec), iter(replies)
        context = GradingContext(1000, router.url, TOKEN, max_wait_seconds=0)
        with player_of(parsed, Chat(tokenizer, None), context, None) as player:
            job, script = (
                player.job(load_prompts(parsed, tokenizer), 0),
                Script(tokenizer, lambda _: next(left)),
            )
            (episode,) = play_jobs([job], script, tries=1, **limits or {})
        return episode

    return played


def test_it_sums_with_other_rewards_decides_success_and_shows_in_traces(play, tmp_path, capsys):
    rewards = [{"name": "format", "pattern": "Done[.]", "weight": 0.5}, END_STATE | {"weight": 2}]
    row = task_row(tests={"command": "echo 1 check; sh checks/check.sh"})
    episodes = [play(row, *replies, rewards=rewards) for replies in (FIXING, ["Done."])]
    assert [(e.reward, e.is_success, e.metrics["rewards/end_state"]) for e in episodes] == [
        (2.5, True, 1),
        (0.5, False, 0),
    ]
    assert episodes[0].transcript()[1].endswith("[tests] 1. The exit status was 0.\n1 check")
    traces.keep(tmp_path, 1, episodes, newest=1)
    print_traces(tmp_path)
    assert "--- tests: 0. The exit status was 1.\n1 check" in capsys.readouterr().out


def test_a_broken_task_gives_no_reward_and_asks_the_model_nothing(play):
    episode = play(task_row(setup="exit 3"))
    assert (episode.reward, episode.blame, episode.steps) == (None, "task", [])
    assert "setup failed with status 3" in episode.error


@pytest.mark.acceptance
def test_set_up_and_tests_take_none_of_the_episodes_time(play):
    row = task_row(setup="sleep 4", tests={"command": "sleep 4; sh checks/check.sh", "session": "Same"})
    episode = play(row, *FIXING, limits={"timeout_seconds": 3})
    assert (episode.reward, episode.metrics["setup_seconds"] > 3, episode.metrics["test_seconds"] > 3) == (
        1,
        True,
        True,
    )


def test_a_workflow_of_ones_own_gets_the_task_and_its_grade(play):
    right, early = (
        play(task_row(), FIX, workflow={"name": "custom", "function": f"tasks.own:{name}"})
        for name in ("one_command", "grades_too_early")
    )
    assert (right.reward, right.end_state.value, early.reward) == (1, 1, None)
    assert "after the block of task.workspace" in early.error


def test_the_columns_are_read_only_for_that_reward_and_an_image_needs_pods(tmp_path):
    rows, tokenizer = [task_row("tools:1"), task_row(files=7)], tokenizer_of(FAMILY)
    assert len(load_prompts(spec_of(tmp_path, rows, rewards=[{"name": "format"}]), tokenizer).kept) == 2
    with pytest.raises(RunFailure, match=r"line 1 needs the image tools:1.* Set spec\.sandbox\.pods"):
        load_prompts(spec_of(tmp_path, rows), tokenizer)
    prompts = load_prompts(spec_of(tmp_path, rows, sandbox={"pods": {}}), tokenizer)
    assert (list(prompts.kept), "line 2 is no usable task: files: " in str(prompts.bad)) == ([0], True)


@pytest.fixture
def check(tmp_path, tiny_model, router):
    def checked(rows, **spec):
        model = {"name": str(tiny_model), "chatTemplate": trl_template(FAMILY)}
        here = Surroundings(sandbox_url=router.url, sandbox_token=TOKEN, has_pods=False)
        return inspect(spec_of(tmp_path, rows, model=model, **spec), here, Memo())

    return checked


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("rows", "level", "reason", "said"),
    [
        ([task_row(), task_row(solution=None)], "Passed", "Passed", "2 tasks were played"),
        ([task_row(setup=FIX)], "Error", "AlreadySolved", "line 1: It passes before anything is done"),
        ([task_row(), task_row(setup=FIX)], "Warning", "AlreadySolved", "line 2"),
        ([task_row(solution={"command": "mend"})], "Error", "SolutionFails", "mend: command not found"),
        ([task_row(tests={"command": "uvx pytest"})], "Error", "SolutionFails", "pods.network: Internet"),
        ([task_row(**INSTALLING)], "Error", "TaskBroken", "passes only in the session where it ran"),
        ([task_row(setup="exit 3")], "Error", "TaskBroken", "status 3"),
        ([task_row(solution=None, tests={"reward_file": "r"})], "Warning", "NoVerdict", "wrote no r"),
    ],
)
def test_preflight_plays_tasks_untouched_and_solved(check, rows, level, reason, said):
    checks = check(rows)
    (found,) = (each for each in checks if each.name == "tasks")
    assert (found.level, found.reason, said in found.message) == (level, reason, True), found
    assert [each.level for each in checks if each.name == "tools"] == ["Passed"] * (reason != "TaskBroken")


@pytest.mark.acceptance
def test_preflight_names_unusable_harbor_tasks_and_leaves_pods_to_the_cluster(check, tmp_path):
    write_harbor_task(tmp_path / "harbor/built")
    write_harbor_task(tmp_path / "harbor/unbuilt", None)
    found = {
        each.reason: each.message
        for each in check([], dataset={"path": str(tmp_path / "harbor")}, sandbox={"pods": {}})
    }
    assert "harbor/unbuilt is no usable task: it has no prebuilt image" in found["BadRows"]
    assert "they need pods" in found["NotChecked"]
