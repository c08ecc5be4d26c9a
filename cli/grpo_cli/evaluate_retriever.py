"""`grpo eval` for a retriever: its export, or the text encoder that one starts from."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pydantic import ValidationError

from grpo_api.base import ApiModel, Json
from grpo_api.contract import Env
from grpo_api.errors import InputError
from grpo_api.reader import Reader
from grpo_api.retrieval import RETRIEVAL_SCORES, Retrieval, RetrievalBenchmark
from grpo_api.retriever import EncoderModel

if TYPE_CHECKING:
    from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Summary

M = TypeVar("M", bound=ApiModel)

READER_FORM = "MODEL,url=http://HOST:8000/v1"


def _parsed(model: type[M], fields: Json, option: str) -> M:
    try:
        parsed = model.model_validate({name: value for name, value in fields.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        known = ", ".join(str(field.alias) for field in model.model_fields.values())
        cause = (
            f"not for a retriever; the fields are {known}"
            if first["type"] == "extra_forbidden"
            else first["msg"]
        )
        raise InputError(f"{option}: {'.'.join(map(str, first['loc']))}: {cause}.") from None
    return parsed


def parse_benchmarks(entries: Sequence[Json], options: Json) -> list[RetrievalBenchmark]:
    """Options apply to every benchmark that does not set the same field itself."""
    if not all(entry["name"] in RETRIEVAL_SCORES for entry in entries):
        raise InputError(
            "--benchmark: fact_f1, fact_em, answer_f1, answer_em and --reader are for a retriever, and the "
            "rest for a language model. Give only one kind."
        )
    benchmarks = [
        _parsed(RetrievalBenchmark, options | each, f"--benchmark {each['name']}") for each in entries
    ]
    for place, benchmark in enumerate(benchmarks):
        if benchmark.path is None or benchmark.split:
            raise InputError(f"--benchmark {benchmark.name}: give its questions with --path, and no split.")
        if benchmark.label in (other.label for other in benchmarks[:place]):
            raise InputError(f"--benchmark: two are called {benchmark.label}. Add ,alias=NAME to one.")
    return benchmarks


def _reader(fields: Json | None, *, is_needed: bool) -> Reader | None:
    if (fields is not None) != is_needed or (fields is not None and "url" not in fields):
        raise InputError(
            f"--reader: answer_em and answer_f1 need it, as {READER_FORM}, and nothing else does."
        )
    has_key = Env.READER_KEY in os.environ
    defaults = {"retrySeconds": 60, "secretName": "shell" if has_key else None}
    return None if fields is None else _parsed(Reader, defaults | fields, "--reader")


class RetrieverScorer:
    """Scores one model on one benchmark after the other, and retrieves for each question once."""

    def __init__(
        self, described: Json, reader: Json | None, gpus: int | None, benchmarks: Sequence[RetrievalBenchmark]
    ) -> None:
        if described["name"] is None:
            raise InputError(
                "MODEL: there is nothing to score. Name a retriever's export, or a text encoder."
            )
        model = _parsed(EncoderModel, described, "MODEL")
        asked = _reader(reader, is_needed=any(each.needs_reader for each in benchmarks))
        import torch

        from grpo_trainer.hub.outages import hub_outages
        from grpo_trainer.retriever.model_folder import read_saved
        from grpo_trainer.retriever.reader import ReaderClient
        from grpo_trainer.retriever.recorder import Subject
        from grpo_trainer.storage import model_files

        if (gpus or 0) > (usable := min(torch.cuda.device_count(), 1)):
            raise InputError(f"--gpus {gpus}: a retriever can use {usable} here. Ask for fewer.")
        on_gpu = usable if gpus is None else gpus
        with hub_outages(f"the model {model.label}"):
            saved = read_saved(model_files.fetch_description(model))
        self._subject = Subject(
            model,
            saved.retrieval if saved else Retrieval(),
            "cuda" if on_gpu else "cpu",
            model.dtype or ("bfloat16" if on_gpu else "float32"),
            asked,
            partial(ReaderClient, key=os.environ.get(Env.READER_KEY)),
        )
        self._done: list[Path] = []

    def measure(
        self, benchmark: RetrievalBenchmark, folder: "ResultsFolder"
    ) -> tuple[list["ProblemResult"], "Summary"]:
        from grpo_trainer.retriever.benchmark import evaluate

        outcome = evaluate(benchmark, self._subject, folder, siblings=self._done)
        self._done.append(folder.path)
        return outcome
