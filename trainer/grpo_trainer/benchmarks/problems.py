"""A benchmark's problems, each as a prompt and what its grader needs."""

import difflib
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from grpo_api.benchmarks import LIVECODEBENCH, Benchmark
from grpo_api.errors import InputError
from grpo_trainer.benchmarks import gpqa, livecodebench
from grpo_trainer.benchmarks.questions import ID_COLUMNS, asked_in
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.benchmark_files import data_files
from grpo_trainer.data.cells import BadCell, spellings
from grpo_trainer.data.files import open_rows
from grpo_trainer.data.prompts import Prompt, read_prompt
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.data.rows import BadRows, Row, read_file
from grpo_trainer.rewards.code.problems import BadRowError

logger = logging.getLogger(__name__)

# The prompt is part of the protocol. It is lighteval's (MIT), adapted there from simple-evals and Llama 3.
_MATHS_PROMPT = (
    "Solve the following math problem efficiently and clearly.  The last line of your response should be of "
    "the following format: 'Therefore, the final answer is: $\\boxed{ANSWER}$. I hope it is correct' "
    "(without quotes) where ANSWER is just the final number or expression that solves the problem. Think "
    "step by step before answering.\n\n"
)


@dataclass(frozen=True)
class Problem:
    id: str
    digest: str
    """Of the row. Two results are of the same problem only if both `id` and this agree."""
    prompt: Prompt
    place: str
    question: str
    """As its row has it, without the protocol's instructions."""


@dataclass(frozen=True)
class _Posed:
    place: str
    source: Row
    prompt: Prompt
    columns: Row


class ProblemSet:
    """Keeps the prompts. What graders need is read again when they need it, as tests can fill gigabytes."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._benchmark = benchmark
        self.files: list[Path] = []
        self.empty = 0
        """Rows that were passed over for having no prompt, or one that cannot be read."""
        self._bad = BadRows()
        found = [
            (
                id_of(posed.source),
                digest(posed.source),
                posed.prompt,
                posed.place,
                _question(posed, benchmark),
            )
            for posed in islice(self._first_reading(), benchmark.limit)
        ]
        if not found and self._bad.count:
            raise InputError(f"benchmark {benchmark.label}: no row can be used. {self._bad}")
        if not found:
            files = ", ".join(map(str, self.files))
            raise RunFailure("EmptyDataset", f"benchmark {benchmark.label}: {files} {self._why_empty()}.")
        if self._bad.count:
            logger.warning(
                "benchmark %s passes over rows that cannot be read. %s", benchmark.label, self._bad
            )
        has_ids = len({name for name, *_ in found} - {None}) == len(found)
        self.problems = [
            Problem(str(name if has_ids else number), content, prompt, place, question)
            for number, (name, content, prompt, place, question) in enumerate(found, 1)
        ]

    def with_columns(self) -> Iterator[tuple[Problem, Row]]:
        """Yields each problem with the row that its grader reads."""
        again = (posed for file in self.files for posed in _posed(file, self._benchmark, BadRows()) if posed)
        for problem in self.problems:
            posed = next(again, None)
            if posed is None or digest(posed.source) != problem.digest:
                raise InputError(f"{problem.place}: the file changed while the benchmark ran. Run it again.")
            yield problem, posed.columns

    def _why_empty(self) -> str:
        if self.empty:
            return f"has nothing in its column {self._benchmark.prompt_column!r}. Put the prompts there"
        if self._benchmark.start_date or self._benchmark.end_date:
            return "has no problem between startDate and endDate. Check the dates and the release"
        return "has no rows. Write one for each problem"

    def _first_reading(self) -> Iterator[_Posed]:
        for file in data_files(self._benchmark):
            self.files.append(file)
            for posed in _posed(file, self._benchmark, self._bad):
                if posed:
                    yield posed
                else:
                    self.empty += 1


def id_of(row: Mapping[str, Any]) -> str | None:
    """Gives a row's id as text, so that the 7 of a JSON file, of a CSV file and pandas' 7.0 are one id."""
    value = next((row[column] for column in ID_COLUMNS if row.get(column) is not None), None)
    return None if value is None else re.sub(r"^(\d+)\.0$", r"\1", str(value).strip())


def _question(posed: _Posed, benchmark: Benchmark) -> str:
    if benchmark.reward:
        return asked_in(posed.prompt.messages)
    if benchmark.name in LIVECODEBENCH:
        return str(_value(posed.source, ["question_content"]))
    return str(_value(posed.source, ["Question"] if benchmark.name == "gpqa" else ["problem", "question"]))


def _wanted(benchmark: Benchmark) -> Sequence[str]:
    if benchmark.reward:
        return [benchmark.prompt_column or "", *required_columns([benchmark.reward])]
    if benchmark.name in LIVECODEBENCH:
        return ["question_content"]
    return gpqa.COLUMNS if benchmark.name == "gpqa" else ["problem", "question", "answer", "solution"]


def _rows(file: Path, benchmark: Benchmark) -> Iterator[tuple[str, Row]]:
    if benchmark.name in LIVECODEBENCH and file.suffix == ".jsonl":
        # `read_file` would copy gigabytes to a scratch file first.
        with open_rows(file) as numbered:
            yield from ((f"{file}, {numbered.unit} {number}", Row(row)) for number, row in numbered.rows)
    else:
        rows = read_file(file, _wanted(benchmark))
        yield from ((rows.place(index), rows[index]) for index in range(len(rows)))


def _posed(file: Path, benchmark: Benchmark, bad: BadRows) -> Iterator[_Posed | None]:
    """Yields each row as a problem, or None if it has no prompt. An unreadable one also goes to `bad`."""
    for place, row in _rows(file, benchmark):
        try:
            if livecodebench.is_in_window(row, benchmark):
                prompt, columns = _pose(row, benchmark)
                yield _Posed(place, row, prompt, columns) if prompt.messages else None
        except BadCell as error:
            bad.add(f"{place}: {benchmark.prompt_column or 'problem'!r} is no prompt: {error}.")
            yield None
        except BadRowError as error:
            raise InputError(f"{place}: benchmark {benchmark.label}: {error}.") from None


def _pose(row: Row, benchmark: Benchmark) -> tuple[Prompt, Row]:
    """Gives the prompt, and the columns for the grader."""
    if not benchmark.reward:
        text, columns = _pose_built_in(row, benchmark)
        return read_prompt(Row({"prompt": text}), "prompt", benchmark.system_prompt), Row(columns)
    column = _column(row, [benchmark.prompt_column or ""], "set promptColumn")
    for needed in required_columns([benchmark.reward]):
        _column(row, [needed], "set the reward's column" if benchmark.reward.data_column else "")
    return read_prompt(row, column, benchmark.system_prompt), row


def _pose_built_in(row: Row, benchmark: Benchmark) -> tuple[str, Mapping[str, Any]]:
    if benchmark.name == "gpqa":
        for column in gpqa.COLUMNS:
            _value(row, [column])
        prompt, letter = gpqa.pose(row)
        return prompt, {"answer": letter}
    if benchmark.name in LIVECODEBENCH:
        _value(row, ["question_content"])
        _column(row, ["public_test_cases", "private_test_cases"])
        return livecodebench.prompt(row), {"verification_info": livecodebench.tests(row)}
    question, answer = _value(row, ["problem", "question"]), _value(row, ["answer", "solution"])
    return f"{_MATHS_PROMPT}{question}", {"answer": answer}


def _column(row: Row, names: Sequence[str], other_fix: str = "") -> str:
    for name in names:
        if name in row:
            return name
    if len(alike := spellings(names[0], row)) > 1:
        raise BadRowError(
            f"the columns {' and '.join(map(repr, alike))} differ only in letter case. Rename one"
        )
    near = difflib.get_close_matches(names[0], list(row), n=1)
    fix = f"Rename {near[0]!r}" if near else "Rename one of them"
    if other_fix:
        fix += f", or {other_fix} to it"
    present = ", ".join(map(repr, list(row)[:30]))
    raise BadRowError(f"there is no column {' or '.join(map(repr, names))}, only {present}. {fix}")


def _value(row: Row, names: Sequence[str]) -> Any:
    for name in names:
        if row.get(name) is not None and str(row[name]).strip():
            return row[name]
    raise BadRowError(f"{_column(row, names)!r} is empty. Fill it in, or remove the row")
