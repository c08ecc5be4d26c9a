"""Files as people, Windows and spreadsheets save them give the same rows, or a message with the cause."""

import csv
import datetime
import gzip
import io
import json
import pickle

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from xopen import xopen

from grpo_api.errors import InputError
from grpo_api.text import read_text
from grpo_trainer.data.cells import Row
from grpo_trainer.data.limits import lines_of
from grpo_trainer.data.rows import read_file, require_column
from support.runs import write_rows

COLUMNS = ["prompt", "solution"]
CELLS = [['Say "hi",\nthen 1; a café costs 3 €', "025"], ["    Two | three", "1/2"]]
ROWS = [dict(zip(COLUMNS, cells, strict=True)) for cells in CELLS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(*rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows or [COLUMNS, *CELLS])
    return text.getvalue()


def workbook(*rows, formats=(), sheets=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, number_format in dict(formats).items():
        book.active[cell].number_format = number_format
    for title, row in dict(sheets).items():
        book.create_sheet(title, 0).append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data := io.BytesIO())
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=COLUMNS):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_file(tmp_path / name, columns)
        for column in columns:
            require_column(rows, column, "Set it")
        return [[rows[index][column] for column in columns] for index in range(len(rows))]

    return read


SAME = {
    "plain.jsonl": JSONL,
    "powershell.jsonl": (JSONL + "\n").replace("\n", "\r\n").encode("utf-16"),
    "ansi.jsonl": JSONL.encode("cp1252"),
    "joined.jsonl": "".join(f"\ufeff{line}" for line in JSONL.splitlines(keepends=True)),
    "recased.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"data": ROWS}),
    "list.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "plain.csv": table(),
    "excel.CSV": table(delimiter=";").encode("utf-8-sig"),
    "unicode.tsv": table(delimiter="\t").encode("utf-16"),
    "unmarked.tsv": table(delimiter="\t").encode("utf-16-le"),
    "bars.csv": table(delimiter="|"),
    "hinted.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": (
        "Prompt list, autumn\r\n\r\n"
        + table(["Prompt", "SOLUTION"], CELLS[0], ["", ""], CELLS[1], delimiter=";")
    ).encode("cp1252"),
    "filled-title.csv": table(["Prompt", "", ""], [], [*COLUMNS, ""], *CELLS, ["", "", ""]),
    "padded.csv": table(["prompt ", "solution "], *CELLS),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "pandas.csv": table(["", "solution", "prompt"], *([at, *row[::-1]] for at, row in enumerate(CELLS))),
    "notes.csv": table([*COLUMNS, "notes, if any"], *CELLS, delimiter=";"),
    "joined.csv": table(COLUMNS, CELLS[0], COLUMNS, CELLS[1]),
    "pasted.csv": f"```csv\n{table()}```\n",
    "packed.csv.gz": gzip.compress(table().encode("utf-16")),
    "plain.xlsx": workbook(COLUMNS, *CELLS),
    "titled.xlsx": workbook(
        ["Set 1", "draft"], [], [" Prompt", "Solution"], *CELLS, sheets={"About": ["a", "b"]}
    ),
    "table[0].parquet": parquet(ROWS),
}


@pytest.mark.parametrize("name", SAME)
def test_every_form_gives_the_same_rows(read, name):
    assert read(name, SAME[name]) == CELLS


@pytest.mark.parametrize("ending", ["gz", "zst", "bz2", "xz"])
def test_compressed_file_is_read_unless_it_is_cut_short(read, tmp_path, ending):
    with xopen(file := tmp_path / f"rows.jsonl.{ending}", "wb", threads=0) as packed:
        packed.write(JSONL.encode())
    data = file.read_bytes()
    assert read(file.name, data) == CELLS
    with pytest.raises(InputError, match="cannot be decompressed"):
        read(file.name, data[:-12])


_TEXT = st.text('ab 07,;|\t"\n\\$', min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(_TEXT, min_size=2, max_size=2), min_size=1, max_size=4), st.sampled_from(",;|\t"))
def test_cells_stay_as_typed_whatever_separators_they_hold(tmp_path_factory, cells, separator):
    file = tmp_path_factory.getbasetemp() / "generated.csv"
    file.write_text("A title, of sorts\n" + table(COLUMNS, *cells, delimiter=separator))
    rows = read_file(file, COLUMNS)
    assert [list(rows[index].values()) for index in range(len(rows))] == cells


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("prompt", "Name the parts:\nsystem, prompt, reply"),
        ("task", "Find |x| for x = 2"),
        ("task", "Sort these:\n3, 1, 2\n6, 5, 4\n9, 8, 7\n0, 0, 0\n1, 1, 1"),
    ],
)
def test_a_row_of_one_column_is_not_taken_for_the_header(tmp_path, column, text):
    (file := tmp_path / "a.csv").write_text(table([column], ["First"], [text], ["Last"]))
    rows = read_file(file, ["prompt"])
    assert [rows[index] for index in range(len(rows))] == [{column: each} for each in ("First", text, "Last")]


def test_one_column_keeps_its_commas(read):
    text = 'text\nOne, two; three\n"Images, text, and sound"\n'
    assert read("a.csv", text, ["text"]) == [["One, two; three"], ["Images, text, and sound"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сколько будет семь плюс восемь? Запишите ответ числом.", "cp1251"),
        ("一个书架上有三个罐子，又放上四个。现在一共有多少个罐子？", "gb18030"),  # noqa: RUF001
        ("What is the sum of 6 ÷ 2 and 3 × 4? It’s £5.", "cp1252"),  # noqa: RUF001
        ("problem;solution\nQuel est le résultat ?;12\n", "cp1252"),
        ("problem;solution\n± 3 µm;12\n", "cp1252"),
        ("<meta charset='windows-1251'> é", "utf-8"),
        ("\x1b[0m\x01\x02", "utf-8"),
    ],
)
def test_text_keeps_its_characters(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "a.txt") == text


def test_code_page_is_named_since_it_is_a_guess(read, caplog):
    read("plain.csv", SAME["plain.csv"])
    assert not caplog.text
    read("titled.csv", SAME["titled.csv"])
    assert "titled.csv is read as cp1252" in caplog.text


def test_first_letter_beyond_ascii_may_come_late(tmp_path):
    for encoding, lines in [("cp1252", 2**14), ("utf-8", 2**20)]:
        (tmp_path / "a.txt").write_bytes(b"What is the total?\n" * lines + "café".encode(encoding))
        assert read_text(tmp_path / "a.txt").endswith("\ncafé")


def test_numbers_of_a_workbook_read_as_they_are_shown(read):
    cells = [["a", 73], ["b", 12.0], ["c", 0.1 + 0.2], ["d", 0.25], ["e", 0.5], ["f", 1e21], ["g", "#N/A"]]
    found = read("a.xlsx", workbook(COLUMNS, *cells, formats={"B2": "000", "B5": "0%", "B6": "# ?/?"}))
    assert [gold for _, gold in found] == ["073", "12", "0.3", "25%", "1/2", "1" + "0" * 21, None]


REFUSED = {
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
    "wide.csv": ("Title\nprompt,solution\na,b\nc,d,e\n", "line 4: 3 cells, but the header on line 2 has 2"),
    "quote.csv": ('prompt,solution\n"a,b\nc,d\n', "line 2: unexpected end.*must be in quotes"),
    "twice.csv": ("prompt,solution,prompt\na,b,c\n", "two columns have the same name, 'prompt'"),
    "cases.csv": (
        "Prompt,PROMPT,solution\na,b,c\n",
        "'Prompt' and 'PROMPT', which differ only in letter case",
    ),
    "other.csv": ("Title\n\nquestion;solution\na;b\n", "no column 'prompt'; it has 'question', 'solution'"),
    "cut.csv": ("prompt,solution\né,b\nc,€".encode()[:-1], "line 3: this is not UTF-8 text"),
    "unsure.csv": (
        "prompt;solution\nWhat is ¿Cuánto? here?;12\n".encode("cp1252"),
        "cannot be told for sure",
    ),
    "text.parquet": ("prompt", "not a Parquet file"),
    "text.xlsx": ("prompt", "not an Excel workbook"),
    "date.xlsx": (
        workbook(COLUMNS, ["a", datetime.date(2025, 1, 2)], formats={"B2": "d-mmm"}),
        "cell B2: it holds the date.*1/2",
    ),
    "formula.xlsx": (workbook(COLUMNS, ["a", "=1+1"]), "cell B2: it holds a formula with no stored result"),
    "sheets.xlsx": (workbook(COLUMNS, *CELLS, sheets={"Test": COLUMNS}), "the sheets 'Test' and 'Sheet'"),
    "old.xls": ("prompt", "must end in .jsonl"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_or_ambiguous_file_is_refused_with_its_cause(read, name):
    content, message = REFUSED[name]
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_limits_are_named(read, tmp_path):
    with pytest.raises(InputError, match="more than 256 MiB and more than 200 times"):
        read("a.jsonl.gz", gzip.compress(b"\n" * 2**20) * 257)
    with pytest.raises(InputError, match="line 2: it has more than 5 characters"):
        list(lines_of(io.StringIO("1234\n123456\n"), tmp_path, limit=5))


NESTED = [{"reward_model": {"ground_truth": "07"}, "gap": 1.5}, {"reward_model": None, "gap": float("nan")}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "".join(json.dumps(row) + "\n" for row in NESTED)),
        ("a.parquet", parquet(NESTED)),
        ("pandas.csv", table(["reward_model", "gap"], [NESTED[0]["reward_model"], 1.5], [" ", ""], [{}, ""])),
        ("flat.csv", "id,Reward_Model.ground_truth,gap\n1,07,1.5\n2,,\n"),
    ],
    ids=["jsonl", "parquet", "pandas", "flat"],
)
def test_nested_column_is_found_and_nan_is_empty(read, name, content):
    first, second = read(name, content, ["reward_model.ground_truth", "gap"])
    assert (first[0], float(first[1]), second) == ("07", 1.5, [None, None])


def test_missing_nested_column_gets_the_nearest_name(tmp_path):
    rows = read_file(write_rows(tmp_path / "a.jsonl", NESTED))
    with pytest.raises(InputError, match=r"Set it to 'reward_model\.ground_truth'"):
        require_column(rows, "reward_model.groundtruth", "Set it")


def test_row_prefers_the_exact_name_and_can_be_sent_to_another_process():
    row = pickle.loads(pickle.dumps(Row({"a": {"B": 1}, "a.B": 2, "x": 3, "X": 4, "Gold": {"c": {"d": 5}}})))
    assert (row["a.B"], row["x"], row["X"], row["gold.C.d"]) == (2, 3, 4, 5)
    assert ("gold.e" in row, row.get("x.y", "none"), list(row)[-1]) == (False, "none", "Gold")
