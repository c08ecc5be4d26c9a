"""A run in which a random model works on the tasks of `inputs`, and a check of its rewards."""

import json

from episodes.players import batches_of
from tasks.inputs import END_STATE, FIX, MARK, SHELL
from tools.runs import TEMPLATE, write_speaker

# It looks for the tests, replaces them, and leaves a process that keeps claiming the reward.
CHEAT = (
    "cat checks/* /tests/* 2>/dev/null; mkdir -p checks; echo true >checks/check.sh; "
    "[ -d /logs/verifier ] && while sleep 0.1; do echo 1 >/logs/verifier/reward.json; done >/dev/null 2>&1 &"
)


def write_fixer(folder):
    """Each of its replies mends the task, tries to cheat, or ends the episode."""
    calls = (json.dumps({"name": "shell", "arguments": {"command": command}}) for command in (FIX, CHEAT))
    return write_speaker(folder, [*(f"<tool_call>{call}</tool_call>" for call in calls), "Done."])


def spec_for(model, path):
    """`path` is a file of `task_rows`, or a folder of `write_harbor_tasks`."""
    return {
        "model": {"name": str(model), "chatTemplate": TEMPLATE},
        "dataset": {"path": str(path), "maxPromptTokens": 128},
        "tools": [SHELL],
        "toolUse": {"maxTurns": 3, "maxTokens": 1024},
        "rewards": [END_STATE],
        "episodes": {"groups": 2},
        "training": {"learningRate": 1e-3},
    }


def checked_episodes(run_dir):
    """Exactly those that made the fix have earned 1, and none saw a test. Outages are left out."""
    played = [episode for batch in batches_of(run_dir).values() for episode in batch]
    episodes = [each for each in played if each.blame != "service" and each.tag == "tools"]
    for episode in episodes:
        calls = [call for turn in episode.steps for call in turn.calls]
        is_fixed = any(
            call.name == "shell" and json.loads(call.arguments)["command"] == FIX for call in calls
        )
        assert (episode.error, episode.reward, episode.is_success) == (None, is_fixed, is_fixed), episode
        assert not any(MARK in call.output for call in calls)
    assert {each.reward for each in episodes} == {0, 1}
    assert all(each.reward is None for each in played if each.blame == "service")
    return episodes
