"""Reading calls out of whatever a model may write."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.episodes.call_forms import FORMS, HERMES
from grpo_trainer.episodes.replies import ToolCall, find_calls, read_reply
from support.families import FAMILIES, written
from workflows.inputs import ADD, TOOLS

FORM_OF = {form.name: form for form in FORMS}
every_form = pytest.mark.parametrize("family", {each.form: name for name, each in FAMILIES.items()}.values())
quick = settings(max_examples=30, derandomize=True, deadline=None)

_TEXT = st.text(st.sampled_from(list(' \n\t"\\{}[]<>`:,=aé1🙂')), max_size=12)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | _TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_TEXT, inner, max_size=2),
    max_leaves=4,
)
_CALLS = st.tuples(st.just("note"), st.fixed_dictionaries({"text": _TEXT})) | st.tuples(
    st.just("add"), st.fixed_dictionaries({"a": st.integers(), "b": st.lists(_VALUES, max_size=2)})
)


def read(text, form=HERMES, *, is_cut=False):
    return read_reply(text, [form], TOOLS, is_cut=is_cut, turn_end="")


@every_form
@quick
@given(
    calls=st.lists(_CALLS, min_size=1, max_size=3), before=st.sampled_from(["", "So: ", "<think>a</think>b"])
)
def test_calls_are_read_back_as_they_were_written(family, calls, before):
    calls = calls[:1] if family.startswith("llama") else calls
    reply = read(before + written(family, *calls), FORM_OF[FAMILIES[family].form])
    assert [(call.name, call.arguments) for call in reply.calls] == calls
    assert (reply.content, reply.errors) == (before, [])


@every_form
@quick
@given(data=st.data())
def test_damaged_call_gives_calls_or_reasons_and_never_an_exception(family, data):
    text = written(family, ADD)
    start, end = sorted(data.draw(st.tuples(*[st.integers(0, len(text))] * 2)))
    damaged = text[:start] + data.draw(_TEXT | st.just(text)) + text[end:]
    reply = read(damaged, FORM_OF[FAMILIES[family].form])
    assert all(isinstance(call.arguments, dict) for call in reply.calls)
    assert all(len(reason) < 120 and "<" not in reason for reason in reply.errors)
    if reply.errors or not reply.calls:
        assert reply.content == damaged


@every_form
def test_call_that_is_cut_off_is_never_run_in_part(family):
    text, form = written(family, ADD), FORM_OF[FAMILIES[family].form]
    for end in range(text.index("[2"), len(text)):
        (found, *_) = find_calls(text[:end], form, TOOLS, is_cut=True)
        assert isinstance(found, str) or (found.name, found.arguments) == ADD


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("", "not valid JSON"),
        ("[]", "name of a tool"),
        ('{"arguments": {}}', "name of a tool"),
        ('{"name": "<|im_end|>"}', "name of a tool"),
        ('{"name": "add", "arguments": [1]}', "must be a JSON object"),
        ('{"name": "add", "arguments": {"a": NaN}}', "not finite"),
        ('{"name": "add", "arguments": {"a": "\\ud83d"}}', "half a character"),
    ],
)
def test_bad_call_has_a_reason_and_does_not_hide_a_good_one(body, reason):
    text = f"<tool_call>{body}</tool_call>{written('qwen3', ADD)}"
    reply = read(text)
    assert (reply.calls, reply.content, len(reply.errors)) == ([ToolCall(*ADD)], text, 1)
    assert reason in reply.errors[0]


@pytest.mark.parametrize("body", ["[" * 5000, "9" * 5000])
def test_call_that_python_cannot_hold_is_malformed(body):
    assert len(read(f'<tool_call>{{"name": "add", "arguments": {{"a": {body}}}}}</tool_call>').errors) == 1


def test_arguments_may_be_a_string_of_json_and_the_last_tag_may_be_missing():
    call = json.dumps({"name": "add", "arguments": json.dumps(ADD[1])})
    assert read(f"<tool_call>{call}").calls == [ToolCall(*ADD)]


def test_call_in_thinking_that_never_ends_is_not_run():
    reply = read(f"<think>Hm. {written('qwen3', ADD)}")
    assert (reply.calls, "inside the thinking" in reply.errors[0]) == ((), True)


def test_model_that_repeats_itself_gets_few_reasons():
    assert len(read("<tool_call>" * 100).errors) == 16


def test_argument_that_is_not_closed_does_not_swallow_the_next():
    reply = read(written("qwen3_5", ADD).replace("</parameter>", "", 1), FORM_OF["qwen_xml"])
    assert (reply.calls, len(reply.errors)) == ((), 1)


def test_llamas_answer_in_json_is_no_call():
    reply = read('{"name": "Ada", "age": 36}', FORM_OF["llama3"])
    assert (reply.calls, reply.errors) == ((), [])
