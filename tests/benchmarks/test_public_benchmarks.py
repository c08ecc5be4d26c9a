"""Known good and bad completions of public benchmarks, through `grpo eval` and the Job. -s shows figures."""

import json
import re

import pytest

from benchmarks.bench import grpo_eval, lcb_row, make_run, run_job, summary_of
from grpo_api.benchmarks import results_path
from grpo_api.contract import Env
from rewards.harness import read_rows, shared_data
from support.runs import write_rows

pytestmark = pytest.mark.acceptance

_EXAMPLE = re.compile(
    r"Input:\s*(.*?)\s*Output:\s*(.*?)\s*(?:Explanation|Example|Constraints|\n\s*\n|$)", re.S
)


@pytest.fixture(params=["command", "job"])
def scores(request, tmp_path, sandbox):
    """Grades completions, one for each problem in order, and returns each problem's score by its id."""

    def scores(name, rows, completions):
        path = write_rows(tmp_path / "problems.jsonl", rows)
        given = write_rows(tmp_path / "given.jsonl", [{"completion": text} for text in completions])
        if request.param == "command":
            options = ["-b", name, "--path", path, "--completions", given, "--output", "out", "--json"]
            score, folder = summary_of(grpo_eval(tmp_path, *options))["score"], tmp_path / "out" / name
        else:
            run = make_run("unused", {"name": name, "path": path, "completionsPath": given})
            variables = {Env.SANDBOX_URL: sandbox.sandbox_url, Env.SANDBOX_TOKEN: sandbox.sandbox_token}
            score = run_job(tmp_path, run, name, 0, **variables).score.score
            folder = tmp_path / "run" / results_path(name, 0)
        by_id = {result["id"]: result["score"] for result in read_rows(folder / "results.jsonl")}
        print(f"\n{request.node.name}: {sum(by_id.values()):.0f} of {len(rows)}")
        assert score == pytest.approx(sum(by_id.values()) / len(rows))
        return by_id

    return scores


def test_math_500s_own_solutions_are_right(scores):
    rows = read_rows(shared_data("math/math500.jsonl"))
    got = scores("math_500", rows, [row["solution"] for row in rows])
    assert [name for name, score in got.items() if score != 1] == []


def test_math_500s_solutions_are_wrong_for_the_next_problem(scores):
    rows = read_rows(shared_data("math/math500.jsonl"))
    others = rows[1:] + rows[:1]
    got = scores("math_500", rows, [other["solution"] for other in others])
    for row, other in zip(rows, others, strict=True):
        assert got[row["unique_id"]] == (
            row["answer"].removeprefix("x=") == other["answer"].removeprefix("x=")
        )


def test_aime_2024s_answers_are_right(scores):
    rows = read_rows(shared_data("math/aime24.jsonl"))
    closing = "Therefore, the final answer is: $\\boxed{%d}$. I hope it is correct"
    assert set(scores("aime24", rows, [closing % int(row["answer"]) for row in rows]).values()) == {1}


def test_programs_on_standard_input_get_livecodebenchs_verdicts(scores):
    programs = read_rows(shared_data("code/graded-programs.jsonl"))
    rows = []
    for program in programs:
        tests = [(test["input"], test["output"]) for test in program["verification_info"]["test_cases"]]
        rows.append(lcb_row(program["id"], tests[:1], tests[1:]))
    got = scores("lcb", rows, [program["completion"] for program in programs])
    differing = {program["id"] for program in programs if got[program["id"]] != program["expected"]}
    # Its largest example needs about 7 s on a 2.6 GHz core, and the protocol allows 6.
    assert differing <= {"abc311_e-accepted"}


def _values(text):
    """The JSON values in `nums = [1, 2], k = 3`, or in one bare value."""
    values, decoder = [], json.JSONDecoder()
    while text := re.sub(r"^[\s,]*(\w+\s*=\s*)?", "", text):
        value, end = decoder.raw_decode(text)
        values.append(json.dumps(value))
        text = text[end:]
    return "\n".join(values)


def test_accepted_functions_pass_the_examples_of_their_statements(scores):
    accepted = [
        row for row in read_rows(shared_data("code/lcb-leetcode-submissions.jsonl")) if row["graded_list"][0]
    ]
    rows = []
    for row in accepted:
        tests = [
            (_values(given), _values(wanted)) for given, wanted in _EXAMPLE.findall(row["question_content"])
        ]
        assert tests, row["question_id"]
        function = re.search(r"def (\w+)\(self", row["starter_code"])[1]
        rows.append(lcb_row(row["question_id"], tests[:1], tests[1:], function=function))
    got = scores("lcb", rows, [row["output_list"][0] for row in accepted])
    assert [name for name, score in got.items() if score != 1] == []
