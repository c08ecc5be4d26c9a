import csv
import json

import pyarrow
import pyarrow.parquet
import pytest

from grpo_api.errors import InputError
from grpo_trainer.data.prompts import select_prompts
from grpo_trainer.data.rows import read_file
from grpo_trainer.failures import RunFailure
from grpo_trainer.model_files import load_tokenizer
from support.runs import make_spec

ROWS = [{"prompt": 'Say "hi",\nthen 1; é', "solution": "025"}, {"prompt": "Two", "solution": "1/2"}]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def write_csv(path, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "solution"], **dialect)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "plain.jsonl": lambda path: path.write_text(jsonl(ROWS)),
    "windows.jsonl": lambda path: path.write_text(jsonl(ROWS) + "\n", encoding="utf-16", newline="\r\n"),
    "list.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "wrapped.json": lambda path: path.write_text(json.dumps({"data": ROWS})),
    "list.jsonl": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "lines.json": lambda path: path.write_text(jsonl(ROWS)),
    "plain.csv": write_csv,
    "excel.CSV": lambda path: write_csv(path, "utf-8-sig", delimiter=";"),
    "tabs.tsv": lambda path: write_csv(path, delimiter="\t"),
    "table[0].parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(tmp_path, name):
    WRITERS[name](tmp_path / name)
    rows = read_file(tmp_path / name)
    assert [rows[index] for index in range(len(rows))] == ROWS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
        ("a.csv", "prompt,solution\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("a.parquet", "prompt", "not a Parquet file"),
        ("a.xlsx", "prompt", "must end in .jsonl"),
    ],
)
def test_bad_file_is_refused_with_its_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_file(tmp_path / name)


@pytest.fixture
def select(tmp_path, tiny_model):
    def select(rows, model=None, **dataset):
        (tmp_path / "data.jsonl").write_text(jsonl(rows))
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
        ([{"Prompt": "a", "solution": 1}], "MissingColumn", "promptColumn to 'Prompt'"),
        ([{"prompt": "a", "answer": 1}], "MissingColumn", "The reward accuracy reads it"),
        (rows_of("a" * 2000), "EmptyDataset", "the shortest prompt has 2005"),
    ],
)
def test_useless_data_ends_the_run_with_its_reason(select, rows, reason, message):
    with pytest.raises(RunFailure, match=message) as caught:
        select(rows)
    assert caught.value.reason == reason
