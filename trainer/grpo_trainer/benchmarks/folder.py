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
_COMPLETIONS = "completions.jsonl"
_SET_ASIDE = "set-aside.jsonl"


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
    pass_at_k: dict[int, float]
    mean_tokens: float | None = None
    counts: dict[str, int]
    means: dict[str, float] | None = None
    """Of a retriever, every score that its picks and answers allow. Of episodes, their figures."""


class ResultsFolder:
    """`summary.json` is there only while all the other files agree with it."""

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
        """None unless the folder is complete and can be read. One of a newer format is refused."""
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
        """The completions on disk that have one of these keys. Others are set aside, and can come back."""
        current, earlier = self._read(_COMPLETIONS), self._read(_SET_ASIDE)
        if others := {key: each for key, each in current.items() if key not in keys}:
            logger.info("%d completions of other settings go to %s.", len(others), self.path / _SET_ASIDE)
            self._replace(_SET_ASIDE, map(_line, (earlier | others).values()))
        kept = [each for key, each in (earlier | current).items() if key in keys]
        self._replace(_COMPLETIONS, map(_line, kept))
        return kept

    @contextlib.contextmanager
    def appending(self) -> Iterator[Callable[[Completion], None]]:
        with (self.path / _COMPLETIONS).open("a") as file:
            yield lambda completion: print(_line(completion), file=file, flush=True)
            os.fsync(file.fileno())

    def write_results(self, results: Iterable[ProblemResult]) -> None:
        self._replace(_RESULTS, map(_line, results))

    def write_rows(self, name: str, rows: Iterable[Json]) -> None:
        self._replace(name, map(json.dumps, rows))

    def write_summary(self, summary: Summary) -> None:
        self._replace(SUMMARY, [json.dumps(summary.to_json(), indent=2)])

    def _read(self, name: str) -> dict[str, Completion]:
        completions = {}
        with contextlib.suppress(FileNotFoundError), (self.path / name).open("rb") as file:
            for line in file:
                # A line that a crash tore is generated again.
                with contextlib.suppress(ValueError, TypeError):
                    completion = Completion(**json.loads(line))
                    completions[completion.key] = completion
        return completions

    def _replace(self, name: str, lines: Iterable[str]) -> None:
        draft = self.path / f".{name}.new"
        with draft.open("w") as file:
            file.writelines(f"{line}\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / name)


def _line(record: Completion | ProblemResult) -> str:
    return json.dumps(asdict(record))
