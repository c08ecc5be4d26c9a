import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from grpo_api.errors import InputError
from grpo_api.retrieval import Positions, Retrieval
from grpo_api.validation import parse_run
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.rows import read_file
from grpo_trainer.retriever.questions import Question, Questions
from grpo_trainer.retriever.survey import survey, training_questions
from support.runs import ROOT, merged, retriever_manifest, rows_file

OFFICIAL = {
    "_id": "q",
    "question": "Who?",
    "answer": "Ada",
    "supporting_facts": [["B", 0], ["B", 1]],
    "context": [["A", ["One."]], ["B", ["Two.", " Three."]]],
}
ON_THE_HUB = {
    "id": "q",
    "question": "Who?",
    "answer": "Ada",
    "supporting_facts": {"title": ["B", "B"], "sent_id": [0, 1]},
    "context": {"title": ["A", "B"], "sentences": [["One."], ["Two.", " Three."]]},
}
PLAIN = {
    "id": "q",
    "question": "Who?",
    "answer": ["Ada"],
    "passages": ["A One.", {"title": "B", "text": "Two. Three."}],
    "gold": [1],
}


def read(path, needs_answers=False, **positions):
    retrieval = Retrieval(positions=Positions(**positions))
    return list(Questions(read_file(Path(path)), retrieval, needs_answers=needs_answers))


def test_every_form_gives_the_same_question(tmp_path):
    (tmp_path / "official.json").write_text(json.dumps([OFFICIAL]))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ON_THE_HUB]), tmp_path / "hub.parquet")
    files = [
        tmp_path / "official.json",
        tmp_path / "hub.parquet",
        rows_file(tmp_path, [OFFICIAL, ON_THE_HUB, PLAIN]),
    ]
    expected = Question("q", "Who?", ("A One.", "B Two. Three."), frozenset({1}), ("Ada",))
    assert [question for file in files for question in read(file)] == [expected] * 5


@pytest.mark.parametrize(
    ("row", "changes", "message"),
    [
        (PLAIN, {"question": " "}, "question is missing, empty"),
        (PLAIN, {"passages": None}, "neither passages nor HotpotQA's context"),
        (PLAIN, {"passages": "One. Two."}, "passages is not a list"),
        (PLAIN, {"passages": ["One.", {"title": "B"}]}, r"passages\[1\].text is missing"),
        (PLAIN, {"passages": [], "gold": []}, "it has 0 passages"),
        (PLAIN, {"passages": ["x"] * 10_001}, "from 1 to 10,000"),
        (PLAIN, {"gold": [2]}, r"gold\[0\] is not the number of one of the 2 passages. Count from 0"),
        (PLAIN, {"gold": [0, -1]}, r"gold\[1\]"),
        (PLAIN, {"gold": [False, True]}, r"gold\[0\]"),
        (PLAIN, {"gold": None}, "gold is missing"),
        (PLAIN, {"answer": {"text": "Ada"}}, "answer is missing, empty or not text"),
        (OFFICIAL, {"supporting_facts": [["C", 0]]}, "names 'C', which is no title in context"),
        (OFFICIAL, {"supporting_facts": None}, "supporting_facts is missing"),
        (OFFICIAL, {"context": [["B", "Two."]]}, r"context\[0\]\[1\] is not a list"),
        (OFFICIAL, {"context": ["Two."]}, r"context\[0\] is not a pair"),
        (ON_THE_HUB, {"context": {"title": ["A"]}}, "differ in length"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, row, changes, message):
    with pytest.raises(InputError, match=rf"rows.jsonl, line 2 \(id 'q'\): .*{message}"):
        read(rows_file(tmp_path, [row, merged(row, changes)]))


def surveyed(path):
    spec = parse_run(retriever_manifest(dataset={"path": str(path)}), "test").spec
    questions = training_questions(spec)
    return survey(spec, questions), questions


def test_training_drops_and_counts_bad_rows_and_keeps_the_order_of_the_rest(tmp_path):
    faults = [{"gold": [2]}, {}, {"question": " "}, {}]
    rows = [PLAIN | {"id": name} | fault for name, fault in zip("abcd", faults, strict=True)]
    found, questions = surveyed(rows_file(tmp_path, rows))
    assert [question.id for question in questions] == ["b", "d"]
    assert (found.questions, found.passages, found.bad.count) == (2, 4, 2)
    assert found.dropped.startswith("2 of 4 rows are dropped.")
    assert "line 3 (id 'c')" in found.dropped


def test_training_needs_one_good_row(tmp_path):
    with pytest.raises(RunFailure, match=r"No row of the data set can be used.*line 1"):
        surveyed(rows_file(tmp_path, [PLAIN | {"gold": [2]}]))


def test_a_reader_needs_answers_and_no_gold(tmp_path):
    rows = [merged(PLAIN, {"gold": None, "answer": 1999})]
    assert read(rows_file(tmp_path, rows), needs_answers=True)[0].answers == ("1999",)
    for gap in (None, "", float("nan")):
        with pytest.raises(InputError, match=r"line 1 .*answer is missing"):
            read(rows_file(tmp_path, [PLAIN | {"answer": gap}]), needs_answers=True)


def test_random_positions_need_room(tmp_path):
    with pytest.raises(InputError, match=r"2 passages. Raise spec.retrieval.positions.span"):
        read(rows_file(tmp_path, [PLAIN]), scheme="Random", span=1)


def test_hotpotqa_has_two_gold_paragraphs_for_each_question():
    if not (file := ROOT.parent / "shared/data/hotpotqa/train_200.jsonl").exists():
        pytest.skip("needs the sample of HotpotQA")
    assert [len(question.gold) for question in read(file)] == [2] * 200
