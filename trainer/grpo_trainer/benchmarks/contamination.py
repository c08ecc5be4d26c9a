"""Finds the held-out problems of a benchmark that the run also trains on."""

import contextlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

from pydantic import TypeAdapter, ValidationError

from grpo_api.benchmarks import Benchmark
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.sources import sources_of
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks.folder import ProblemResult, Summary
from grpo_trainer.benchmarks.problems import ProblemSet
from grpo_trainer.benchmarks.questions import Finder, asked_in, row_text
from grpo_trainer.benchmarks.scoring import values_by_question
from grpo_trainer.core.digests import digest
from grpo_trainer.data.cells import BadCell
from grpo_trainer.data.examples import columns_of, example_columns
from grpo_trainer.data.held_out import asks_by_prompt, held_out_rows
from grpo_trainer.data.messages import read_messages
from grpo_trainer.data.prompts import wanted_columns
from grpo_trainer.data.rows import Rows, load_rows

logger = logging.getLogger(__name__)

_MOST_SECONDS = 120
_FILE = "in-training.json"


@dataclass(frozen=True)
class Contamination:
    seen: list[str]
    """The ids of the problems that training has too."""
    problems: int
    compared: int
    rows: int
    """These two count the rows of training."""

    def __str__(self) -> str:
        some = f"the first {self.compared:,} of " if self.compared < self.rows else ""
        return (
            f"{len(self.seen):,} of its {self.problems:,} problems are in {some}training's {self.rows:,} rows"
        )


@dataclass(frozen=True)
class Comparison:
    """Holds the questions to look for, and the training data to look in."""

    questions: Mapping[str, str]
    """By the id of their problem."""
    training: Callable[[], tuple[int, Iterable[Sequence[str]]]]
    """Loads the training data, and gives the number of its rows and the texts of each."""

    def make(self) -> Contamination:
        finder, (rows, texts) = Finder(self.questions), self.training()
        deadline = time.monotonic() + _MOST_SECONDS
        for compared, of_row in enumerate(texts, 1):
            finder.look_in(of_row)
            if time.monotonic() > deadline:
                return Contamination(sorted(finder.found), len(self.questions), compared, rows)
        return Contamination(sorted(finder.found), len(self.questions), rows, rows)


def _user_texts(cell: object) -> list[str]:
    """Gives what the user has said by the first turn and by the last. A held-out prompt can be either."""
    try:
        messages = read_messages(cell, "user")
    except BadCell:
        return []
    ends = [at + 1 for at, each in enumerate(messages) if each["role"] == "user"]
    return [asked_in(messages[:end]) for end in sorted({*ends[:1], *ends[-1:]})]


def _plain_text(cell: object) -> list[str]:
    """Gives the parts of a text that may be its question, which often has a line or a question mark."""
    text = str(cell or "")
    return [text, text.partition("?")[0], *text.splitlines()]


def _training_texts(
    spec: LanguageRunSpec, rows: Rows | None, *, by_prompt: bool
) -> tuple[int, Iterator[list[str]]]:
    read = _user_texts
    if isinstance(spec, SFTRunSpec):
        rows = rows or load_rows(spec.dataset, example_columns(spec.dataset))
        columns = columns_of(rows, spec.dataset)
        column = columns.get("messages") or columns.get("prompt") or columns["text"]
        read = _plain_text if "text" in columns else _user_texts
    else:
        assert isinstance(spec, GRPORunSpec)
        rows, column = rows or load_rows(spec.data, wanted_columns(spec)), spec.data.prompt_column
    if not by_prompt:
        return len(rows), ([row_text(rows[index])] for index in range(len(rows)))
    return len(rows), (read(row.get(column)) for row in rows.select(column))


def _all_training_texts(
    spec: LanguageRunSpec, rows: Mapping[str, Rows], *, by_prompt: bool
) -> tuple[int, Iterator[list[str]]]:
    specs = (
        {each.name: each.spec for each in sources_of(spec)} if isinstance(spec, GRPORunSpec) else {"": spec}
    )
    parts = [_training_texts(specs[name], rows.get(name), by_prompt=by_prompt) for name in spec.datasets]
    return sum(count for count, _ in parts), chain.from_iterable(texts for _, texts in parts)


def comparison_of(
    benchmark: Benchmark, spec: LanguageRunSpec, rows: Mapping[str, Rows] | None = None
) -> Comparison | None:
    """Sets up a comparison, or gives None if either side has no rows. `rows` are training's, by source."""
    if not spec.datasets or benchmark.name == "environment":
        return None
    by_prompt = True
    if benchmark.name == "workflow":
        assert isinstance(spec, GRPORunSpec)
        own = spec.for_benchmark(benchmark)
        if own.taskset:  # its worker compares the tasks
            return None
        held_out, column = held_out_rows(benchmark, own), own.data.prompt_column
        by_prompt = asks_by_prompt(held_out, own)
        questions = {}
        for at in range(len(held_out))[: benchmark.limit]:
            row = held_out[at]
            question = "".join(_user_texts(row.get(column))[-1:]) if by_prompt else row_text(row)
            questions[held_out.place(at)] = question
    else:
        questions = {problem.id: problem.question for problem in ProblemSet(benchmark).problems}
    return Comparison(questions, lambda: _all_training_texts(spec, rows or {}, by_prompt=by_prompt))


def _cached_contamination(
    compare: Callable[[], Comparison | None], key: str, folder: Path
) -> Contamination | None:
    """Compares once for each benchmark and stores the outcome, since training's data can take gigabytes."""
    file, form = folder / _FILE, TypeAdapter(dict[str, Contamination])
    with contextlib.suppress(FileNotFoundError, ValidationError, KeyError):
        return form.validate_json(file.read_bytes())[key]
    if (comparison := compare()) is None:
        return None
    found = comparison.make()
    file.write_text(json.dumps({key: vars(found)}))
    return found


def with_contamination(
    summary: Summary, results: Sequence[ProblemResult], compare: Callable[[], Comparison | None], folder: Path
) -> Summary:
    """Adds how many of the problems are in training, and the score on the rest."""
    try:
        found = _cached_contamination(compare, digest([(each.id, each.digest) for each in results]), folder)
    except Exception as error:  # a benchmark's pod need not have the training data
        logger.warning("The problems could not be compared with training's rows: %s", error)
        return summary
    if found is None:
        return summary
    logger.log(logging.WARNING if found.seen else logging.INFO, "%s: %s.", summary.benchmark, found)
    ids = set(found.seen)
    return with_seen(summary, results, {each.problem for each in results if each.id in ids})


def with_seen(summary: Summary, results: Sequence[ProblemResult], seen: set[str]) -> Summary:
    """Adds the score on unseen problems. `seen` has the `problem` of each result that training has too."""
    if not seen:
        return summary
    unseen = values_by_question([each for each in results if each.problem not in seen])
    return summary.model_copy(
        update={
            "problems_in_training": summary.problem_count - len(unseen),
            "score_on_unseen": fmean(map(fmean, unseen)) if unseen else None,
        }
    )
