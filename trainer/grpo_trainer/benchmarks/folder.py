"""The files of one model's results on one benchmark."""

import contextlib
import fcntl
import json
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from grpo_api import formats
from grpo_api.base import Document, Json
from grpo_api.benchmarks import Benchmark, Score
from grpo_api.errors import InputError
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.retrieval import RetrievalBenchmark
from grpo_trainer.benchmarks.completions import Completion

logger = logging.getLogger(__name__)

_SETTINGS, SUMMARY = formats.BENCHMARK_RESULTS.files
_RESULTS = "results.jsonl"
COMPLETIONS = "completions.jsonl"
EPISODES = "episodes.jsonl"
_SET_ASIDE = {COMPLETIONS: "set-aside.jsonl", EPISODES: "set-aside-episodes.jsonl"}


@dataclass(frozen=True)
class ProblemResult:
    """One line of `results.jsonl`. A value is None where the problem or an outage allows no verdict."""

    id: str
    digest: str
    score: float | None
    values: list[float | None]
    events: list[str | None]
    question: str | None = None
    """Equal for rows that ask the same."""

    @property
    def problem(self) -> str:
        """Results that share this count as one problem."""
        return self.question or self.digest


class Settings(Document):
    format_version: int = formats.BENCHMARK_RESULTS.version
    benchmark: Benchmark | RetrievalBenchmark
    data: list[str]
    generation: Json | None = None
    versions: dict[str, str]


class Summary(Score):
    format_version: int = formats.BENCHMARK_RESULTS.version
    benchmark: str
    completions: int
    paired_problems: int | None = None
    score_on_unseen: float | None = None
    """On the problems that are not in training, if some are."""
    baseline_encoder: str | None = None
    pass_at_k: dict[int, float]
    mean_tokens: float | None = None
    counts: dict[str, int]
    means: dict[str, float] | None = None
    """Of a retriever, every score that its picks and answers allow. Of episodes, their figures."""


class ResultsFolder:
    """Reads and writes one result. `summary.json` is there only while all the other files agree with it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keeps out a second writer, such as a pod that is still being replaced."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except (FileExistsError, NotADirectoryError, PermissionError) as error:
            raise InputError(
                f"{self.path}: results cannot be kept here: {error.strerror}. Use a writable folder."
            ) from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logger.info("Waiting for another process that writes to %s.", self.path)
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                logger.warning("%s cannot be locked (%s); going on without.", self.path, error.strerror)
            formats.BENCHMARK_RESULTS.check_folder(self.path)
            yield

    def finished(self) -> tuple[Settings, list[ProblemResult], Summary] | None:
        """Reads the result, or gives None unless it is complete and readable. A newer format is refused."""
        formats.BENCHMARK_RESULTS.check_folder(self.path)
        result = TypeAdapter(ProblemResult)
        try:
            summary = Summary.model_validate_json((self.path / SUMMARY).read_bytes())
            settings = Settings.model_validate_json((self.path / _SETTINGS).read_bytes(), extra="ignore")
            lines = (self.path / _RESULTS).read_bytes().splitlines()
            return settings, [result.validate_python(json.loads(line)) for line in lines], summary
        except (FileNotFoundError, NotADirectoryError, ValidationError, ValueError):
            return None

    def begin(self, settings: Settings) -> None:
        for name in (SUMMARY, _RESULTS):
            (self.path / name).unlink(missing_ok=True)
        self._replace(_SETTINGS, [json.dumps(without_literal_secrets(settings.to_json()), indent=2)])

    def resume(self, keys: Collection[str]) -> list[Completion]:
        """Gives the completions on disk that have one of these keys, as `resume_rows` does."""
        completions = []
        for row in self.resume_rows(COMPLETIONS, keys):
            with contextlib.suppress(TypeError):  # a row with other columns is generated again
                completions.append(Completion(**row))
        return completions

    def resume_rows(self, name: str, keys: Collection[str]) -> list[Json]:
        """Leaves in a file the rows that have one of these keys, and gives them in its order.

        The others are set aside, and can come back.
        """
        set_aside = _SET_ASIDE[name]
        current, earlier = self._rows_by_key(name), self._rows_by_key(set_aside)
        if others := {key: row for key, row in current.items() if key not in keys}:
            logger.info(
                "%d %s of other settings go to %s.", len(others), Path(name).stem, self.path / set_aside
            )
            self.write_rows(set_aside, (earlier | others).values())
        kept = [row for key, row in (earlier | current).items() if key in keys]
        self.write_rows(name, kept)
        return kept

    @contextlib.contextmanager
    def appending(self, name: str) -> Iterator[Callable[[Json], None]]:
        with (self.path / name).open("a") as file:
            yield lambda row: print(json.dumps(row), file=file, flush=True)
            os.fsync(file.fileno())

    def write_results(self, results: Iterable[ProblemResult]) -> None:
        self.write_rows(_RESULTS, map(asdict, results))

    def write_rows(self, name: str, rows: Iterable[Json]) -> None:
        self._replace(name, map(json.dumps, rows))

    def write_summary(self, summary: Summary) -> None:
        self._replace(SUMMARY, [json.dumps(summary.to_json(), indent=2)])

    def _rows_by_key(self, name: str) -> dict[str, Json]:
        rows = {}
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for line in file:
                # A line that a crash tore, or that has no key, is made again.
                with contextlib.suppress(ValueError, TypeError, KeyError):
                    row = json.loads(line)
                    rows[row["key"]] = row
        return rows

    def _replace(self, name: str, lines: Iterable[str]) -> None:
        draft = self.path / f".{name}.new"
        with draft.open("w") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)
