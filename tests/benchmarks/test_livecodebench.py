"""LiveCodeBench's releases, its packed tests, and both kinds of problem in a real sandbox."""

import os

import pytest

from benchmarks.bench import benchmark, lcb_row, packed, problems_of, run
from grpo_api.errors import InputError, Outage
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.data.benchmark_files import release_files
from rewards.harness import ADD, closed_port, fenced, http_reply, service
from support.runs import write_rows

pytestmark = pytest.mark.xdist_group("benchmarks")

SUM = lcb_row("sum", [("1 2\n", "3\n")], [("20 22\n", "42\n")])
ENDS = lcb_row("ends", [('[3, 1, 2]\n"x"', '[1, "x"]')], [('[5]\n"7"', '[5, "7"]')], function="ends")


def graded(tmp_path, graders, row, *programs):
    answers = [{"question_id": row["question_id"], "completion": program} for program in programs]
    path, given = write_rows(tmp_path / "lcb.jsonl", [row]), write_rows(tmp_path / "given.jsonl", answers)
    [result], summary = run(tmp_path / "out", "lcb", graders=graders, path=path, completionsPath=given)
    return result.values, summary


@pytest.mark.parametrize(
    ("name", "fields", "numbers"),
    [
        ("lcb", {}, ["4", "5"]),
        ("lcb_v4", {}, ["4"]),
        ("lcb_v4", {"startDate": "2024-08-01"}, ["4"]),
        ("lcb", {"release": "v1"}, [""]),
        ("lcb", {"release": "v2_v4"}, ["2", "3", "4"]),
        ("lcb", {"release": "release_v3"}, ["", "2", "3"]),
        ("lcb", {"endDate": "2024-08-01"}, ["", "2", "3", "4", "5", "6"]),
    ],
)
def test_the_files_of_a_release(name, fields, numbers):
    assert release_files(benchmark(name, **fields)) == [f"test{number}.jsonl" for number in numbers]


def test_a_window_includes_both_its_days_across_the_files_of_a_folder(tmp_path):
    days = ["2024-07-31T23:59:59", "2024-08-01T00:00:00", "2024-08-31T19:30:00", "2024-09-01T00:00:00"]
    rows = [{**SUM, "question_id": day, "contest_date": day} for day in days]
    write_rows(tmp_path / "test.jsonl", rows[:2])
    write_rows(tmp_path / "test2.jsonl", rows[2:])
    found = problems_of(
        "lcb", path=tmp_path, release="release_v2", startDate="2024-08-01", endDate="2024-08-31"
    )
    assert [problem.id for problem in found.problems] == days[1:3]
    with pytest.raises(InputError, match="no problem between startDate and endDate"):
        problems_of("lcb", path=tmp_path, release="v1", startDate="2025-01-01")
    with pytest.raises(InputError, match="picks files from a folder"):
        problems_of("lcb", path=tmp_path / "test.jsonl", release="v1")


def test_the_prompt_has_the_starter_code_or_asks_for_standard_input(tmp_path):
    found = problems_of("lcb", path=write_rows(tmp_path / "lcb.jsonl", [SUM, ENDS]))
    stdin, call = (problem.prompt.messages[0]["content"] for problem in found.problems)
    assert "Question: Solve sum.\n\nRead the inputs from stdin" in stdin
    assert call.endswith(f"```python\n{ENDS['starter_code']}\n```\n\n")


def test_packed_tests_can_load_no_object(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = write_rows(tmp_path / "lcb.jsonl", [{**SUM, "private_test_cases": packed(MakesFolder())}])
    with pytest.raises(InputError, match=r"line 1.*private_test_cases.*would load \w+\.mkdir"):
        problems_of("lcb", path=path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("cell", [packed([1]), packed("{}x"), SUM["private_test_cases"][:-12], "?", "[1]"])
def test_damaged_tests_are_refused_before_anything_is_generated(tmp_path, cell):
    with pytest.raises(InputError, match=r"line 1.*private_test_cases"):
        problems_of("lcb", path=write_rows(tmp_path / "lcb.jsonl", [{**SUM, "private_test_cases": cell}]))


def test_a_program_must_pass_the_private_tests_too(tmp_path, sandbox):
    implicit = "print(reduce(operator.add, map(int, sys.stdin.buffer.readline().split())))"
    values, summary = graded(tmp_path, sandbox, SUM, fenced(ADD), fenced(implicit), fenced("print(3)"), ADD)
    assert values == [1, 1, 0, 0]
    assert summary.pass_at_k == pytest.approx({1: 1 / 2, 2: 5 / 6, 4: 1})
    assert summary.counts == {"no_code": 1}


def test_a_method_is_called_with_one_argument_for_each_line(tmp_path, sandbox):
    start = "class Solution:\n    def ends(self, numbers: List[int], tag: str):\n        return "
    bodies = ["nsmallest(1, numbers)[0], tag", "[min(numbers), 'x']"]
    assert graded(tmp_path, sandbox, ENDS, *(fenced(start + body) for body in bodies))[0] == [1, 0]


def test_a_sandbox_that_is_away_gives_no_score(tmp_path):
    with closed_port() as url, pytest.raises(Outage, match="no connection could be made"):
        graded(tmp_path, Graders(url, retry_seconds=0.001), SUM, fenced(ADD))
    assert not (tmp_path / "out/results.jsonl").exists()


def test_one_program_that_is_never_graded_gives_no_score_rather_than_a_lower_one(tmp_path, sandbox):
    port = int(sandbox.sandbox_url.rpartition(":")[2])

    def choose(request):
        return http_reply(500) if any("unlucky" in each["source"] for each in request["programs"]) else port

    programs = [fenced(f"{ADD} # {word}") for word in ("unlucky", *range(20))]
    with service(choose) as url, pytest.raises(Outage, match="on 1 completions"):
        graded(tmp_path, Graders(url, sandbox.sandbox_token, 1, 60, 0.001), SUM, *programs)


def test_a_short_outage_changes_nothing(tmp_path, sandbox):
    replies = iter([http_reply(500)] * 7)
    with service(lambda _: next(replies, int(sandbox.sandbox_url.rpartition(":")[2]))) as url:
        assert graded(tmp_path, Graders(url, sandbox.sandbox_token, 1, 60, 0.001), SUM, fenced(ADD))[0] == [1]
