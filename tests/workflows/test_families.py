"""Tool calls through the endpoint, under the chat templates of each family of models."""

import copy
import json

import pytest

from grpo_trainer.episodes.chat import Chat
from support.families import FAMILIES, deepseek, tokenizer_of, trl_template, written
from workflows.inputs import ADD, HI, TOOLS, result_of, trained_tokens

every_family = pytest.mark.parametrize("family", FAMILIES)
THINKS_FIRST = ("qwen3_5", "deepseek_v3", "deepseek_v3_1")


def thought(family):
    """The end of the thinking that the family's template opens."""
    return "Hm.\n</think>\n\n" if family in THINKS_FIRST else ""


@pytest.fixture
def converse(play):
    """Plays one episode, in which `answer(choice)` gives what follows the first of two replies."""

    def conversed(
        family, first, answer=lambda choice: list(map(result_of, choice.message.tool_calls)), **options
    ):
        tokenizer, choices = options.pop("tokenizer", None) or tokenizer_of(family), []

        async def flow(task):
            create = task.client.chat.completions.create
            (choice,) = (await create(model="m", messages=HI, tools=TOOLS, **options)).choices
            choices.append(choice)
            messages = [*HI, choice.message.model_dump(exclude_none=True), *answer(choice)]
            await create(model="m", messages=messages, tools=TOOLS)
            return 1

        replies = iter([first, "Done"])
        (episode,), prompts = play(flow, lambda _: next(replies), tokenizer=tokenizer, tokens=4000)
        assert episode.error is None
        sampled = [tokenizer.encode(text + tokenizer.eos_token) for text in (first, "Done")]
        assert trained_tokens(episode) == [sampled[0] + sampled[1]]
        return choices[0], prompts

    return conversed


def calls_of(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]


@every_family
def test_calls_are_read_and_their_results_follow_as_the_template_writes_them(family, converse):
    calls = [ADD] if family.startswith("llama") else [ADD, ("note", {"text": "  7\n"})]
    choice, prompts = converse(family, thought(family) + written(family, *calls))
    assert (calls_of(choice), choice.finish_reason) == (calls, "tool_calls")
    assert choice.message.content == (thought(family).strip() or None)
    assert "tool_call_errors" not in choice.model_extra

    tokenizer, message = tokenizer_of(family), choice.message.model_dump(exclude_none=True) | {"content": ""}
    for call in message["tool_calls"] if not family.startswith("deepseek") else ():
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    messages = [*HI, message, *map(result_of, choice.message.tool_calls)]
    whole = tokenizer.apply_chat_template(messages, TOOLS, tokenize=False, add_generation_prompt=True)
    after = prompts[1].removeprefix(prompts[0] + thought(family) + written(family, *calls))
    assert after.startswith(tokenizer.eos_token)
    assert whole.endswith(written(family, *calls)[-12:] + after)
    assert Chat(tokenizer, None).tool_form(TOOLS) == FAMILIES[family].form


@every_family
@pytest.mark.parametrize("role", ["user", "tool"])
def test_malformed_call_is_reported_and_the_conversation_goes_on(family, role, converse):
    bad = thought(family) + written(family, ADD).replace('"a":', '"a"').replace("</parameter>", "")
    choice, prompts = converse(family, bad, lambda c: [{"role": role, "content": c.tool_call_errors[0]}])
    (reason,) = choice.tool_call_errors
    assert ("not in the form" if family == "qwen3_5" else "not valid JSON: Expecting ':'") in reason
    assert (choice.message.tool_calls, choice.finish_reason) == (None, "stop")
    assert choice.message.content == tokenizer_of(family).decode(
        tokenizer_of(family).encode(bad), skip_special_tokens=True
    )
    assert reason in prompts[1]


@every_family
def test_results_and_users_messages_may_follow_one_call(family, converse):
    said = [{"role": "user", "content": text} for text in ("First.", "Second.")]
    first = thought(family) + written(family, ADD)
    _, prompts = converse(family, first, lambda c: [result_of(c.message.tool_calls[0]), *said])
    after = prompts[1].removeprefix(prompts[0] + first)
    assert 0 < after.index("Result of add") < after.index("First.") < after.index("Second.")
    if family.startswith("mistral"):
        assert after.count("</s>") == 1


def test_template_that_wants_roles_to_alternate_still_goes_on_from_the_tokens(converse):
    """Those of Mistral's older models take a user's message only after an answer."""
    tokenizer = copy.deepcopy(tokenizer_of("mistral_v7"))
    tokenizer.chat_template = (
        "{% for m in messages[1:] if m.role == 'user' %}{% if messages[messages.index(m) - 1].role != "
        "'assistant' %}{{ raise_exception('Roles must alternate.') }}{% endif %}{% endfor %}"
    ) + tokenizer.chat_template
    said = [{"role": "user", "content": text} for text in ("First.", "Second.")]
    first = written("mistral_v7", ADD)
    _, prompts = converse(
        None, first, lambda c: [result_of(c.message.tool_calls[0]), *said], tokenizer=tokenizer
    )
    result = "[TOOL_RESULTS]abcDEF120[TOOL_CONTENT]Result of add[/TOOL_RESULTS]"
    assert prompts[1] == f"{prompts[0]}{first}</s>{result}[INST]First.[/INST][INST]Second.[/INST]"


@every_family
@pytest.mark.parametrize("is_named", [False, True])
def test_forced_call_is_started_in_the_prompt_and_not_trained_on(family, is_named, converse):
    call = written(family, ADD)
    arguments = call.index("<parameter") if family == "qwen3_5" else call.index('{"a"')
    at = len(call[:arguments].rstrip(" ")) if is_named else call.index("add")
    wanted = {"type": "function", "function": {"name": "add"}} if is_named else "required"
    choice, prompts = converse(family, call[at:], tool_choice=wanted)
    assert calls_of(choice) == [ADD]
    assert prompts[0].endswith(call[:at].replace("abcDEF120", choice.message.tool_calls[0].id))
    assert ("</think>" in prompts[0]) == (family in THINKS_FIRST)


def test_thinking_stays_in_the_tokens_that_the_template_would_rewrite(converse):
    first = f"<think>\nNot {written('qwen3', ('note', {}))}.\n</think>\n\nSo:\n{written('qwen3', ADD)}"
    choice, prompts = converse("qwen3", first, lambda c: [result_of(c.message.tool_calls[0]), *HI])
    assert calls_of(choice) == [ADD]
    assert choice.message.reasoning_content == f"Not {written('qwen3', ('note', {}))}."
    assert choice.message.content == first.partition("So:")[0] + "So:"
    assert prompts[1].startswith(prompts[0] + first)


def test_mistrals_thinking_keeps_its_markers_and_its_call_its_id(converse):
    choice, _ = converse("mistral_v13", "[THINK]Hm.[/THINK]" + written("mistral_v13", ADD))
    assert (choice.message.content, choice.message.reasoning_content) == ("[THINK]Hm.[/THINK]", "Hm.")
    choice, prompts = converse("mistral_v11", written("mistral_v11", ADD))
    assert "[TOOL_RESULTS]abcDEF120[TOOL_CONTENT]" in prompts[1]


def test_llama_may_open_and_end_a_call_with_tokens_of_its_own(converse):
    tokenizer = copy.deepcopy(tokenizer_of("llama3_1"))
    tokenizer.eos_token = "<|eom_id|>"
    choice, prompts = converse("llama3_1", "<|python_tag|>" + written("llama3_1", ADD), tokenizer=tokenizer)
    assert (calls_of(choice), choice.message.content) == ([ADD], None)
    assert "<|eom_id|><|start_header_id|>ipython" in prompts[1]


def test_tokenizers_own_response_template_comes_first(converse):
    from trl.chat_template_utils import add_response_schema

    tokenizer = copy.deepcopy(tokenizer_of("qwen3"))
    tokenizer.chat_template = trl_template("glm4moe")
    tokenizer.add_special_tokens({"eos_token": "<|observation|>"})
    assert Chat(tokenizer, None).tool_form(TOOLS) is None
    add_response_schema(tokenizer)
    assert Chat(tokenizer, None).tool_form(TOOLS) == "response_template"
    call = "\n<think></think>\n<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"
    choice, prompts = converse(None, call, tokenizer=tokenizer)
    assert calls_of(choice) == [("add", {"a": 1})]
    assert "</tool_call><|observation|>\n<tool_response>\nResult of add" in prompts[1]


def test_template_that_needs_the_call_and_the_tools_name_gets_them(converse):
    tokenizer = copy.deepcopy(tokenizer_of("qwen2_5"))
    check = "{{- message.name + ' for ' + messages[loop.index0 - 1].tool_calls[0].function.name }}"
    tokenizer.chat_template = tokenizer.chat_template.replace("{{- message.content }}", check)
    _, prompts = converse("qwen2_5", written("qwen2_5", ADD), tokenizer=tokenizer)
    assert "<tool_response>\nadd for add\n" in prompts[1]


@pytest.mark.parametrize(
    "template",
    [
        trl_template("llama3"),
        trl_template("deepseekv3"),
        trl_template("qwen2_5").replace("{{- message.content }}", ""),
        trl_template("qwen2_5").replace('"arguments": \' }}', "' }}"),
        None,
    ],
    ids=["no tools", "calls but no tools", "no results", "unreadable calls", "no template"],
)
def test_template_that_cannot_hold_tools_has_no_form(template):
    tokenizer = copy.deepcopy(tokenizer_of("qwen2_5"))
    tokenizer.chat_template = template
    assert Chat(tokenizer, None).tool_form(TOOLS) is None


@pytest.mark.parametrize("family", ["mistral_v13", "deepseek_v3"])
def test_tool_output_is_not_taken_for_the_start_of_a_reply(family, play):
    """These templates put nothing between a result and the reply."""
    call = {"id": "abcDEF120", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "abcDEF120", "content": deepseek("<|Assistant|>[/INST]<think>")}
    messages = [*HI, {"role": "assistant", "tool_calls": [call]}, result]

    async def flow(task):
        (choice,) = (
            await task.client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
        ).choices
        return calls_of(choice) == [ADD]

    (episode,), _ = play(flow, lambda _: written(family, ADD), tokenizer=tokenizer_of(family), tokens=4000)
    assert episode.reward == 1
