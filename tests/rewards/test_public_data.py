"""The graders on public data, through `grpo score`. Run with -s to see the figures."""

import json
import random
import re

import pytest

from rewards.harness import read_rows, run_score, shared_data
from rewards.maths_checks import boxed, with_one_number_changed

pytestmark = pytest.mark.acceptance


def rewards_of(tmp_path, rows, reward):
    ran = run_score(tmp_path, rows, "--reward", reward, "--json")
    assert ran.returncode == 0, ran.stderr
    return [json.loads(line)["rewards"][reward] for line in ran.stdout.splitlines()]


def count_right(tmp_path, title, pairs):
    rows = [{"completion": completion, "solution": gold} for completion, gold in pairs]
    right = rewards_of(tmp_path, rows, "accuracy").count(1)
    print(f"\n{title}: {right} of {len(rows)}")
    return right


def test_binary_code_agrees_with_livecodebench(tmp_path):
    rows = read_rows(shared_data("code/graded-programs.jsonl"))
    got = rewards_of(tmp_path, rows, "binary_code")
    differing = [row["id"] for row, value in zip(rows, got, strict=True) if value != row["expected"]]
    print(f"\nverdicts that agree: {len(rows) - len(differing)} of {len(rows)}")
    assert differing == []


@pytest.mark.parametrize("column", ["solution", "answer"])
def test_math_500_solutions_are_right(tmp_path, column):
    rows = read_rows(shared_data("math/math500.jsonl"))
    assert count_right(tmp_path, f"against {column}", [(row["solution"], row[column]) for row in rows]) >= 497


def plainly(answer):
    """An answer without its spacing, unit or name: a check that shares no code with the grader."""
    answer = re.sub(r"\\left|\\right|,\\!|\\\$|\^\\circ|\s|^x=", "", answer).replace("dfrac", "frac")
    answer = re.sub(r"(?<=.)\\(?:text|mbox)\{\w+\}(?:\^2)?$", "", answer)
    answer = re.sub(r"[{}]", "", answer)
    return answer if answer.startswith(("(", "[")) else sorted(answer.split(","))


def test_no_math_500_solution_is_right_for_another_answer(tmp_path):
    rows = read_rows(shared_data("math/math500.jsonl"))
    generator, pairs = random.Random(0), []
    while len(pairs) < 5000:
        one, other = generator.sample(rows, 2)
        if plainly(one["answer"]) != plainly(other["answer"]):
            pairs.append((one["solution"], other[generator.choice(["answer", "solution"])]))
    assert count_right(tmp_path, "against a different answer", pairs) == 0


@pytest.mark.parametrize("name", ["math500", "gsm8k-test", "aime24"])
def test_a_gold_is_right_for_itself_and_not_with_one_number_changed(tmp_path, name):
    cells = [str(row["answer"]) for row in read_rows(shared_data(f"math/{name}.jsonl"))]
    golds = [(cell.rpartition("#### ")[2], cell) for cell in cells]
    assert count_right(tmp_path, f"{name}, itself", [(boxed(own), cell) for own, cell in golds]) == len(golds)
    changes = [(boxed(changed), cell) for own, cell in golds for changed in with_one_number_changed(own)]
    assert count_right(tmp_path, f"{name}, one number changed", changes) == 0


def test_gsm8k_gold_is_read_and_its_plain_solutions_are_mostly_understood(tmp_path):
    golds = [row["answer"] for row in read_rows(shared_data("math/gsm8k-test.jsonl"))]
    numbers = [int(gold.partition("####")[2].replace(",", "")) for gold in golds]
    prose = [re.sub("<<.*?>>", "", gold.partition("####")[0]) for gold in golds]
    assert (
        count_right(tmp_path, "boxed", zip((rf"\boxed{{{n}}}" for n in numbers), golds, strict=True)) == 1319
    )
    assert (
        count_right(tmp_path, "off by one", zip((rf"\boxed{{{n + 1}}}" for n in numbers), golds, strict=True))
        == 0
    )
    as_gold = zip(map(boxed, numbers), prose, strict=True)
    assert count_right(tmp_path, "unmarked prose as the gold", as_gold) >= 0.95 * len(golds)
    assert count_right(tmp_path, "unmarked prose", zip(prose, golds, strict=True)) >= 0.95 * len(golds)


def test_aime_gold_with_leading_zeros_is_read(tmp_path):
    golds = [row["answer"] for row in read_rows(shared_data("math/aime24.jsonl"))]
    assert count_right(tmp_path, "AIME", [(f"The answer is **{int(gold)}**.", gold) for gold in golds]) == 30
