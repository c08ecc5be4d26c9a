"""Reads completions that were made elsewhere, to grade them in place of a model's."""

from collections import Counter
from pathlib import Path

from grpo_api.benchmarks import Benchmark
from grpo_api.errors import InputError
from grpo_trainer.benchmarks.completions import Completion
from grpo_trainer.benchmarks.problems import Problem, id_of
from grpo_trainer.benchmarks.questions import ID_COLUMNS
from grpo_trainer.data.benchmark_files import existing_file
from grpo_trainer.data.cells import BadCell
from grpo_trainer.data.files import TABLES, format_of
from grpo_trainer.data.messages import completion_text
from grpo_trainer.data.rows import Row, read_file
from grpo_trainer.rewards.code.problems import BadRowError, structured


def read_completions(benchmark: Benchmark, problems: list[Problem]) -> list[Completion]:
    """Reads the benchmark's file of completions, in which rows with one id are samples of one problem.

    Every problem needs one, or the score would flatter.
    """
    path = existing_file(Path(benchmark.completions_path or ""), benchmark, "completionsPath")
    rows = read_file(path, ["completion"])
    if not rows.has("completion"):
        has = f"only {', '.join(map(repr, rows.columns[:30]))}" if rows.columns else "and no rows"
        raise InputError(f"{path}: there is no column 'completion', {has}. Put the model's text under it.")
    has_ids = any(map(rows.has, ID_COLUMNS))
    if not has_ids and len(rows) != len(problems):
        raise InputError(
            f"{path}: it has {len(rows)} rows for {len(problems)} problems, and no column 'id'. Add each "
            f"problem's id, such as {problems[0].id!r}, or give one row for each problem, in order."
        )
    known = {problem.id for problem in problems}
    # A file for the whole benchmark also serves a part of it.
    is_part = benchmark.limit or benchmark.start_date or benchmark.end_date
    samples: Counter[str] = Counter()
    completions = []
    for index in range(len(rows)):
        row = rows[index]
        name = id_of(row) if has_ids else problems[index].id
        try:
            if name is not None and name in known:
                completions.append(_completion(row, name, samples[name], benchmark, path))
                samples[name] += 1
            elif name is None or not is_part:
                raise BadRowError(f"no problem has the id {name!r}. Give ids such as {problems[0].id!r}")
        except (BadRowError, BadCell) as error:
            raise InputError(f"{rows.place(index)}: {error}.") from None
    if missing := [problem for problem in problems if problem.id not in samples]:
        raise InputError(
            f"{path}: {len(missing)} of the {len(problems)} problems have no completion, first the id "
            f"{missing[0].id!r} ({missing[0].place}). Add them, or set limit."
        )
    return completions


def _completion(row: Row, name: str, sample: int, benchmark: Benchmark, path: Path) -> Completion:
    ids = structured(row.get("completion_ids"), "completion_ids")
    counts_tokens = benchmark.reward and benchmark.reward.name == "soft_overlong_punishment"
    if not isinstance(ids, list) and (counts_tokens or ids is not None):
        raise BadRowError("completion_ids must be a list of token ids. Store the ids of the completion")
    is_empty_cell = row["completion"] is None and format_of(path) in TABLES
    return Completion(
        id=name,
        sample=sample,
        completion="" if is_empty_cell else completion_text(row["completion"]),
        finish="given",
        think_opened=str(row.get("think_opened")).lower() in ("true", "1"),
        completion_ids=ids or [],
    )
