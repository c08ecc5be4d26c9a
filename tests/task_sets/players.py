"""Plays task sets with the real `verifiers`, in the environment that `make install-verifiers` makes."""

import contextlib
import re
from pathlib import Path

import pytest

from episodes.players import Script, play_jobs
from grpo_api.contract import Env
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows.task_sets.playing import task_set_player
from support.families import tokenizer_of, written
from support.router import TOKEN
from support.runs import ROOT, make_spec

SETS = Path(__file__).with_name("sets")
PYTHON = ROOT / ".venv-verifiers/bin/python"
FAMILY = "qwen2_5"

needs_verifiers = pytest.mark.skipif(
    not (ROOT / ".venv-verifiers/installed").exists(), reason="`make install-verifiers` has not succeeded"
)


def workflow_of(name, options=None, **taskset):
    return {"name": "verifiers", "taskset": {"id": name, "python": str(PYTHON)} | taskset, "options": options}


def spec_of(workflow, **spec):
    least = {"dataset": None, "rewards": None, "episodes": {"groups": 1}, "sandbox": {"sessions": {}}}
    return make_spec(**least | spec | {"workflow": {key: value for key, value in workflow.items() if value}})


def call(name, **arguments):
    return written(FAMILY, (name, arguments))


def tokens_of(replies):
    tokenizer = tokenizer_of(FAMILY)
    return [token for reply in replies for token in (*tokenizer.encode(reply), tokenizer.eos_token_id)]


@contextlib.contextmanager
def playing(workflow, sandbox_url=None, tokenizer=None, **spec):
    """Yields `play`. It takes a list of replies for each episode, and gives the episodes and the prompts."""
    tokenizer = tokenizer or tokenizer_of(FAMILY)
    context = GradingContext(2000, sandbox_url, TOKEN, max_wait_seconds=0)
    with contextlib.ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(Env.REWARD_PATH, str(SETS))
            opened = task_set_player(spec_of(workflow, **spec), Chat(tokenizer, None), context)
            player = stack.enter_context(opened)

        def play(*replies, **limits):
            left = [iter(each) for each in replies]

            def reply(prompt):
                number = re.search(r"Task (\d+)", prompt)
                return next(left[int(number[1]) if number else 0])

            script = Script(tokenizer, reply)
            jobs = [player.job(task) for task in range(len(replies))]
            return play_jobs(jobs, script, **{"tries": 1} | limits), script.prompts

        yield play


def outcomes(episodes):
    return [(each.blame, each.reward) for each in episodes]
