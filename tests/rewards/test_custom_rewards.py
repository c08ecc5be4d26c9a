"""Users' own reward functions."""

import sys
import textwrap

import pytest

from grpo_trainer.rewards.grader import RewardError
from rewards.harness import grade, make_grader, sample

MINE = {"name": "custom", "function": "my_rewards:mine"}


@pytest.fixture
def define(tmp_path, monkeypatch):
    def write(source):
        (tmp_path / "my_rewards.py").write_text(textwrap.dedent(source))
        monkeypatch.syspath_prepend(tmp_path)

    yield write
    sys.modules.pop("my_rewards", None)


def test_a_function_is_called_as_trl_calls_it(define):
    define("""
        def mine(prompts, completions, completion_ids, target, log_metric, **kwargs):
            log_metric("asked", prompts[0][0]["content"])
            return [
                len(ids) + (reply[0]["content"] == wanted) if wanted else None
                for reply, ids, wanted in zip(completions, completion_ids, target)
            ]
    """)
    logged = {}
    samples = [sample("a", tokens=2, target="a"), sample("b", tokens=5, target="a"), sample("c")]
    with make_grader([MINE, "format"]) as grader:
        grades = grader.grade(samples, {"log_metric": logged.__setitem__, "trainer_state": None})
        assert grader.settle(grades).values == [[3, 0], [5, 0], [None, 0]]
    assert logged == {"asked": "Question"}


def test_an_async_function_keeps_one_loop_for_the_whole_run(define):
    define("""
        import asyncio
        loops = set()
        async def mine(completions, **kwargs):
            loops.add(asyncio.get_running_loop())
            return [len(loops)] * len(completions)
    """)
    with make_grader([MINE]) as grader:
        assert [grader.settle(grader.grade([sample("a")])).values for _ in range(2)] == [[[1]], [[1]]]


def test_arrays_and_nan_are_understood(define):
    define("import numpy\ndef mine(**kwargs): return numpy.array([0.5, numpy.nan], dtype='float32')")
    assert grade([MINE], [sample("a"), sample("b")]).values == [[0.5], [None]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def other(): pass", "cannot be imported: AttributeError"),
        ("\nimport not_installed", r"No module named 'not_installed' \(.*my_rewards.py, line 2\)"),
        ("def mine(:", "cannot be imported: SyntaxError"),
        ("mine = 3", "is not a function"),
        ("def mine(completions): pass", r"cannot be called.*end with \*\*kwargs"),
        ("def mine(answer, **kwargs): pass", "missing a required argument: 'answer'"),
        ("def mine(**kwargs):\n    return 1 / 0", r"raised ZeroDivisionError.*my_rewards.py, line 2"),
        ("def mine(**kwargs): raise SystemExit(0)", "raised SystemExit"),
        ("async def mine(**kwargs): raise SystemExit(0)", r"exit\(0\) was called"),
        ("def mine(**kwargs): return 1.0", "returned float 1.0 for 2 completions"),
        ("def mine(**kwargs): return [1.0]", "returned 1 values for 2 completions"),
        ("def mine(**kwargs): return [1.0, '1']", "returned '1'. Return a finite number"),
        ("def mine(**kwargs): return [1.0, float('inf')]", "returned inf"),
    ],
)
def test_a_broken_function_ends_the_run_and_is_named(define, source, message):
    define(source)
    with pytest.raises(RewardError, match=rf"reward mine \(my_rewards:mine\) .*{message}"):
        grade([MINE], [sample("a"), sample("b")])
