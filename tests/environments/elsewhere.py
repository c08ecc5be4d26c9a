"""What the tests of Reasoning Gym and of OpenEnv share."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest

from episodes.players import Script, play_jobs
from grpo_api.environments import Environment
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.episodes.chat import Chat
from support.runs import ROOT

OPENENV_PYTHON = ROOT / ".venv-openenv/bin/python"
OPENENV_TOKEN = "token-of-the-openenv-server"


@contextlib.contextmanager
def openenv_server(port=0):
    """Gives the address under which the environments of openenv_server.py lie."""
    if not OPENENV_PYTHON.exists():
        pytest.skip("needs `make install-openenv`")
    command = [OPENENV_PYTHON, Path(__file__).with_name("openenv_server.py"), str(port), OPENENV_TOKEN]
    quiet = os.environ | {"FASTMCP_CHECK_FOR_UPDATES": "off", "FASTMCP_LOG_ENABLED": "false"}
    with subprocess.Popen(command, env=quiet, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def play(tokenizer, services, game, *answers, tries=1, **rules):
    """Plays the puzzle of seed 0 with these answers. Gives the episode and its prompts."""
    left = iter(answers)
    script = Script(tokenizer, lambda _: f"{next(left)}</answer>")
    usual = {"think": False, "first_seed": 0, "max_turns": len(answers)}
    job = puzzle_job(Environment(mix=[game], **usual | rules), 0, Chat(tokenizer, None), services=services)
    (episode,) = play_jobs([job], script, tries=tries)
    return episode, script.prompts
