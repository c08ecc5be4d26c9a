"""`grpo score`: applies rewards to completions in a file, with the grader that training uses."""

import contextlib
import ctypes
import json
import os
import re
import secrets
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
import yaml
from pydantic import ValidationError

from grpo_api.errors import InputError
from grpo_api.grading import TOKEN_VARIABLE
from grpo_api.rewards import Reward, RewardName

if TYPE_CHECKING:
    from grpo_trainer.rewards.grader import GradingContext, Scores
    from grpo_trainer.rewards.score_file import Row

_PR_SET_PDEATHSIG = 1
_ROWS_AT_ONCE = 512
_ROUTER_START_SECONDS = 120
_MAX_MATHS_WORKERS = 8
_ROWS_PER_MATHS_WORKER = 200

_NOTES = {
    "unreadable_gold": "had a gold answer that cannot be read, and got no reward",
    "no_answer": "gave no final answer that can be read",
    "math_timeouts": "took too long to judge, and count as wrong",
    "math_undecided": "could not be evaluated, and count as wrong",
    "pattern_timeouts": "took too long to match the pattern, and count as not matching",
    "no_tests": "had no tests that can be run, and got no reward",
    "broken_tests": "met a broken checker, and got no reward",
    "no_code": "had no code block in the right language after the thinking",
    "compile_errors": "did not compile",
    "code_timeouts": "ran out of time in a test",
    "outages": "could not be graded, through no fault of theirs",
}


def score(
    file: Annotated[Path, typer.Argument(help="JSON Lines: `id`, `completion` and the data set's columns.")],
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
        typer.Option(metavar="URL", help=f"Use this sandbox router, with the token in {TOKEN_VARIABLE}."),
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
    rows = read_rows(file, rewards, think_opened=think_opened, tokenizer=tokenizer)
    with contextlib.ExitStack() as stack:
        token = os.environ.get(TOKEN_VARIABLE)
        if router is None and any(each.runs_code for each in rewards):
            token = secrets.token_urlsafe()
            router = stack.enter_context(local_router(token))
        context = GradingContext(
            max_completion_tokens=0,
            sandbox_url=router,
            sandbox_token=token,
            workers=min(os.cpu_count() or 1, _MAX_MATHS_WORKERS, 1 + len(rows) // _ROWS_PER_MATHS_WORKER),
            max_wait_seconds=0,
            # A person is waiting, and no replica is about to be replaced.
            retry_seconds=0.1,
        )
        # What a user's function prints must not get into the JSON.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        scores = _grade(file, rows, rewards, context)
    (_print_json if as_json else _print_table)(rows, rewards, scores)
    for event, count in scores.counts.items():
        if count:
            print(f"{count} of {len(rows)} completions {_NOTES[event]}.", file=sys.stderr)


def parse_reward(text: str) -> Reward:
    """The reward that one --reward option describes."""
    fields: Any
    if text.lstrip().startswith("{"):
        try:
            fields = yaml.safe_load(text)
        except yaml.YAMLError as error:
            cause = getattr(error, "problem", error)
            raise InputError(
                f"--reward {text}: not valid YAML ({cause}). Put text in single quotes."
            ) from None
    else:
        name, *parameters = re.split(r",\s*(?=\w+=)", text.strip())
        fields = {"name": "custom", "function": name} if ":" in name else {"name": name}
        fields.update(parameter.split("=", 1) for parameter in parameters)
    if fields.get("name") not in get_args(RewardName):
        raise InputError(
            f"--reward {text}: there is no reward {fields.get('name')!r}. Give one --reward for each, from "
            f"{', '.join(name for name in get_args(RewardName) if name != 'custom')}, or module:function."
        )
    try:
        reward = Reward.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        is_unknown = first["type"] == "extra_forbidden"
        cause = f"unknown; {Reward(name=fields['name']).takes()}" if is_unknown else first["msg"]
        raise InputError(f"--reward {text}: {first['loc'][0]}: {cause}.") from None
    if problems := reward.problems():
        raise InputError(f"--reward {text}: {problems[0].message}.")
    return reward


def _end_with_parent() -> None:
    """A router that runs code must not outlive a `grpo score` that is killed."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)


@contextlib.contextmanager
def local_router(token: str) -> Iterator[str]:
    """Runs the built-in sandbox on loopback, and yields its address."""
    command = [sys.executable, "-P", "-m", "grpo_sandbox", "--host", "127.0.0.1", "--port", "0"]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [*command, "--provider", "Builtin"],
            env={**os.environ, TOKEN_VARIABLE: token},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            preexec_fn=_end_with_parent,
        ) as process,
        selectors.DefaultSelector() as selector,
    ):
        try:
            assert process.stdout
            selector.register(process.stdout, selectors.EVENT_READ)
            line = process.stdout.readline() if selector.select(_ROUTER_START_SECONDS) else ""
            if not line.startswith("listening on "):
                log.seek(0)
                cause = (log.read().strip().splitlines() or ["it printed nothing"])[-1].rstrip(".")
                raise InputError(
                    f"the built-in sandbox did not start: {cause}. It needs Linux and the `sandbox` extra; "
                    "or name a router that runs elsewhere with --router."
                )
            yield line.split()[-1]
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def _grade(
    file: Path, rows: Sequence["Row"], rewards: Sequence[Reward], context: "GradingContext"
) -> "Scores":
    from grpo_trainer.rewards.grader import Grade, Grader, RewardError

    # Functions written for TRL may call these, and there is no run to log to.
    extra = {"trainer_state": None, "log_metric": lambda *_, **__: None, "log_extra": lambda *_, **__: None}
    grades: list[Grade] = []
    try:
        with Grader(rewards, context) as grader:
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                grades += grader.grade([row.sample for row in rows[start : start + _ROWS_AT_ONCE]], extra)
            return grader.settle(grades)
    except RewardError as error:
        where = "" if error.sample is None else f", line {rows[len(grades) + error.sample].line}"
        raise InputError(f"{file}{where}: {error}") from None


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
