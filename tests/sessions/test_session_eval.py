"""`grpo eval` of an environment that opens sessions."""

import json
import os

import pytest
from typer.testing import CliRunner

from grpo_api.benchmarks import Benchmark
from grpo_api.errors import InputError
from grpo_cli.evaluate_language import Engine, prepared
from grpo_cli.main import app
from grpo_trainer.environments import Transition
from grpo_trainer.sessions import open_blocking_session
from support.router import need_jail
from support.tiny_model import write_tiny_model

URL, ELSEWHERE = "GRPO_SANDBOX_URL", "http://127.0.0.1:9"
OWN = {"name": "custom", "factory": f"{__name__}:Echo"}


class Echo:
    instruction, actions = "Say a word.", None

    def reset(self, seed):
        return "Go."

    def step(self, action):
        with open_blocking_session(max_wait_seconds=0) as session:
            is_echoed = session.run(f"echo {action}").output == f"{action}\n"
        return Transition("Done.", reward=is_echoed, is_over=True, is_success=is_echoed)


def router_in(game, option=None):
    benchmark = Benchmark(name="environment", environment={"mix": [game]})
    with prepared([benchmark], {"name": "some/model"}, Engine.TRANSFORMERS, None, option):
        return os.environ.get(URL)


@pytest.mark.acceptance
def test_eval_starts_a_router_for_an_environments_sessions(tmp_path):
    need_jail()
    model = write_tiny_model(tmp_path / "model", [f"<answer>word{n}</answer>" for n in range(300)])
    environment = json.dumps({"mix": [OWN], "think": False, "maxTurns": 1, "maxPromptTokens": 1024})
    options = ["--environment", environment, "--limit", "4", "--max-completion-tokens", "1", "--json"]
    done = CliRunner().invoke(
        app, ["eval", str(model), "-b", "environment", *options], catch_exceptions=False
    )
    assert json.loads(done.stdout)["score"] == 1
    assert URL not in os.environ


def test_a_router_that_is_named_reaches_the_environment(monkeypatch):
    assert (router_in(OWN, ELSEWHERE), os.environ.get(URL)) == (ELSEWHERE, None)
    monkeypatch.setenv(URL, "http://127.0.0.1:7")
    assert (router_in(OWN, ELSEWHERE), router_in(OWN)) == (ELSEWHERE, "http://127.0.0.1:7")


def test_a_built_in_puzzle_gets_no_router():
    assert router_in({"name": "sokoban"}) is None
    with pytest.raises(InputError, match="--router: nothing here runs code"):
        router_in({"name": "sokoban"}, ELSEWHERE)


def test_an_environment_is_still_played_where_no_router_starts(tmp_path, monkeypatch, capsys):
    (tmp_path / "aiohttp.py").write_text("raise ImportError('aiohttp is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert router_in(OWN) is None
    assert "can open no sandbox session" in capsys.readouterr().err
