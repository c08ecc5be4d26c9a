"""Plays episodes with tools, under Qwen's chat template, with a policy that follows a script."""

import pytest

from episodes.players import Script, play_jobs
from grpo_api.service_keys import read_keys
from grpo_trainer.data.prompts import select_prompts
from grpo_trainer.data.rows import load_rows
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows.playing import player_of
from support.families import tokenizer_of
from support.router import TOKEN, running_router
from tools.inputs import FAMILY, tool_spec


@pytest.fixture(scope="package")
def router():
    with running_router() as running:
        yield running


@pytest.fixture
def play(tmp_path):
    """A reply is text, or a function of the prompt. The last is repeated."""

    def played(tools, *replies, url=None, family=FAMILY, tries=1, patience=0, env=None, **spec):
        tokenizer, parsed, left = tokenizer_of(family), tool_spec(tmp_path, tools, **spec), iter(replies)

        def reply(prompt):
            chosen = next(left, replies[-1])
            return chosen(prompt) if callable(chosen) else chosen

        prompts = select_prompts(load_rows(parsed.dataset), parsed, tokenizer)
        context = GradingContext(
            parsed.rollout.max_completion_tokens,
            url,
            TOKEN,
            max_wait_seconds=patience,
            retry_seconds=0.01,
            service_keys=read_keys(parsed.service_keys, env or {}),
        )
        with player_of(parsed, Chat(tokenizer, None), context, None) as player:
            (episode,) = play_jobs([player.job(prompts, 0)], Script(tokenizer, reply), tries=tries)
        return episode

    return played


@pytest.fixture(scope="package")
def _server():
    from tools.mcp_server import running_server

    with running_server() as gate:
        yield gate


@pytest.fixture
def server(_server):
    yield _server
    _server.token, _server.status, _server.times, _server.is_frozen = None, None, float("inf"), False
