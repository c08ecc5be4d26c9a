"""Reading each benchmark's problems, and files of completions."""

import json
import re

import pytest

from benchmarks.bench import LETTER, problems_of, run, sums
from grpo_api.errors import InputError
from grpo_trainer.benchmarks.gpqa import chosen_letter
from grpo_trainer.core.errors import RewardError
from support.runs import write_rows


def gpqa_rows(count):
    wrong = {f"Incorrect Answer {n}": f"wrong {n}\n" for n in (1, 2, 3)}
    return [{"Question": f"Which {{{n}}}?", "Correct Answer": "right", **wrong} for n in range(count)]


def graded(tmp_path, completions, rows=None, name="answers.jsonl", **fields):
    path, answers = write_rows(tmp_path / "held-out.jsonl", rows or sums(3)), tmp_path / name
    answers.write_text(completions) if isinstance(completions, str) else write_rows(answers, completions)
    return run(tmp_path / "out", "custom", path=path, completionsPath=answers, **{"reward": LETTER, **fields})


def test_maths_is_asked_in_the_protocols_words_and_leading_zeros_are_read(tmp_path):
    (path := tmp_path / "aime.csv").write_text(
        "id,problem,answer\n7,Find $\\frac{50}{2}$.,025\n8.0,Find 4.,004\n"
    )
    first, _ = problems_of("aime24", path=path, systemPrompt="Think.").problems
    assert [message["role"] for message in first.prompt.messages] == ["system", "user"]
    assert re.fullmatch(
        r"Solve the .*\\boxed\{ANSWER\}.*\n\nFind \$\\frac\{50\}\{2\}\$\.",
        first.prompt.messages[1]["content"],
    )
    closing = "Therefore, the final answer is: $\\boxed{25}$. I hope it is correct"
    answers = write_rows(tmp_path / "answers.jsonl", [{"id": n, "completion": closing} for n in (7, 8.0)])
    results, summary = run(tmp_path / "out", "aime24", path=path, completionsPath=answers)
    assert ([result.score for result in results], summary.score) == ([1, 0], 0.5)


def test_gpqa_spreads_the_right_option_the_same_way_every_time(tmp_path):
    path = write_rows(tmp_path / "gpqa.jsonl", gpqa_rows(40))
    problems = problems_of("gpqa", path=path).problems
    assert problems == problems_of("gpqa", path=path, seed=5).problems
    letters = [
        re.search(r"^([A-D])\) right$", each.prompt.messages[0]["content"], re.M)[1] for each in problems
    ]
    assert set(letters) == set("ABCD")
    right = write_rows(tmp_path / "right.jsonl", [{"completion": f"Answer: {letter}"} for letter in letters])
    always = write_rows(tmp_path / "always.jsonl", [{"completion": "Answer: B"}] * 40)
    thought = write_rows(tmp_path / "thought.jsonl", [{"completion": "<think>Answer: B"}] * 40)
    scores = [
        run(tmp_path, "gpqa", path=path, completionsPath=file)[1].score for file in (right, always, thought)
    ]
    assert scores == [1, letters.count("B") / 40, 0]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("So.\nAnswer: C", "C"),
        ("**Answer:** (B)", "B"),
        ("**Final Answer**: $D$", "D"),
        ("ANSWER: $\\boxed{\\text{A}}$", "A"),
        ("Thus \\(\\boxed{C}\\).", "C"),
        ("The correct answer is option B, because A is too large.", "B"),
        ("Answer: A\nNo, wait.\nAnswer: D) 12 eV", "D"),
        ("answer: c", "C"),
        ("<answer>\nB\n</answer>", "B"),
        ("Answer: A or B", None),
        ("Answer: $LETTER", None),
        ("Answer: Chlorine", None),
        ("The answer is a matter of taste.", None),
        ("The answer is D-glucose", None),
        ("A) and B) both fail", None),
        ("", None),
    ],
)
def test_the_chosen_letter(reply, letter):
    assert chosen_letter(reply) == letter


def test_problems_without_distinct_ids_are_numbered_and_empty_prompts_are_counted(tmp_path):
    rows = [{"id": 1, "prompt": text} for text in ("a", " ", "b", "c")]
    found = problems_of("custom", path=write_rows(tmp_path / "rows.jsonl", rows), reward=LETTER, limit=2)
    assert ([problem.id for problem in found.problems], found.empty) == (["1", "2"], 1)


@pytest.mark.parametrize(
    ("name", "rows", "fields", "message"),
    [
        (
            "custom",
            [{"prompts": "a"}],
            {"reward": LETTER},
            "line 1.*no column 'prompt'.*'prompts', or set promptColumn",
        ),
        (
            "custom",
            [{"prompt": "a"}],
            {"reward": {"name": "accuracy"}},
            "no column 'solution'.*reward's column",
        ),
        ("custom", [{"prompt": {"a": 1}}], {"reward": LETTER}, "line 1.*'prompt' is no prompt"),
        ("math_500", [{"problem": "a", "answer": 0}, {"problem": "b"}], {}, "line 2.*'answer' is empty"),
        ("gpqa", [{"Question": "a"}], {}, "no column 'Correct Answer'"),
        ("aime25", [], {}, "has no rows"),
        ("custom", [{"prompt": ""}], {"reward": LETTER}, "nothing in its column 'prompt'"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained(tmp_path, name, rows, fields, message):
    with pytest.raises(InputError, match=message):
        problems_of(name, path=write_rows(tmp_path / "rows.jsonl", rows), **fields)


def test_a_file_that_changes_before_grading_is_noticed(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", sums(3))
    found = problems_of("custom", path=path, reward=LETTER)
    write_rows(path, sums(3)[::-1])
    with pytest.raises(InputError, match="changed while"):
        list(found.with_columns())


def test_rows_with_one_id_are_samples_and_every_problem_weighs_the_same(tmp_path):
    rows = "id;completion\nsum-2;yes\nsum-0;yes\nsum-0;\nsum-1;1\nsum-0;yes\nsum-0;2\n"
    results, summary = graded(tmp_path, rows, name="answers.csv", reward={**LETTER, "weight": 2})
    assert [result.values for result in results] == [[2, 0, 2, 0], [0], [2]]
    assert (summary.score, summary.problem_count, summary.completions) == (1, 3, 6)


def test_completions_for_problems_beyond_the_limit_are_passed_over(tmp_path):
    assert (
        graded(tmp_path, [{"id": f"sum-{n}", "completion": "a"} for n in range(3)], limit=2)[1].completions
        == 2
    )


@pytest.mark.parametrize(
    ("completions", "message"),
    [
        (
            [{"id": "sum-0", "completion": "a"}],
            "2 of the 3 problems have no completion, first the id 'sum-1'",
        ),
        ([{"id": "sum-9", "completion": "a"}], "line 1: no problem has the id 'sum-9'"),
        ([{"completion": "a"}], "1 rows for 3 problems, and no column 'id'"),
        ([{"id": "sum-0", "output": "a"}], "no column 'completion', only 'id', 'output'"),
        ([{"id": "sum-0", "completion": None}], "line 1: `completion` is null"),
        ([{"id": "sum-0", "completion": ["a", "b"]}], "Give one text"),
    ],
)
def test_a_file_of_completions_that_cannot_be_used_is_explained(tmp_path, completions, message):
    with pytest.raises(InputError, match=message):
        graded(tmp_path, completions)


def test_completions_that_a_reward_cannot_value_are_wrong_and_counted(tmp_path, monkeypatch):
    (tmp_path / "own_rewards.py").write_text("def told(value, **_):\n    return value\n")
    monkeypatch.syspath_prepend(tmp_path)
    reward = {"name": "custom", "function": "own_rewards:told"}

    def told(*values):
        rows = [{"prompt": "a", "value": value} for value in values]
        return graded(tmp_path, [{"completion": "b"}] * len(rows), rows, reward=reward)[1]

    summary = told(0.75, None, 1.5)
    assert (summary.score, summary.problem_count, summary.counts) == (0.75, 3, {"no_value": 1})
    assert json.loads((tmp_path / "out/results.jsonl").read_text().splitlines()[1])["score"] == 0
    assert told(None, None).score == 0
    summary = told(1, "high")
    assert (summary.score, summary.counts) == (0.5, {"reward_errors": 1})
    with pytest.raises(RewardError, match=r"failed on every completion: reward told .* returned 'high'"):
        told("high", "high")
