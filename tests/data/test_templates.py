"""Prompts under the chat templates of real models, which TRL ships."""

import copy
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

from grpo_trainer.data.messages import read_messages, read_tools
from grpo_trainer.data.template import ReplyStart, Template, TemplateFailure

NAMES = ["cohere", "deepseek_r1_distill", "deepseekv3", "gemma3", "glm4moe", "gptoss", "lfm2", "llama3"]
NAMES += ["llama3_1", "phi3", "qwen2_5", "qwen3", "qwen3_5_think"]
QUESTION = [{"role": "user", "content": "What is 3 + 4?"}]


@pytest.fixture(scope="module")
def template_of(tiny_model):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model, bos_token="<bos>")

    def template_of(name):
        own = copy.copy(tokenizer)
        own.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")
        return Template(own)

    return template_of


def asked(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("name", NAMES)
def test_rendered_prompt_is_not_wrapped_again(template_of, name):
    template = template_of(name)
    history = [*asked("Hi"), {"role": "assistant", "content": "Hello"}, *QUESTION]
    for messages in (QUESTION, [{"role": "system", "content": "Be brief."}, *QUESTION], history):
        text = template.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert template.text(messages) == text
        assert template.text(asked(text)) == text
        assert template.text(asked(text + "Let me see")) == text + "Let me see"
        if text.startswith("<bos>"):
            assert template.text(asked("<bos>" + text)) == text
            assert template.ids(asked(text)).count(template.tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("name", NAMES)
def test_question_that_quotes_the_template_is_wrapped(template_of, name):
    template = template_of(name)
    quoting = asked(f"Why does my prompt look like this?\n{template.render(QUESTION)}\nPlease explain.")
    assert template.text(quoting) == template.render(quoting)


@pytest.mark.parametrize("name", NAMES)
def test_last_message_of_the_assistant_starts_the_reply(template_of, name):
    template = template_of(name)
    text = template.text([*QUESTION, {"role": "assistant", "content": "<think>\nFirst, "}])
    assert text.endswith("<think>\nFirst, ")
    assert (text.count("<think>"), template.reply_start_in(text).opens_thinking) == (1, True)
    plain = template.render(QUESTION)
    channel = "<|channel|>final<|message|>" if name == "gptoss" else ""
    assert template.text([*QUESTION, {"role": "assistant", "content": "It is"}]) == f"{plain}{channel}It is"
    start = template.reply_start_in(template.text(asked("Use <think>, <answer> and ```.")))
    assert (start.opens_thinking, start.unclosed) == (plain.rstrip().endswith("<think>"), "")


def test_rendered_conversation_with_its_answer_is_no_prompt(template_of):
    template = template_of("qwen2_5")
    whole = template.render([*QUESTION, {"role": "assistant", "content": "7"}], for_generation=False)
    with pytest.raises(TemplateFailure, match="ends with a whole answer"):
        template.text(asked(whole))


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "llama3_1", "qwen2_5", "qwen3", "qwen3_5_think"])
def test_tools_and_calls_reach_the_template(template_of, name):
    call = {"id": "1", "type": "function", "function": {"name": "total", "arguments": '{"terms": [301, 5]}'}}
    turns = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "content": "306", "tool_calls": None}]
    parameters = {"type": "object", "properties": {"terms": {"type": "array"}, "other": None}}
    tool = {"name": "total", "description": "Adds numbers up.", "parameters": parameters}
    tools = read_tools([{"type": "function", "function": tool}])
    text = template_of(name).text(read_messages(turns, "user"), tools)
    assert all(part in text for part in ("Adds numbers up.", "301", "306"))
    assert not any(part in text for part in ("None", "null", '\\"terms', "other"))


@pytest.mark.parametrize(
    ("start", "unclosed"),
    [
        ("The answer is \\boxed{", "\\boxed{"),
        ("Here:\n```python\ndef f(", "```python\ndef f("),
        ("<think>```</think><answer>", "<answer>"),
        ("<think>Perhaps \\boxed{", ""),
        ("Not \\boxed{3}, but", ""),
    ],
)
def test_rewards_get_what_the_prompt_left_open(start, unclosed):
    assert ReplyStart(start).unclosed == unclosed
