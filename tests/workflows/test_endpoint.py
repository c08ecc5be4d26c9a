"""The endpoint, through OpenAI's own client."""

import json
import os

import openai
import pytest

from episodes.own import ask
from grpo_trainer.workflows.endpoint import MAX_REQUEST_BYTES
from rewards.harness import closed_port
from workflows.inputs import HI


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


@pytest.mark.parametrize("is_own_client", [False, True])
def test_endpoint_is_on_loopback_and_takes_only_the_keys_of_living_episodes(is_own_client, play):
    keys, refused = [], []

    async def flow(task):
        assert task.base_url.startswith("http://127.0.0.1:")
        if is_own_client:
            task.client = openai.AsyncOpenAI(base_url=task.base_url, api_key=task.api_key)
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
        async with task.client as client:
            return len((await client.models.list()).data)

    episodes, prompts = play(flow, rows=[{}, {"id": 1}], max_concurrent=1)
    assert ([each.reward for each in episodes], len(prompts)) == ([1, 1], 2)
    assert refused == ["guess"] * 4 + [keys[0]] * 2


@pytest.mark.parametrize("is_own_client", [False, True])
def test_endpoint_serves_tools_streams_stops_and_limits(is_own_client, play):
    call, seen = {"name": "add", "arguments": {"a": 1}}, {}
    tools = [{"type": "function", "function": {"name": "add"}}]

    async def flow(task):
        if is_own_client:
            task.client = openai.AsyncOpenAI(base_url=task.base_url, api_key=task.api_key)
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
        await task.client.close()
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


def test_tasks_client_obeys_a_time_out_and_is_refused_what_the_endpoint_does_not_serve(play):
    seen = []

    async def flow(task):
        for call in (
            lambda: ask(task, HI, timeout=0),
            lambda: task.client.embeddings.create(model="m", input="Hi"),
            lambda: ask(task, [{"role": "user", "content": "x" * MAX_REQUEST_BYTES}]),
        ):
            try:
                await call()
            except openai.APIError as error:
                seen.append(getattr(error, "status_code", type(error)))

    play(flow)
    assert seen == [openai.APITimeoutError, 404, 413]
