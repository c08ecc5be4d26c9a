"""Plays workflows with OpenAI's own client, and a policy that follows a script."""

from dataclasses import replace
from functools import partial

import pytest

from episodes.players import Script, play_jobs
from grpo_trainer.data.prompts import select_prompts
from grpo_trainer.data.rows import load_rows
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows.playing import player_of
from rewards.harness import TOKEN
from support.runs import make_spec, rows_file
from workflows.inputs import OWN


@pytest.fixture
def play(tokenizer, tmp_path):
    def played(
        workflow,
        reply=lambda _: "Yes",
        rows=({"prompt": "Hi"},),
        rewards=None,
        url=None,
        share=0.1,
        concurrency=None,
        tokenizer=tokenizer,
        tokens=None,
        **limits,
    ):
        dataset = {"path": rows_file(tmp_path, rows), "maxPromptTokens": tokens or 400}
        named = (OWN if callable(workflow) else workflow) | {"concurrency": concurrency}
        spec = make_spec(dataset=dataset, workflow=named, rewards=rewards, episodes={"groups": 1})
        prompts, script = select_prompts(load_rows(spec.dataset), spec, tokenizer), Script(tokenizer, reply)
        context = GradingContext(tokens or 100, url, TOKEN, max_outage_share=share, retry_seconds=0.01)
        with player_of(spec, Chat(tokenizer, None), context, None) as player:
            player = replace(player, function=workflow) if callable(workflow) else player
            episodes = play_jobs(
                [player.job(prompts, at) for at in prompts.kept], script, **{"tries": 1} | limits
            )
        return episodes, script.prompts

    return played


@pytest.fixture(params=["Threads", "SharedLoop"])
def play_each_way(request, play):
    return partial(play, concurrency=request.param)
