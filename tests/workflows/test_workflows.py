"""Workflows, with OpenAI's own client against the endpoint, and a policy that follows a script."""

import asyncio
import contextlib
import json
import os
import threading
from dataclasses import replace

import numpy as np
import openai
import pytest

from episodes.own import ask
from episodes.players import Script, play_jobs, sequences_of
from grpo_trainer.core.episode import Verdict
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.prompts import select_prompts
from grpo_trainer.data.rows import load_rows
from grpo_trainer.episodes import metrics
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows import Outcome
from grpo_trainer.workflows.playing import player_of
from rewards.harness import ADD, SUMS, TOKEN, RunningRouter, closed_port, fenced, service
from support.runs import make_spec, rows_file

HI = [{"role": "user", "content": "Hi"}]
OWN = {"name": "custom", "function": "episodes.own:troubled"}
PUZZLE = {"nums": [3, 5, 2], "target": 13}


@pytest.fixture
def play(tokenizer, tmp_path):
    def played(
        workflow, reply=lambda _: "Yes", rows=({"prompt": "Hi"},), rewards=None, url=None, share=0.1, **limits
    ):
        dataset = {"path": rows_file(tmp_path, rows), "maxPromptTokens": 400}
        named = OWN if callable(workflow) else workflow
        spec = make_spec(dataset=dataset, workflow=named, rewards=rewards, episodes={"groups": 1})
        prompts, script = select_prompts(load_rows(spec.dataset), spec, tokenizer), Script(tokenizer, reply)
        context = GradingContext(100, url, TOKEN, max_outage_share=share, retry_seconds=0.01)
        with player_of(spec, Chat(tokenizer, None), context, None) as player:
            player = replace(player, function=workflow) if callable(workflow) else player
            episodes = play_jobs(
                [player.job(prompts, at) for at in prompts.kept], script, **{"tries": 1} | limits
            )
        return episodes, script.prompts

    return played


@pytest.mark.parametrize(
    ("verdict", "reward"), [("1", 1), (" 2 ", 0), ("0", 0), ("3", 0), ("-2", 0), ("one", 0)]
)
def test_judge_earns_what_its_choice_does_and_sees_no_reasoning(verdict, reward, play):
    answers = iter(["secret <answer>3+5*2</answer>", "secret <answer>3+5+2</answer>"])

    def reply(prompt):
        if "These answers" not in prompt:
            return next(answers)
        is_swapped = "1. 3+5+2" in prompt  # the solvers call at the same time
        return f"<answer>{ {'1': '2', ' 2 ': '1'}.get(verdict, verdict) if is_swapped else verdict }</answer>"

    (episode,), prompts = play({"name": "solver_judge"}, reply, [PUZZLE])
    earned = sorted((each.role, each.reward) for each in episode.trajectories)
    assert (earned, episode.is_success) == ([("judge", reward), ("solver", 0), ("solver", 1)], reward == 1)
    assert ("3, 5, 2" in prompts[0], "equals 13" in prompts[2], "secret" in prompts[2]) == (True, True, False)


def test_multi_turn_tries_again_until_right_or_out_of_turns_or_room(play):
    rows = [{"prompt": "easy"}, {"prompt": "hard"}, {"prompt": "hard" * 90}]

    def reply(prompt):
        return "yes" if "easy" in prompt and "Again" in prompt else "no"

    workflow = {"name": "multi_turn", "maxTurns": 4, "feedback": "Again, please"}
    episodes, _ = play(workflow, reply, rows, [{"name": "format", "pattern": "yes"}])
    assert [(each.ending, len(each.steps), each.reward, each.metrics) for each in episodes] == [
        ("Done", 2, 1, {"rewards/format": 1}),
        ("MaxTurns", 4, 0, {"rewards/format": 0}),
        ("PromptTooLong", 2, 0, {"rewards/format": 0}),
    ]
    assert [step.continues for step in episodes[1].steps] == [False, True, True, True]


def test_conversation_goes_on_from_the_sampled_tokens_unless_it_is_edited(play, tokenizer):
    async def flow(task):
        messages = [*HI, {"role": "assistant", "content": await ask(task, HI)}, *HI]
        await ask(task, messages)
        await ask(task, [*HI, {"role": "assistant", "content": "edited"}, *HI])
        return 1

    # The text of a reply has lost its special tokens, so tokenising it again would give other ones.
    (episode,), prompts = play(flow, lambda _: "a<unk>b")
    assert prompts[1:] == ["u:Hi\na:a<unk>b<eos>\nu:Hi\na:", "u:Hi\na:edited\nu:Hi\na:"]
    assert [(step.reply, step.continues) for step in episode.steps] == [
        ("ab", False),
        ("ab", True),
        ("ab", False),
    ]
    assert [tokenizer.decode(ids) for ids in episode.trajectories[0].prompts()] == prompts


@pytest.mark.parametrize("exempt", ["", "models.example.com"])
def test_own_client_reaches_the_endpoint_past_a_proxy(exempt, play, monkeypatch):
    async def flow(task):
        async with openai.AsyncOpenAI(base_url=task.base_url, api_key=task.api_key, max_retries=0) as client:
            await client.chat.completions.create(model="policy", messages=HI)
        return 1

    with closed_port() as proxy:
        for name, value in {"http_proxy": proxy, "no_proxy": exempt}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        (episode,), _ = play(flow)
    assert episode.reward == 1
    assert exempt in os.environ["NO_PROXY"]


def test_endpoint_is_on_loopback_and_takes_only_the_keys_of_living_episodes(play):
    keys, refused = [], []

    async def flow(task):
        assert task.base_url.startswith("http://127.0.0.1:")
        for key in ("guess", *keys):
            for call in (
                lambda c: c.chat.completions.create(model="m", messages=HI),
                lambda c: c.models.list(),
            ):
                try:
                    await call(task.client.with_options(api_key=key))
                except openai.AuthenticationError:
                    refused.append(key)
        keys.append(task.api_key)
        await ask(task, HI)
        return len((await task.client.models.list()).data)

    episodes, prompts = play(flow, rows=[{}, {"id": 1}], max_concurrent=1)
    assert ([each.reward for each in episodes], len(prompts)) == ([1, 1], 2)
    assert refused == ["guess"] * 4 + [keys[0]] * 2


def test_endpoint_serves_tools_streams_stops_and_limits(play):
    call, seen = {"name": "add", "arguments": {"a": 1}}, {}
    tools = [{"type": "function", "function": {"name": "add"}}]

    async def flow(task):
        create = task.client.chat.completions.create
        first = (await create(model="m", messages=HI, tools=tools)).choices[0]
        (wanted,) = first.message.tool_calls
        seen["call"] = (
            first.finish_reason,
            first.message.content,
            wanted.function.name,
            wanted.function.arguments,
        )
        result = {"role": "tool", "tool_call_id": wanted.id, "content": [{"type": "text", "text": "2"}]}
        chunks = await create(model="m", messages=[*HI, first.message, result], tools=tools, stream=True)
        seen["stream"] = [chunk.choices[0].delta.content async for chunk in chunks]
        seen["stop"] = await ask(task, HI, stop=["<tool", "me"], temperature=0)
        cut = await create(model="m", messages=HI, max_tokens=2)
        seen["cut"] = cut.choices[0].finish_reason, cut.usage.completion_tokens
        for options in ({"n": 2}, {"response_format": {"type": "json_object"}}, {"tool_choice": "required"}):
            with contextlib.suppress(openai.BadRequestError):
                seen["accepted"] = await ask(task, HI, **options)
        return 1

    (episode,), _ = play(
        flow, lambda p: "Done" if "t:2" in p else f"Let me. <tool_call>{json.dumps(call)}</tool_call>"
    )
    assert seen == {
        "call": ("tool_calls", "Let me.", "add", '{"a": 1}'),
        "stream": ["Done"],
        "stop": "Let ",
        "cut": ("length", 2),
    }
    assert (episode.steps[1].continues, episode.ending) == (True, "ReplyTooLong")


def test_episode_that_raises_or_hangs_costs_itself_alone_and_is_counted(play):
    troubles = ["block", "wait", "raise", "exit", "overflow", "text", "none", "fine"]
    episodes, _ = play(OWN, rows=[{"trouble": each} for each in troubles], timeout_seconds=2, tries=2)
    assert [(each.ending, each.tries, each.reward is not None) for each in episodes] == [
        ("TimedOut", 1, True),
        ("TimedOut", 1, True),
        ("Error", 2, True),
        ("Error", 2, True),
        ("PromptTooLong", 1, True),
        ("Error", 2, True),
        ("Done", 1, False),
        ("Done", 1, True),
    ]
    assert ("returned 'good'" in episodes[5].error, "maxPromptTokens is 400" in episodes[4].error) == (
        True,
        True,
    )


def test_episode_waits_out_an_outage_of_the_sandbox_while_one_that_hangs_times_out(play):
    is_back = threading.Event()

    async def flow(task):
        await ask(task, HI)
        if task.row["reply"]:
            return await task.grade(task.row["reply"])
        try:
            await asyncio.sleep(1000)
        finally:  # it started last, so the outage is longer than the others' time too
            is_back.set()

    rows = [{"verification_info": SUMS, "reply": reply} for reply in (fenced(ADD), "No code.", "")]
    rewards = [{"name": "binary_code"}, {"name": "format", "pattern": "No.*", "weight": 0.25}]
    with (
        contextlib.closing(RunningRouter()) as router,
        service(lambda _: router.port if is_back.is_set() else b"") as url,
    ):
        episodes, _ = play(flow, rows=rows, rewards=rewards, url=url, timeout_seconds=2)
    assert [(each.ending, each.reward) for each in episodes] == [
        ("Done", 1),
        ("Done", 0.25),
        ("TimedOut", 0),
    ]
    assert episodes[0].metrics == {"rewards/binary_code": 1, "rewards/format": 0}


def test_reply_that_the_sandbox_cannot_run_loses_its_other_rewards_too(play):
    rows = [{"prompt": "Add.", "verification_info": SUMS, "reply": fenced(ADD)}]
    workflow = {"name": "custom", "function": "episodes.own:programming"}
    with closed_port() as url:
        (episode,), _ = play(
            workflow, rows=rows, rewards=[{"name": "code"}, {"name": "format"}], url=url, share=1
        )
    assert (episode.ending, episode.reward) == ("Done", None)


def test_seed_of_a_task_fits_numpy(play):
    async def flow(task):
        await ask(task, HI)
        return np.random.RandomState(task.seed).rand()

    (episode,), _ = play(flow)
    assert episode.error is None


def test_no_more_episodes_run_at_once_than_allowed_and_a_slow_one_holds_none_back(play):
    running, counts, ended = set(), [], []

    async def flow(task):
        running.add(task.row["id"])
        counts.append(len(running))
        while task.row["id"] == 0 and len(ended) < 5:
            await asyncio.sleep(0.01)
        await ask(task, HI)
        running.remove(task.row["id"])
        ended.append(task.row["id"])
        return 1

    play(flow, rows=[{"id": number} for number in range(6)], max_concurrent=2, timeout_seconds=30)
    assert (max(counts), ended) == (2, [1, 2, 3, 4, 5, 0])


@pytest.mark.parametrize(
    ("workflow", "said"),
    [
        ({"function": "nowhere:flow"}, "cannot be imported: ModuleNotFoundError"),
        ({"function": "episodes.own:not_async"}, "is not an async function"),
        ({"options": {"depth": 2}}, "unexpected keyword argument 'depth'"),
    ],
)
def test_function_that_cannot_be_called_is_refused_at_the_start(workflow, said, play):
    with pytest.raises(RunFailure, match=said):
        play(OWN | workflow)


def test_tool_that_the_workflow_has_given_up_on_does_not_hold_its_episode(play):
    release = threading.Event()

    async def flow(task):
        await ask(task, HI)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(release.wait, 60), 0.1)
        return 1

    (episode,), _ = play(flow, timeout_seconds=15)
    release.set()
    assert (episode.ending, episode.reward) == ("Done", 1)


def test_call_that_ends_after_the_steps_were_rewarded_is_no_step(tokenizer):
    def rewarded_too_soon(attempt):
        trajectory = attempt.trajectory("agent")
        for reward in (1, None):
            trajectory.add(HI, attempt.sample(trajectory, [5]).result(), "").reward = reward
        trajectory.reward = 1
        return Verdict("Done")

    batch = play_jobs([Job("task", "tag", rewarded_too_soon)], Script(tokenizer, lambda _: "Yes"))
    spec = make_spec(workflow=OWN, episodes={"advantages": {"credit": "PerStep", "method": "Identity"}})
    assert [set(row.advantages) for row in sequences_of(batch, spec)] == [{1}]


def test_step_keeps_the_messages_that_it_adds_even_if_there_are_none(play, tokenizer, monkeypatch):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<eos>{% endfor %}a:"
    monkeypatch.setattr(tokenizer, "chat_template", template)
    added = [*HI, {"role": "assistant", "content": "Not the model's"}, *HI]

    async def flow(task):
        messages = HI
        for following in ([], added, []):
            messages = [*messages, {"role": "assistant", "content": await ask(task, messages)}, *following]
        return 1

    (episode,), _ = play(flow)
    assert episode.transcript() == ("Hi", "[agent] Yes\n\n[agent] Yes\n\nHi\n\n[agent] Yes")
    assert [(step.continues, step.messages) for step in episode.steps] == [
        (False, HI),
        (True, []),
        (True, added),
    ]


def test_earlier_reply_is_graded_with_its_own_tokens(play):
    async def flow(task):
        replies = [await ask(task, [{"role": "user", "content": text}]) for text in ("long", "short")]
        return {task: [await task.grade(reply) for reply in replies]}

    rewards = [{"name": "soft_overlong_punishment", "maxTokens": 20, "rampTokens": 10}]
    (episode,), _ = play(flow, lambda prompt: "x" * (14 if "long" in prompt else 1), rewards=rewards)
    assert [step.reward for step in episode.steps] == [-0.5, 0]


def test_reply_that_cannot_be_judged_is_not_trained_on_and_is_no_failure(play):
    async def flow(task):
        writer, editor = task.trajectory("writer"), task.trajectory("editor")
        await ask(writer, HI)
        await ask(editor, HI)
        return {writer: None, editor: task.row["reward"]}

    episodes, _ = play(flow, rows=[{"reward": 1}, {"reward": None}], tries=2)
    assert [(each.ending, each.tries, [t.role for t in each.rewarded]) for each in episodes] == [
        ("Done", 1, ["editor"]),
        ("Done", 1, []),
    ]


def test_error_after_a_long_prompt_was_shortened_is_an_error(play):
    async def flow(task):
        with contextlib.suppress(openai.BadRequestError):
            await ask(task, [{"role": "user", "content": "x" * 1000}])
        await ask(task, HI)
        raise KeyError("no such tool")

    (episode,), _ = play(flow, tries=2)
    assert (episode.ending, episode.tries) == ("Error", 2)


@pytest.mark.parametrize("name", ["reward", "success", "steps"])
def test_metric_of_a_workflow_cannot_mix_with_one_of_ours(name, play):
    async def flow(task):
        await ask(task, HI)
        return Outcome(1, metrics={name: 100})

    (episode,), _ = play(flow)
    assert f"the metric {name} is reported for every episode" in episode.error


def test_outgrowing_the_context_and_raising_are_failures_in_the_means(play):
    episodes, _ = play(
        OWN | {"successReward": 0}, rows=[{"trouble": t} for t in ("overflow", "raise", "fine")]
    )
    assert metrics.means(episodes)["success"] == 1 / 3
