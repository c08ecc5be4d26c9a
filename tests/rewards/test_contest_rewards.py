"""cf_code and ioi_code, on small problems in the formats of open-r1/codeforces and open-r1/ioi."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from grpo_api.rewards import Reward
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.code.reading import why_unusable
from rewards.harness import ADD, SUMS, fenced, grade, run_score, sample, values
from support.router import needs_compiler

pytestmark = pytest.mark.slow

CODEFORCES = {
    "id": "12/A",
    "official_tests": SUMS["test_cases"],
    "time_limit": 2.0,
    "memory_limit": 256.0,
    "input_mode": "stdio",
    "generated_checker": None,
    "interaction_format": None,
    "language": "python",
}
ANY_MULTIPLE = (
    "import sys\n_, wanted, got = (open(path).read() for path in sys.argv[1:])\n"
    "print(int(int(got) % int(wanted) == 0))"
)

IOI = {
    "id": "twice",
    "year": "2024",
    "score_precision": 2,
    "time_limit": 1.0,
    "memory_limit": 2**31,
    "task_type": "Batch",
    "test_names": ["01", "02"],
    "test_cases": [["1\n", "2\n"], ["3\n", "6\n"]],
}
HEADER = ["graders/twice.h", "int twice(int n);"]
GRADER = """#include <cstdio>
#include "twice.h"
int main() { int n; scanf("%d", &n); printf("%d\\n", twice(n)); }"""
SHARE_OF_EXPECTED = """#include <cstdio>
int main(int, char** path) {
    double wanted, got;
    fscanf(fopen(path[2], "r"), "%lf", &wanted);
    fscanf(fopen(path[3], "r"), "%lf", &got);
    printf("%f\\n", got / wanted);
}"""
MANAGER = """#include <cstdio>
int main(int, char** path) {
    int n, got = 0;
    scanf("%d", &n);
    FILE* to = fopen(path[2], "w");
    FILE* from = fopen(path[1], "r");
    fprintf(to, "%d\\n", n);
    fflush(to);
    fscanf(from, "%d", &got);
    printf("%d\\n", got == 2 * n);
}"""
RIGHT = fenced("int twice(int n) { return max(n, 0) * 2; }", "cpp")
ONE_MORE = fenced("int twice(int n) { return n + 1; }", "cpp")


def codeforces(code, **changes):
    return sample(fenced(code) if code else "No idea.", **{**CODEFORCES, **changes})


def write_parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)


def stored_ioi_tests(problem="twice", factor=2):
    return [
        {"problem_id": problem, "test_name": f"0{n}", "test_input": str(n), "test_output": str(n * factor)}
        for n in (1, 2)
    ] + [{"problem_id": problem, "test_name": "of another subtask", "test_input": "1", "test_output": "0"}]


def test_the_scoring_modes_of_cf_code(router):
    rewards = [
        "cf_code",
        *({"name": "cf_code", "scoringMode": m, "alias": m} for m in ("pass_fail", "partial")),
    ]
    samples = [codeforces(code) for code in (ADD, "print(2)", "print(", None)]
    scores = grade(rewards, samples, sandbox_url=router.url)
    assert scores.values == [[1.1, 1, 1], [0.025, 0, 0.25], [-0.1] * 3, [-1] * 3]


def test_a_checker_decides(router):
    samples = [codeforces(f"print({number})", generated_checker=ANY_MULTIPLE) for number in (60, 7, "'x'")]
    assert values("cf_code", samples, sandbox_url=router.url) == [1.1, 0, 0]


def test_a_broken_checker_takes_the_completion_out_of_its_group(router):
    samples = [codeforces("print(60)", generated_checker="raise OSError")]
    scores = grade(["cf_code", "format"], samples, sandbox_url=router.url)
    assert scores.values == [[None, None]]
    assert scores.counts["broken_tests"] == 1


def test_problems_on_files_and_interactive_ones(router):
    code = "open('output.txt', 'w').write(str(sum(map(int, open('input.txt').read().split()))))"
    samples = [codeforces(code, input_mode="file"), codeforces(ADD, interaction_format="Ask queries.")]
    assert values("cf_code", samples, sandbox_url=router.url) == [1.1, None]


def test_generated_tests_are_added_to_the_official_ones(router, tmp_path):
    rows = [{"problem_id": problem, "input": "5 5", "output": "11"} for problem in ("12/A", "12/B")]
    write_parquet(tmp_path / "test_cases_0012.parquet", rows)
    reward = {"name": "cf_code", "scoringMode": "partial", "testsPath": str(tmp_path)}
    assert values(reward, [codeforces(ADD), codeforces(ADD, id="13/A")], sandbox_url=router.url) == [0.8, 1]
    with pytest.raises(RewardError, match="holds no Parquet file"):
        values({**reward, "testsPath": str(tmp_path / "typo")}, [codeforces(ADD)], sandbox_url=router.url)


@needs_compiler
def test_cf_code_runs_cpp_without_its_includes(router):
    code = fenced("int main() { int a, b; cin >> a >> b; cout << a + b; }", "cpp")
    assert values("cf_code", [sample(code, **{**CODEFORCES, "language": None})], sandbox_url=router.url) == [
        1.1
    ]


@needs_compiler
def test_ioi_code_is_the_lowest_score_of_the_subtask(router):
    files = [HEADER, ["graders/grader.cpp", GRADER], ["checker/checker.cpp", SHARE_OF_EXPECTED]]
    samples = [sample(text, grader_files=files, **IOI) for text in (RIGHT, ONE_MORE, "No idea.")]
    assert values("ioi_code", samples, sandbox_url=router.url) == [1, 0.67, 0]


@needs_compiler
def test_ioi_tests_may_lie_in_a_folder(router, tmp_path):
    write_parquet(tmp_path / "2024" / "train.parquet", stored_ioi_tests() + stored_ioi_tests("other", 3))
    write_parquet(tmp_path / "2025" / "train.parquet", stored_ioi_tests(factor=3))
    reward = {"name": "ioi_code", "testsPath": str(tmp_path)}
    row = {**IOI, "test_cases": None, "grader_files": [HEADER, ["graders/grader.cpp", GRADER]]}
    assert values(reward, [sample(RIGHT, **row)], sandbox_url=router.url) == [1]
    lacking = grade([reward], [sample(RIGHT, **{**row, "test_names": ["09"]})], sandbox_url=router.url)
    assert (lacking.values, lacking.counts["bad_rows"]) == ([[None]], 1)


def test_a_row_is_checked_without_fetching_its_stored_tests():
    row = {**IOI, "test_cases": None, "grader_files": []}
    assert why_unusable(Reward(name="ioi_code"), row) is None
    assert "nor a `year`" in why_unusable(Reward(name="ioi_code"), {**row, "year": None})
    reward = Reward(name="cf_code", testsPath="/no/such/folder")
    assert why_unusable(reward, {"id": "12/A", "official_tests": []}) is None
    assert "like 1873/A" in why_unusable(reward, {"id": "A", "official_tests": []})


@pytest.mark.slow
def test_a_hub_that_is_away_is_an_outage_and_no_bad_row(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    ran = run_score(
        tmp_path, [{**IOI, "test_cases": None, "grader_files": [], "completion": RIGHT}], "-r", "ioi_code"
    )
    assert (ran.returncode, "The Hub did not deliver" in ran.stderr) == (3, True), ran.stderr


@pytest.mark.acceptance
@needs_compiler
def test_ioi_tests_come_from_the_data_set_on_the_hub_by_default(router, tmp_path, monkeypatch):
    # The loader takes a folder with a data set's name before it asks the Hub.
    folder = tmp_path / "open-r1" / "ioi-test-cases"
    write_parquet(folder / "2024" / "train.parquet", stored_ioi_tests())
    (folder / "README.md").write_text("---\nconfigs:\n- config_name: '2024'\n  data_files: 2024/*\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    row = {**IOI, "test_cases": None, "grader_files": [HEADER, ["graders/grader.cpp", GRADER]]}
    assert values("ioi_code", [sample(RIGHT, **row), sample(ONE_MORE, **row)], sandbox_url=router.url) == [
        1,
        0,
    ]


@pytest.mark.acceptance
@needs_compiler
def test_a_communication_task_is_judged_by_its_manager(router):
    config = {"task_type_params": {"task_type_parameters_Communication_user_io": "std_io"}}
    files = [
        HEADER,
        ["graders/stub.cpp", GRADER],
        ["graders/manager.cpp", MANAGER],
        ["graders/grader_config.json", json.dumps(config)],
    ]
    row = {**IOI, "task_type": "Communication", "grader_files": files}
    assert values("ioi_code", [sample(RIGHT, **row), sample(ONE_MORE, **row)], sandbox_url=router.url) == [
        1,
        0,
    ]
