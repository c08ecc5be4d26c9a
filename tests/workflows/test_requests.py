"""Several choices, forced formats and streams, through OpenAI's own client."""

import itertools

import openai
import pydantic
import pytest

from episodes.own import ask
from support.families import tokenizer_of, written
from workflows.inputs import ADD, HI, TOOLS, result_of, trained_tokens


@pytest.fixture
def call(play):
    """Plays `flow(task)` with these replies. Gives what it returned, the episode and the prompts."""

    def called(flow, *replies, family="qwen3", **options):
        returned, left = [], itertools.cycle(replies)

        async def playing(task):
            returned.append(await flow(task))
            return 1

        tokenizer = tokenizer_of(family)
        (episode,), prompts = play(playing, lambda _: next(left), tokenizer=tokenizer, tokens=4000, **options)
        assert returned, episode.error
        return returned[0], episode, prompts

    return called


def trained_texts(episode, family="qwen3"):
    return [tokenizer_of(family).decode(ids, skip_special_tokens=True) for ids in trained_tokens(episode)]


@pytest.mark.parametrize(
    ("chosen", "sequences"), [(0, ["One", "Two", "Three", "Next"]), (2, ["One", "Two", "ThreeNext"])]
)
def test_each_choice_is_trained_on_once_and_any_can_be_continued(chosen, sequences, call):
    async def flow(task):
        whole = await task.client.chat.completions.create(model="m", messages=HI, n=3)
        await ask(task, [*HI, whole.choices[chosen].message, *HI])
        return whole

    # The text of a reply has lost <s>, so the next prompt has it only if it is built on the tokens.
    whole, episode, prompts = call(flow, "<s>One", "Two", "<s>Three", "Next")
    assert [(each.index, each.message.content) for each in whole.choices] == [
        (0, "One"),
        (1, "Two"),
        (2, "Three"),
    ]
    assert whole.usage.completion_tokens == sum(len(step.completion_ids) for step in episode.steps[:3])
    assert trained_texts(episode) == sequences
    assert prompts[3].startswith(f"{prompts[0]}<s>{whole.choices[chosen].message.content}<|im_end|>")


class Sum(pydantic.BaseModel):
    total: int


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_json_is_started_for_the_model_which_is_shown_the_schema(family, call):
    async def flow(task):
        parse = task.client.chat.completions.parse
        message = (await parse(model="m", messages=HI, response_format=Sum)).choices[0].message
        messages = [*HI, {"role": "assistant", "content": message.content}, *HI]
        await parse(model="m", messages=messages, response_format=Sum)
        return message.parsed, await ask(task, HI, response_format={"type": "json_object"})

    returned, episode, prompts = call(flow, '"total": 3}', family=family)
    assert returned == (Sum(total=3), '{"total": 3}')
    assert [(prompt.count('"required": ["total"]'), prompt[-1]) for prompt in prompts] == [
        (1, "{"),
        (1, "{"),
        (0, "{"),
    ]
    assert trained_texts(episode, family) == ['"total": 3}' * 2, '"total": 3}']


def test_json_with_tools_is_not_forced_and_comes_without_the_thinking(call):
    async def flow(task):
        reply = await ask(task, HI, tools=TOOLS, response_format={"type": "json_object"})
        return reply, await task.grade(reply)

    rows, rewards = [{"prompt": "Hi", "solution": "3"}], [{"name": "accuracy"}]
    reply = 'Hm.\n</think>\n\n{"total": "<answer>3</answer>"}'
    returned, _, prompts = call(flow, reply, family="qwen3_5", rows=rows, rewards=rewards)
    assert returned == ('{"total": "<answer>3</answer>"}', 1)
    assert prompts[0].endswith("<think>\n")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("tools", [TOOLS, None])
def test_rewards_see_the_thinking_whoever_opened_it(family, tools, call):
    async def flow(task):
        message = (
            (await task.client.chat.completions.create(model="m", messages=HI, tools=tools))
            .choices[0]
            .message
        )
        return message.reasoning_content, await task.grade(message.content)

    reply = "<think>\n" * (family == "qwen3") + "Hm.\n</think>\n<answer>\n3\n</answer>"
    assert call(flow, reply, family=family, rewards=[{"name": "format"}])[0] == ("Hm.", 1)


def test_thinking_is_written_once_in_a_prompt_that_is_rendered_afresh(call):
    async def flow(task):
        whole = await task.client.chat.completions.create(model="m", messages=HI, tools=TOOLS)
        message = whole.choices[0].message
        await ask(task.trajectory("other"), [*HI, message, result_of(message.tool_calls[0])], tools=TOOLS)

    first = f"<think>\nHm.\n</think>\n\n{written('qwen3', ADD)}"
    _, _, prompts = call(flow, first)
    assert prompts[1].startswith(prompts[0] + first)


def test_stream_adds_up_to_the_completion(call):
    async def flow(task):
        options = {"model": "m", "messages": HI, "tools": TOOLS, "n": 2}
        async with task.client.chat.completions.stream(**options | {"tools": strict}, **usage) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
            return chunks, await stream.get_final_completion()

    strict = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
    usage = {"stream_options": {"include_usage": True}}
    (chunks, whole), episode, _ = call(flow, "So: " + written("qwen3", ADD, ADD), "<tool_call>{")
    calling, failing = whole.choices
    assert (calling.message.content, calling.finish_reason) == ("So:", "tool_calls")
    assert [each.function.parsed_arguments for each in calling.message.tool_calls] == [ADD[1]] * 2
    assert len({each.id for each in calling.message.tool_calls}) == 2
    assert (failing.message.content, failing.finish_reason) == ("<tool_call>{", "stop")
    assert "not valid JSON" in chunks[-2].choices[0].tool_call_errors[0]
    assert [bool(chunk.usage) for chunk in chunks] == [not chunk.choices for chunk in chunks]
    assert chunks[-1].usage.completion_tokens == sum(len(step.completion_ids) for step in episode.steps)


def test_bad_request_is_told_the_field_and_the_fix(call):
    named = {"type": "function", "function": {"name": "sub"}}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    begun = [*HI, {"role": "assistant", "content": "It is"}]
    cases = {
        "n: Input should be less than or equal to 16": {"n": 17},
        "tool_choice asks for a call, but there are no tools": {"tool_choice": "required"},
        "tool_choice names 'sub'. Name one of `tools`": {"tool_choice": named, "tools": TOOLS},
        "response_format: the type json_schema needs": {"response_format": {"type": "json_schema"}},
        "The policy reads only text": {"messages": image},
        "Leave one of them out": {"messages": begun, "response_format": {"type": "json_object"}},
    }

    async def flow(task):
        for expected, options in cases.items():
            with pytest.raises(openai.BadRequestError) as refusal:
                await task.client.chat.completions.create(**{"model": "m", "messages": HI} | options)
            assert expected in refusal.value.body["message"]
        with pytest.raises(openai.NotFoundError, match="OpenAIChatCompletionsModel"):
            await task.client.responses.create(model="m", input="Hi")

    assert call(flow, "Yes")[2] == []
