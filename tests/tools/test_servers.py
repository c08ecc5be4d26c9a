"""The tools of an MCP server, with the SDK at both ends."""

import pytest

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RunFailure
from support.families import written
from tools.inputs import FAMILY, RIGHT, answers_of, call

LOOK_UP = call("look_up", word="life")


def entry(server, **more):
    return {"name": "mcp", "url": server.url, **more}


@pytest.mark.slow
def test_results_and_errors_of_a_server_reach_the_model(play, server):
    words = [("look_up", {"word": word}) for word in ("life", "lost", "slow")]
    reply = written(FAMILY, *words, ("look_up", {}), ("draw", {}))
    episode = play([entry(server)], reply, RIGHT, toolUse={"timeoutSeconds": 1})
    outputs, errors = zip(*answers_of(episode), strict=True)
    assert errors == (None, "Failed", "TimedOut", "Failed", None)
    assert (outputs[0], outputs[4], episode.reward) == ("life means 42", "[image left out]", 1)
    assert "no such word" in outputs[1]
    assert episode.metrics["tool_calls/mcp"] == 5


def test_a_tool_that_is_not_offered_is_neither_shown_nor_run(play, server):
    seen = []
    episode = play(
        [entry(server, only=["look_up"])], lambda prompt: seen.append(prompt) or call("wipe"), RIGHT
    )
    assert ("Finds a word." in seen[0], "wipe" in seen[0]) == (True, False)
    assert (answers_of(episode)[0][1], server.wiped) == ("UnknownTool", 0)
    with pytest.raises(
        RunFailure, match=r"only: the server has no tool 'find'. Choose from draw, look_up, wipe"
    ):
        play([entry(server, only=["find"])], RIGHT)


def test_the_token_comes_from_its_secret(play, server):
    server.token, tools = "s3cr3t-of-the-library", [entry(server, secretName="my-library")]
    with pytest.raises(RunFailure, match=r"refuses the run with status 401.*spec.tools\[0\].secretName"):
        play(tools, RIGHT)
    env = {"MCP_MY_LIBRARY_SECRET": f"{server.token}\n"}
    assert answers_of(play(tools, LOOK_UP, RIGHT, env=env)) == [("life means 42", None)]


@pytest.mark.parametrize("status", [401, 429, 503])
@pytest.mark.parametrize("calls_before", [0, 1])
def test_a_server_that_goes_away_gives_no_reward(play, server, status, calls_before):
    def close_and_call(_):
        server.status = status
        return LOOK_UP

    episode = play([entry(server)], *[LOOK_UP] * calls_before, close_and_call, "Lost.")
    assert (episode.blame, episode.reward) == ("service", None)
    assert str(status) in episode.error


def test_an_episode_waits_for_a_server_that_restarts(play, server):
    def restart_and_call(_):
        server.status, server.times = 503, 6
        return LOOK_UP

    episode = play([entry(server)], restart_and_call, RIGHT, patience=None)
    assert (answers_of(episode), episode.tries, server.times) == ([("life means 42", None)], 1, 0)


@pytest.mark.parametrize("status", [403, 500, 504])
def test_an_error_that_only_the_models_call_gets_is_the_models(play, server, status):
    def call_badly(_):
        server.status, server.times = status, 1
        return LOOK_UP

    episode = play([entry(server)], LOOK_UP, call_badly, "Lost.")
    assert ([error for _, error in answers_of(episode)], episode.reward) == ([None, "Failed"], 0)


@pytest.mark.slow
def test_a_server_that_freezes_is_an_outage_and_no_slow_call(play, server):
    def freeze_and_call(_):
        server.is_frozen = True
        return LOOK_UP

    episode = play([entry(server)], LOOK_UP, freeze_and_call, "Lost.", toolUse={"timeoutSeconds": 1})
    assert (episode.blame, episode.reward) == ("service", None)


def test_a_wrong_address_is_told_from_an_outage(play, server):
    with pytest.raises(RunFailure, match=r"status 404.*ends in /mcp"):
        play([{"name": "mcp", "url": server.url.removesuffix("mcp")}], RIGHT)
    with pytest.raises(Outage, match="is down"):
        play([{"name": "mcp", "url": "http://127.0.0.1:9/mcp"}], RIGHT)
