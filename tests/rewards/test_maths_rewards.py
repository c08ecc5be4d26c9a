"""accuracy, length and cosine, through the worker processes."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from grpo_trainer.core.errors import RewardError
from rewards.harness import grade, make_grader, sample, tagged

# Sympy works on the first in Python for minutes. The second holds it in one call into C.
SLOW_IN_PYTHON = r"\boxed{\sqrt{3^{40000} + 2}}"
SLOW_IN_C = r"\boxed{x^{x^{x^{x^x}}}}"


@pytest.fixture(scope="module")
def grader():
    with make_grader(["accuracy", "length", "cosine", "format"]) as shared:
        yield shared


def scores_of(grader, *samples):
    return grader.settle(grader.grade(samples))


def accuracy(grader, *samples):
    return [row[0] for row in scores_of(grader, *samples).values]


def workers():
    """The maths workers that this process has started."""
    children = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has just ended.
            children.update(map(int, (task / "children").read_text().split()))
    return {pid for pid in children if b"maths.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()}


def test_gold_of_any_type_is_read(grader):
    golds = [25, 25.0, "025", ["25"], "So it is $\\boxed{25}$.", "5 * 5\n#### 25"]
    assert accuracy(grader, *(sample(r"\boxed{25}", solution=gold) for gold in golds)) == [1] * len(golds)
    assert accuracy(grader, sample("0", solution=0), sample("0.3", solution=0.1 + 0.2)) == [1, 1]
    assert accuracy(grader, sample("0.0000001", solution=1e-7), sample("0", solution=1e-7)) == [1, 0]


def test_only_what_follows_the_thinking_counts(grader):
    assert accuracy(
        grader,
        sample(tagged("7", thought=r"\boxed{8}"), solution=7),
        sample(r"\boxed{8}</think>It is 7.", solution=7, think_opened=True),
        sample(tagged("8", thought=r"\boxed{7}"), solution=7),
        sample(r"<think>\boxed{7}</think>I give up.", solution=7),
        sample(r"<think>\boxed{7}", solution=7),
        sample(r"\boxed{7}", solution=7, think_opened=True),
        sample(r"[THINK]\boxed{8}[/THINK]It is 7.", solution=7),
        sample(r"[THINK]\boxed{7}[/THINK]I give up.", solution=7),
        sample(r"[THINK]\boxed{7}", solution=7),
    ) == [1, 1, 0, 0, 0, 0, 1, 0, 0]


def test_a_row_without_a_gold_keeps_its_other_rewards(grader):
    golds = [None, "", float("nan"), [], "N/A"]
    scores = scores_of(grader, *(sample(tagged("7"), solution=gold) for gold in golds))
    assert scores.values == [[None, None, None, 1]] * 5
    assert scores.counts["unreadable_gold"] == 5


def test_a_row_with_an_object_for_a_gold_is_dropped(grader, caplog):
    scores = scores_of(grader, *(sample(tagged("7"), solution=gold) for gold in [{"value": 7}, 7]))
    assert (scores.values[0], scores.values[1][0]) == ([None] * 4, 1)
    assert scores.counts["bad_rows"] == 1
    assert "column 'solution' holds {'value': 7}, which is an object" in caplog.text


def test_a_gold_that_is_not_understood_still_tells_right_from_wrong(grader):
    gold = r"$2 \star \dfrac{1}{x}$"
    replies = [r"\boxed{2\star\frac1x}", r"\boxed{3\star\frac1x}", r"\boxed{2}", ""]
    assert accuracy(grader, *(sample(reply, solution=gold) for reply in replies)) == [1, 0, 0, 0]


def test_any_of_a_list_of_golds_is_right(grader):
    replies = ["0.5", "3", "4", "0.5 or 3"]
    assert accuracy(grader, *(sample(reply, solution=["1/2", 3]) for reply in replies)) == [1, 1, 0, 0]


def test_length_is_relative_to_the_group_over_all_ranks(grader):
    def answer(number, length, group):
        return sample(f"<answer>{number}</answer>".rjust(length), solution=7, group=group)

    one_rank = grader.grade([answer(7, 20, 0), answer(8, 20, 0), answer(7, 900, 1)])
    other_rank = grader.grade([answer(7, 45, 0), answer(8, 120, 0), answer(7, 900, 1)])
    scores = grader.settle(pickle.loads(pickle.dumps(one_rank + other_rank)))
    assert [row[1] for row in scores.values] == [0.5, 0, 0, 0.25, -0.5, 0]


def test_cosine_follows_its_parameters():
    reward = {"name": "cosine", "maxCharacters": 40, "minValueWrong": 0, "maxValueCorrect": 2, "column": "a"}
    samples = [sample(text.rjust(length), a=7) for text in "78" for length in (20, 80)]
    assert [row[0] for row in grade([reward], samples).values] == pytest.approx([1.25, 0.5, -0.25, -0.5])


def test_grading_works_from_any_thread(grader):
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda gold: accuracy(grader, sample("7", solution=gold)), [7, 8, 7, 9])
    assert list(results) == [[1], [0], [1], [0]]


def test_no_answer_can_hang_a_step_or_cost_another_its_reward():
    texts = ["1", SLOW_IN_PYTHON, "1.0", SLOW_IN_C, "1.00", r"\boxed{9^{9^{9^9}}}", r"\boxed{(10^9)!}"]
    samples = [sample(text, solution=1) for text in texts] + [sample("1", solution=SLOW_IN_PYTHON)]
    samples.append(sample(SLOW_IN_PYTHON, solution=SLOW_IN_PYTHON))
    scores = grade([{"name": "accuracy", "timeoutSeconds": 0.3}], samples)
    assert scores.values == [[1], [0], [1], [0], [1], [0], [0], [0], [1]]
    assert scores.counts["math_timeouts"] >= 1
    assert scores.counts["outages"] == 0


def test_a_killed_worker_changes_no_reward_and_none_outlives_the_grader():
    others = workers()
    with make_grader(["accuracy"]) as grader:
        accuracy(grader, sample("7", solution=7))
        (worker,) = workers() - others
        os.kill(worker, signal.SIGKILL)
        assert accuracy(grader, sample("7", solution=7), sample("8", solution=7)) == [1, 0]
    assert workers() == others


def test_workers_do_not_import_the_callers_script(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys\n"
        "from grpo_api.rewards import Reward\n"
        "from grpo_trainer.rewards.grader import Grader, GradingContext, Sample\n"
        "grader = Grader([Reward(name='accuracy')], GradingContext(1))\n"
        "scores = grader.settle(grader.grade([Sample([], '7', [], {'solution': 7}, 0)]))\n"
        "print(scores.values, sorted({'sympy', 'torch'} & set(sys.modules)))\n"
    )
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120, check=True)
    assert ran.stdout == "[[1.0]] []\n"


def test_a_missing_column_is_named(grader):
    message = r"accuracy needs the column 'solution', but the row has 'answer'.*`column`"
    with pytest.raises(RewardError, match=message) as raised:
        grader.grade([sample("7", solution=7), sample("7", answer=7)])
    assert raised.value.sample == 1
