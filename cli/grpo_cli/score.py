"""`grpo score`: applies rewards to completions in a file, with the grader that training uses."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_api.contract import Env
from grpo_api.errors import InputError, Outage
from grpo_api.rewards import Reward
from grpo_cli.entries import parse_reward
from grpo_cli.graders import chosen_router, keys_from_shell, maths_workers
from grpo_cli.streams import stdout_to_stderr

if TYPE_CHECKING:
    from grpo_trainer.rewards.grader import GradingContext, Scores
    from grpo_trainer.rewards.score_file import Row

_ROWS_AT_ONCE = 512
_ROWS_PER_MATHS_WORKER = 200

_NOTES = {
    "bad_rows": "had a row that a reward cannot use, and got no reward",
    "unreadable_gold": "had no gold answer, and got no value from a reward that needs one",
    "no_answer": "gave no final answer that can be read",
    "math_timeouts": "took too long to judge, and count as wrong",
    "math_undecided": "could not be evaluated, and count as wrong",
    "pattern_timeouts": "took too long to match the pattern, and count as not matching",
    "no_tests": "had no tests that can be run, and got no reward",
    "broken_tests": "had tests that the sandbox could not run, and got no reward",
    "no_code": "had no code block in the right language after the thinking",
    "compile_errors": "did not compile",
    "code_timeouts": "ran out of time in a test",
    "reward_errors": "made your function fail; in training they get the worst value of their group",
    "reward_timeouts": "took your function too long; in training they get the worst value of their group",
    "judge_unreadable": "got no clear score from the judge; in training they get its worst value",
    "judge_rejections": "were rejected by the judge's endpoint; in training they get its worst value",
    "judge_timeouts": "took the judge too long; in training they get its worst value",
    "outages": "could not be graded, through no fault of theirs",
}


def score(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A data file: `id`, `completion` and the data set's columns."),
    ],
    reward: Annotated[
        list[str],
        typer.Option(
            "--reward",
            "-r",
            metavar="NAME",
            help="A reward: `accuracy`, `cosine,maxCharacters=4000`, your own `module:function`, or an entry "
            "as in a manifest, `{name: format, pattern: ...}`. Repeat it for several.",
        ),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON for each row.")] = False,
    router: Annotated[
        str | None,
        typer.Option(metavar="URL", help=f"Use this sandbox router, with the token in {Env.SANDBOX_TOKEN}."),
    ] = None,
    think_opened: Annotated[
        bool, typer.Option("--think-opened", help="The chat template had already opened <think>.")
    ] = False,
    tokenizer: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Count tokens with this tokenizer, for rows without completion_ids."
        ),
    ] = None,
) -> None:
    """Score completions with rewards. Starts the built-in sandbox when a reward runs code."""
    try:
        from grpo_trainer.rewards.grader import GradingContext
        from grpo_trainer.rewards.score_file import read_rows
    except ModuleNotFoundError as error:
        raise InputError(
            f"grpo score needs {error.name}: pip install 'grpo-operator[rewards,sandbox]'."
        ) from None

    rewards = [parse_reward(text) for text in reward]
    for each in rewards:
        if each.name == "soft_overlong_punishment" and each.max_tokens is None:
            raise InputError(
                f"--reward {each.name}: there is no run to take the limit from. Add ,maxTokens=4096."
            )
        if each.name == "custom" and str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
    runs_code = any(each.runs_code for each in rewards)
    rows = read_rows(file, rewards, think_opened=think_opened, tokenizer=tokenizer)
    with contextlib.ExitStack() as stack:
        router, token = stack.enter_context(chosen_router(router, runs_code=runs_code))
        context = GradingContext(
            max_completion_tokens=0,
            sandbox_url=router,
            sandbox_token=token,
            workers=min(maths_workers(), 1 + len(rows) // _ROWS_PER_MATHS_WORKER),
            max_wait_seconds=0,
            # A person is waiting, and no replica is about to be replaced.
            retry_seconds=0.1,
            service_keys=keys_from_shell(rewards),
        )
        stack.enter_context(stdout_to_stderr())
        scores = _grade(file, rows, rewards, context)
    (_print_json if as_json else _print_table)(rows, rewards, scores)
    for event, count in scores.counts.items():
        if count and event in _NOTES:
            print(f"{count} of {len(rows)} completions {_NOTES[event]}.", file=sys.stderr)
    if read := scores.counts.get("judge_prompt_tokens"):
        written = scores.counts["judge_completion_tokens"]
        print(f"The judge read {read:,} tokens and wrote {written:,}.", file=sys.stderr)


def _grade(
    file: Path, rows: Sequence["Row"], rewards: Sequence[Reward], context: "GradingContext"
) -> "Scores":
    from grpo_trainer.core.errors import RewardError, SandboxUnavailable
    from grpo_trainer.rewards.grader import NO_TRAINER, Grade, Grader
    from grpo_trainer.rewards.mishaps import is_function_failure, require_a_success

    grades: list[Grade] = []
    try:
        with Grader(rewards, context) as grader:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                grades += grader.grade(
                    [row.sample for row in rows[start : start + _ROWS_AT_ONCE]], NO_TRAINER
                )
            scores = grader.settle(grades)
            require_a_success(grader.take_tallies())
    except SandboxUnavailable as error:
        raise Outage(f"{file}: {error}") from None
    except RewardError as error:
        where = "" if error.sample is None else f", line {rows[len(grades) + error.sample].line}"
        raise InputError(f"{file}{where}: {error}") from None
    is_every_row_bad = scores.counts.get("bad_rows") == len(rows)
    for row, grade, values in zip(rows, grades, scores.values, strict=True):
        for index, mark in enumerate(grade.marks):
            if mark.event == "bad_rows" and is_every_row_bad:
                raise InputError(f"{file}, line {row.line}: {mark.detail}")
            if is_function_failure(mark):
                values[index] = None
    return scores


def _print_json(rows: Sequence["Row"], rewards: Sequence[Reward], scores: "Scores") -> None:
    for row, values in zip(rows, scores.values, strict=True):
        print(
            json.dumps({"id": row.id, "rewards": dict(zip((r.label for r in rewards), values, strict=True))})
        )


def _print_table(rows: Sequence["Row"], rewards: Sequence[Reward], scores: "Scores") -> None:
    columns = [
        [value for value in column if value is not None] for column in zip(*scores.values, strict=True)
    ]
    means = [sum(column) / len(column) if column else None for column in columns]
    lines = [["id", *(reward.label for reward in rewards)]]
    for name, values in [*zip((str(row.id) for row in rows), scores.values, strict=True), ("mean", means)]:
        shown = name if name.isprintable() else ascii(name)
        lines.append([shown, *("-" if value is None else f"{value:.3f}" for value in values)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for name, *cells in lines:
        print(name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
