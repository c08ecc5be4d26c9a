"""Which rows become prompts."""

import pytest

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.messages import read_messages
from grpo_trainer.data.prompts import read_prompt, select_prompts
from grpo_trainer.data.rows import Row, read_file
from grpo_trainer.storage.model_files import load_tokenizer
from support.runs import make_spec, write_rows


@pytest.fixture
def select(tmp_path, tiny_model):
    def select(rows, model=None, **dataset):
        write_rows(tmp_path / "data.jsonl", rows)
        spec = make_spec(model=model or {}, dataset=dataset)
        return select_prompts(
            read_file(tmp_path / "data.jsonl"), spec, load_tokenizer(spec.model, tiny_model)
        )

    return select


def rows_of(*prompts):
    return [{"prompt": prompt, "solution": 1} for prompt in prompts]


def test_long_and_empty_prompts_are_dropped_and_counted(select):
    # The template adds 5 tokens to each.
    prompts = select(rows_of("12345", "123456", " ", None, "1"), maxPromptTokens=10)
    assert (list(prompts.kept), prompts.too_long, prompts.empty) == ([0, 4], 1, 2)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([{"role": "user"}], "needs a role and a content"),
        (["a", "b"], "needs a role and a content"),
        ("cut \ud83d", "half of a surrogate pair"),
        ([{"role": "assistant", "content": "7"}], "only the assistant's words"),
        ([{"role": "assistant", "tool_calls": [{"name": "add"}]}], "ends with a tool call"),
        ('[{"role": "user", "content": "a "b""}]', "not valid JSON"),
        ([{"role": "judge", "content": "a"}], "the chat template fails on 'prompt': no judges"),
    ],
)
def test_bad_row_is_dropped_and_counted_with_its_place(select, prompt, cause):
    template = "{{ raise_exception('no judges') if messages[0].role == 'judge' else messages[0].content }}"
    prompts = select(rows_of("a", prompt, "b"), {"chatTemplate": template})
    assert (list(prompts.kept), prompts.bad.count, prompts.empty, prompts.dropped) == ([0, 2], 1, 0, 1)
    assert "data.jsonl, line 2: " in str(prompts.bad)
    assert cause in str(prompts.bad)


@pytest.mark.parametrize(
    "text", ["[1, 2]", '[{"from": "Riga", "to": "Oslo"}]', "[]", "{x}", "nan", "[[1], 2]"]
)
def test_text_that_looks_like_data_stays_text(select, text):
    assert select(rows_of(text, "b")).messages(0) == [{"role": "user", "content": text}]


def test_length_includes_the_system_prompt_and_the_users_template(select):
    rows = rows_of("12345", "1")
    assert list(select(rows, maxPromptTokens=10, systemPrompt="s").kept) == [1]
    assert list(select(rows, {"chatTemplate": "{{ messages[0].content }}"}, maxPromptTokens=5).kept) == [0, 1]


def test_system_prompt_is_added_only_where_there_is_none(select):
    own = [{"role": "system", "content": "own"}, {"role": "user", "content": "q"}]
    prompts = select(rows_of("q", own), systemPrompt="given")
    assert [prompts.messages(index)[0]["content"] for index in (0, 1)] == ["given", "own"]


@pytest.mark.parametrize(
    ("rows", "reason", "message"),
    [
        ([], "EmptyDataset", "no rows"),
        ([{"prompts": "a", "solution": 1}], "MissingColumn", "promptColumn to 'prompts'"),
        (rows_of({"question": "a"}), "InvalidData", "line 1: 'prompt' is no prompt"),
        ([{"prompt": "a", "answer": 1}], "MissingColumn", "The reward accuracy reads it"),
        (rows_of("a" * 2000), "EmptyDataset", "the shortest prompt has 2005"),
    ],
)
def test_useless_data_ends_the_run_with_its_reason(select, rows, reason, message):
    with pytest.raises(RunFailure, match=message) as caught:
        select(rows)
    assert caught.value.reason == reason


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(
    "text", ['[{"from": "Ann", "to": "Bo", "value": 3}]', '[{"role": "admin", "value": "on"}]']
)
def test_json_text_with_the_keys_of_messages_but_no_speaker_stays_text(text, role):
    assert read_messages(text, role) == [{"role": role, "content": text}]


def test_the_question_of_a_prompt_is_not_its_prefill():
    turns = [("human", "1 + 1?"), ("gpt", "2"), ("human", "2 + 2?"), ("gpt", "<think>")]
    row = Row({"prompt": [{"from": speaker, "value": text} for speaker, text in turns]})
    assert read_prompt(row, "prompt", "Be brief.").question == "2 + 2?"
