"""What counts as wrong, what as one problem, and what as seen in training."""

import json
from collections import Counter

import pytest

from benchmarks.bench import LETTER, make_run, run, sums
from grpo_api.validation import parse_run
from grpo_trainer.benchmarks.contamination import comparison_of
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.protocols import with_defaults
from grpo_trainer.benchmarks.questions import Finder
from grpo_trainer.benchmarks.scoring import result_of, summary_of, with_gain, with_worst_values
from grpo_trainer.core.errors import RunFailure
from support.runs import manifest, write_rows

pytestmark = pytest.mark.xdist_group("benchmarks")

LONG = "A train leaves at 9 and covers 120 km at 60 km/h. When does it arrive?"


def graded(tmp_path, rows, completions, reward):
    path, given = tmp_path / "rows.jsonl", tmp_path / "given.jsonl"
    write_rows(given, [{"completion": each} for each in completions])
    return run(tmp_path / "out", "custom", path=write_rows(path, rows), reward=reward, completionsPath=given)[
        1
    ]


@pytest.mark.parametrize("function", ["number_or_none", "number"])
def test_unreadable_answers_are_wrong(function, tmp_path):
    reward = {"name": "custom", "function": f"episodes.own:{function}"}
    summary = graded(tmp_path, sums(20), ["1", "1", *["I cannot say."] * 18], reward)
    assert (summary.score, summary.problem_count, summary.errored_answers) == (0.1, 20, 18)


@pytest.mark.parametrize(("weight", "score"), [(1, -2), (-1, 0.25)])
def test_unreadable_answer_is_no_better_than_the_worst_one(weight, score, tmp_path):
    reward = {"name": "custom", "function": "episodes.own:number_or_none", "weight": weight}
    assert graded(tmp_path, sums(4), ["3", "-4", "-3", "prose"], reward).score == pytest.approx(score)


def results_of(*values, event="no_value"):
    return with_worst_values(
        [result_of(str(n), str(n), [v], [event if v is None else None], str(n)) for n, v in enumerate(values)]
    )


def test_making_wrong_answers_unreadable_gains_nothing():
    before, after = results_of(1, -1, -1, -1), results_of(1, None, None, None)
    summary = with_gain(summary_of("b", after, Counter()), after, before)
    assert (summary.score, summary.gain, summary.verdict) == (-0.5, 0, "Unclear")


def test_score_needs_half_of_its_problems():
    summary = summary_of("b", results_of(1, 0, None, None, event="unreadable_gold"), Counter())
    assert (summary.score, summary.problem_count, summary.unjudged_problems) == (0.5, 2, 2)
    with pytest.raises(RunFailure, match=r"only 1 of the 3 problems can be judged \(unreadable gold\)"):
        summary_of("b", results_of(1, None, None, event="unreadable_gold"), Counter())


def step_score(tmp_path, rows, step, completions, **spec):
    write_rows(tmp_path / f"{step}.jsonl", [{"completion": each} for each in completions])
    entry = {"name": "custom", "reward": LETTER, "completionsPath": tmp_path / "{step}.jsonl"}
    spec = make_run("unused", entry | {"path": write_rows(tmp_path / "rows.jsonl", rows)}, **spec).spec
    return score_step(spec, tmp_path / "run", label="custom", step=step, devices=(), graders=Graders())


def test_repeated_rows_are_one_problem_in_the_error_and_the_interval(tmp_path):
    def scored(copies):
        folder = tmp_path / str(copies)
        folder.mkdir()
        rows = [{"id": n, "prompt": f"Sum {' ' * (n % 5)}{n % 4}"} for n in range(4 * copies)]
        step_score(folder, rows, 0, "1111" * copies)
        return step_score(folder, rows, 1, "aa11" * copies)

    once, often = scored(1), scored(25)
    assert (often, often.problem_count, often.verdict) == (once, 4, "Unclear")


def test_score_says_how_many_problems_are_in_training_and_reads_that_data_once(tmp_path):
    train = write_rows(tmp_path / "train.jsonl", [{"prompt": "WHAT is 0+0"}, {"prompt": "What is 1 - 1?"}])
    first = step_score(tmp_path, sums(4), 0, "aa11", dataset={"path": train})
    (tmp_path / "train.jsonl").unlink()
    later = step_score(tmp_path, sums(4), 1, "aaa1", dataset={"path": train})
    summary = json.loads((tmp_path / "run/benchmarks/custom/step-000000001/summary.json").read_text())
    assert (first.problems_in_training, later.problems_in_training) == (1, 1)
    assert summary["scoreOnUnseen"] == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("question", "text", "is_found"),
    [
        ("What is 2 + 3?", "  what is\n2+3 ", True),
        ("What is 2 + 3?", "What is \uff12 + 3?", True),
        ("What is 2 + 3?", "What is 2 - 3?", False),
        ("What is 2 + 3", "What is 2 + 3 + 4?", False),
        ("Sort 1 23", "Sort 12 3", False),
        (LONG, f"Solve this.\n{LONG} Put the answer in a box.", True),
        (LONG, LONG.replace("120", "180"), False),
        ("", "", False),
    ],
)
def test_question_is_found_whatever_its_case_and_spacing(question, text, is_found):
    finder = Finder({"id": question})
    finder.look_in([text])
    assert bool(finder.found) == is_found


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


SYSTEM = [{"role": "system", "content": "Be brief."}]


@pytest.mark.parametrize(
    ("kind", "row", "benchmark"),
    [
        ("GRPORun", {"prompt": SYSTEM + turns("What is 1 + 1?")}, {"name": "custom", "reward": LETTER}),
        ("GRPORun", {"prompt": f"Solve: {LONG}"}, {"name": "math_500"}),
        ("GRPORun", {"prompt": "What is 1 + 1?"}, {"name": "workflow"}),
        (
            "SFTRun",
            {"messages": turns("What is 1 + 1?", "2", "Sure?", "Yes")},
            {"name": "custom", "reward": LETTER},
        ),
        ("SFTRun", {"prompt": "What is 1 + 1?", "completion": "2"}, {"name": "custom", "reward": LETTER}),
        ("SFTRun", {"text": "What is 1 + 1? 2"}, {"name": "custom", "reward": LETTER}),
    ],
)
def test_held_out_rows_are_compared_with_every_form_of_training_data(kind, row, benchmark, tmp_path):
    held_out = [each | {"problem": LONG if each["id"] == "sum-1" else each["id"]} for each in sums(3)]
    document = manifest(benchmarks=[benchmark | {"path": str(write_rows(tmp_path / "held.jsonl", held_out))}])
    document["spec"]["dataset"] = {"path": str(write_rows(tmp_path / "train.jsonl", [row]))}
    if kind == "SFTRun":
        document["spec"] = {field: document["spec"][field] for field in ("model", "dataset", "benchmarks")}
    if benchmark["name"] == "workflow":
        document["spec"]["workflow"] = {"name": "single_turn"}
    spec = parse_run(document | {"kind": kind}, "").spec
    found = comparison_of(with_defaults(spec.benchmarks[0], spec), spec).make()
    assert str(found) == "1 of its 3 problems are in training's 1 rows"
