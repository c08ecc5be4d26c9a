"""Users' reward functions that raise, hang or crash."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RewardError
from grpo_trainer.rewards.mishaps import FailureWatch, Tally, require_a_success
from grpo_trainer.rewards.samples import Mark
from rewards.harness import MINE, grade, make_grader, sample
from support.local import eventually

pytestmark = pytest.mark.slow

# The value of a completion is its number less the least of its group, so it shows who was graded together.
COMPARING = """
import ctypes, os, re, sys, time
def mine(completions, row, log_extra, **_):
    texts = [each[0]["content"] for each in completions]
    if "bad" in texts:
        {fault}
    log_extra("text", texts)
    least = [min(int(text) for text, r in zip(texts, row) if r == own) for own in row]
    return [int(text) - low + 1 for text, low in zip(texts, least)]
"""


@pytest.mark.parametrize(
    ("fault", "event", "words"),
    [
        ("1 / 0", "reward_errors", "raised ZeroDivisionError: division by zero"),
        ("sys.exit(0)", "reward_errors", "raised SystemExit"),
        ("os._exit(0)", "reward_errors", "ended its process with status 0"),
        ("ctypes.string_at(0)", "reward_errors", "ended its process with signal 11"),
        ("return 1.0", "reward_errors", "returned 1.0, where a list"),
        ("return [1.0] * 99", "reward_errors", "returned 99 values"),
        ("time.sleep(600)", "reward_timeouts", "was stopped after 0.5 s"),
        ("re.match('(a+)+b', 'a' * 99)", "reward_timeouts", "was stopped after 0.5 s"),
    ],
)
def test_a_failure_costs_only_its_completion(define, caplog, fault, event, words):
    define(COMPARING.format(fault=fault))
    texts = [["5", "7"], ["3", "bad", "6"], ["2", "9"]]
    samples = [sample(text, group=row, row=row) for row, group in enumerate(texts) for text in group]
    logged = {}
    with make_grader([MINE | {"timeoutSeconds": 0.5}, "reasoning_steps"]) as grader:
        scores = grader.settle(grader.grade(samples, {"log_extra": logged.__setitem__}))
    assert scores.values == [[value, 0] for value in (1, 3, 1, 0, 4, 1, 8)]
    assert {name for name, count in scores.counts.items() if count} == {event}
    assert scores.counts[event] == 1
    assert logged == {"text": ["5", "7", "3", None, "6", "2", "9"]}
    assert f"reward mine (my_rewards:mine) {words}" in caplog.text


def test_the_log_has_the_traceback_of_the_users_code_alone(define, caplog):
    define(
        "def read(text):\n    return int(text)\nasync def mine(solution_str):\n    return read(solution_str)"
    )
    assert grade([MINE], [sample("2"), sample("two")]).values == [[2], [0]]
    assert "line 4, in mine" in caplog.text
    assert "line 2, in read\n    return int(text)" in caplog.text
    assert "calling.py" not in caplog.text


@pytest.mark.parametrize(("weight", "worst"), [(1, -3), (-1, 2)])
def test_breaking_a_function_is_never_better_than_being_judged_by_it(define, weight, worst):
    define("def mine(value, **_): return value")
    samples = [sample("a", value=value) for value in (-3, 2, "high", float("inf"))]
    assert grade([MINE | {"weight": weight}], samples).values == [[-3], [2], [worst], [worst]]


@pytest.mark.parametrize(
    ("error", "is_outage"),
    [
        ("ConnectionRefusedError()", True),
        ("httpx.ReadTimeout('')", True),
        ("httpx.HTTPStatusError('', request=None, response=httpx.Response(429))", True),
        ("httpx.HTTPStatusError('', request=None, response=httpx.Response(400))", False),
    ],
)
def test_a_service_that_is_away_is_never_a_wrong_answer(define, error, is_outage):
    define(f"""
        import httpx
        def mine(solution_str):
            if solution_str == "b":
                raise {error}
            return 1
    """)
    scores = grade([MINE, "format"], [sample("a"), sample("b")])
    assert scores.values == [[1, 0], [None, None] if is_outage else [0, 0]]
    assert scores.counts["outages"] == is_outage


def test_the_deadline_also_ends_what_the_function_has_started(define, tmp_path):
    define(f"""
        import os, pathlib, subprocess
        def mine(**_):
            child = subprocess.Popen(["sleep", "600"])
            pathlib.Path({str(tmp_path / "pids")!r}).write_text(f"{{os.getpid()}} {{child.pid}}")
            child.wait()
    """)

    def is_gone(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    with make_grader([MINE | {"timeoutSeconds": 0.5}]) as grader:
        assert grader.grade([sample("a")])[0].marks[0].event == "reward_timeouts"
        eventually(lambda: all(map(is_gone, (tmp_path / "pids").read_text().split())), 20)


def test_a_batch_that_is_only_slow_loses_nothing(define):
    define("""
        import time
        def mine(completions, **_):
            time.sleep(0.06 * len(completions))
            return [len(completions)] * len(completions)
    """)
    with make_grader([MINE | {"timeoutSeconds": 0.4}]) as grader:
        samples = [sample("a") for _ in range(8)]
        assert [grader.settle(grader.grade(samples)).values for _ in range(2)] == [[[8]] * 8] * 2


def test_a_slow_function_is_not_stopped_again_for_each_group(define, tmp_path):
    define(f"""
        import time
        with open({str(tmp_path / "imports")!r}, "a") as file:
            file.write(".")
        def mine(completions, **_):
            time.sleep(0.1 * len([each[0]["content"] for each in completions]))
            return [len(completions)] * len(completions)
    """)
    samples = [sample("a", group=at // 2) for at in range(12)]
    assert grade([MINE | {"timeoutSeconds": 1}], samples).values == [[2]] * 12
    assert len((tmp_path / "imports").read_text()) < 6


def test_episodes_call_side_by_side_and_one_that_hangs_costs_no_other(define):
    define("""
        import re, threading
        meeting = threading.Barrier(3)
        def mine(solution_str):
            if solution_str == "meet":
                meeting.wait()
            if solution_str == "hang":
                re.match("(a+)+b", "a" * 99)
            return 1
    """)
    with make_grader([MINE | {"timeoutSeconds": 0.5}]) as grader, ThreadPoolExecutor(8) as threads:

        def marks(texts):
            return [
                mark.value for mark in threads.map(lambda t: grader.grade([sample(t)])[0].marks[0], texts)
            ]

        assert marks(["meet"] * 3) == [1] * 3
        assert marks(["a", "b", "hang", "c", "d", "e"]) == [1, 1, None, 1, 1, 1]


def test_episodes_can_use_a_function_that_needs_the_main_thread(define):
    define("""
        import signal, time
        def mine(solution_str):
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            time.sleep(0.02)
            return 1
    """)
    with make_grader([MINE]) as grader, ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda _: grader.grade([sample("a")])[0].marks[0].value, range(6))) == [1] * 6


def tally(failed, graded=4, event="reward_errors"):
    failure = Mark(None, event, detail="reward mine raised KeyError.\nTraceback")
    return Tally("mine", graded, failed=failed, last_failure=failure if failed else None)


def test_only_failure_on_most_of_three_batches_in_a_row_ends_a_run():
    watch = FailureWatch(100)
    for ranks in ([4, 4], [4, 1], [4, 0], [3, 3], [4, 4]):
        watch.note_batch(map(tally, ranks))
    with pytest.raises(RewardError, match=r"3 batches in a row \(5 of 8 in the last\): .*KeyError\. Fix"):
        watch.note_batch(map(tally, [1, 4]))


def test_a_service_that_stays_away_is_worth_another_attempt():
    with pytest.raises(Outage):
        FailureWatch(1).note_batch([tally(4, event="outages")])


def test_scoring_needs_one_success():
    require_a_success([tally(4), tally(3)])
    with pytest.raises(RewardError, match="failed on every completion"):
        require_a_success([tally(4), tally(4)])
