"""What a retriever and its baselines pick for a benchmark's questions, and what the reader then answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Final, Literal

from grpo_api.base import Json
from grpo_api.baselines import BaselineName
from grpo_api.reader import Reader
from grpo_api.retrieval import Retrieval, RetrievalBenchmark
from grpo_api.retriever import EncoderModel
from grpo_trainer.core.digests import digest
from grpo_trainer.health.folder import whole_rows
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.retriever.model import Retriever, State
from grpo_trainer.retriever.questions import Question, Questions
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.similarity import Similarity

OWN: Final = "Own"
Picker = Literal["Own"] | BaselineName
FILES: dict[Picker, str] = {
    OWN: "picks.jsonl",
    "TopK": "picks-top-k.jsonl",
    "Repeated": "picks-repeated.jsonl",
}
_PASSAGES_AT_ONCE = 4096


@dataclass(frozen=True)
class Subject:
    """What is scored, and with whose help."""

    model: EncoderModel
    retrieval: Retrieval
    device: str = "cpu"
    dtype: str = "float32"
    reader: Reader | None = None
    connect: Callable[[Reader], ReaderClient] = ReaderClient
    start: EncoderModel | None = None
    """The starting model of its run."""


@dataclass(frozen=True)
class Record:
    """One line of a file of picks."""

    id: str
    key: str
    """A digest of the question, and of the benchmark's settings that bear on its picks."""
    chosen: list[int]
    q_values: list[float]
    answer: str | None = None
    encoder: str | None = None
    """Of a baseline."""

    def row(self) -> Json:
        return {name: value for name, value in asdict(self).items() if name != "encoder" or value}


def _known(folders: Sequence[Path], file: str) -> dict[str, Record]:
    rows = (row for folder in folders for row in whole_rows(folder / file))
    records = [Record(**row) for row in rows if {*row, "encoder"} == Record.__annotations__.keys()]
    return {each.key: each for each in sorted(records, key=lambda each: each.answer is not None)}


def _in_chunks(questions: Questions) -> Iterator[list[Question]]:
    chunk, passages = [], 0
    for number, question in enumerate(questions, 1):
        chunk.append(question)
        if (passages := passages + len(question.passages)) >= _PASSAGES_AT_ONCE or number == len(questions):
            yield chunk
            chunk, passages = [], 0


class Recorder:
    """Loads a model, and asks the reader, only for what is not known yet."""

    def __init__(
        self,
        benchmark: RetrievalBenchmark,
        subject: Subject,
        siblings: Sequence[Path],
        at_start: Sequence[Path],
    ) -> None:
        self._min_value, self._subject = benchmark.min_value, subject
        self._known = {
            picker: _known([*siblings, *(() if picker == OWN else at_start)], file)
            for picker, file in FILES.items()
        }
        self.client = subject.connect(subject.reader) if subject.reader and benchmark.needs_reader else None
        self.events = Counter[str]()
        """The reader's, as it answered from the retriever's own picks."""

    @cached_property
    def _retriever(self) -> Retriever:
        subject = self._subject
        with hub_outages(f"the model {subject.model.label}"):
            return Retriever.of(subject.model, subject.retrieval, device=subject.device, dtype=subject.dtype)

    @cached_property
    def _similarity(self) -> Similarity:
        subject = self._subject
        with hub_outages(f"the encoder that {subject.model.label} was made from"):
            return Similarity(subject.model, subject.start, subject.retrieval, subject.device, subject.dtype)

    def _retrieve(self, picker: Picker, questions: dict[str, Question]) -> None:
        asked = [(question.text, question.passages) for question in questions.values()]
        if picker == OWN:
            found, encoder = self._retriever.retrieve_all(asked, min_value=self._min_value), None
        else:
            found, encoder = self._similarity.retrievers[picker].retrieve_all(asked), self._similarity.encoder
        for (key, question), picks in zip(questions.items(), found, strict=True):
            chosen, values = [pick.index for pick in picks], [pick.value for pick in picks]
            self._known[picker][key] = Record(question.id, key, chosen, values, encoder=encoder)

    def _ask(self, client: ReaderClient, picker: Picker, questions: dict[str, Question]) -> None:
        known, before = self._known[picker], client.events.copy()
        states = [State(q.text, q.passages, tuple(known[key].chosen)) for key, q in questions.items()]
        replies = client.answer([(s.question, s.evidence(self._subject.retrieval)) for s in states])
        for key, reply in zip(questions, replies, strict=True):
            known[key] = replace(known[key], answer=reply)
        if picker == OWN:
            self.events += client.events - before

    def _of(self, picker: Picker, questions: list[Question]) -> list[Record]:
        known, min_value = self._known[picker], self._min_value if picker == OWN else None
        chunk = [(digest(each.text, each.passages, min_value), each) for each in questions]
        if new := {key: question for key, question in chunk if key not in known}:
            self._retrieve(picker, new)
        if self.client:
            self._ask(self.client, picker, {key: q for key, q in chunk if known[key].answer is None})
        return [replace(known[key], id=question.id) for key, question in chunk]

    def records(self, questions: Questions) -> Iterator[tuple[Question, dict[Picker, Record]]]:
        for some in _in_chunks(questions):
            found = {picker: self._of(picker, some) for picker in FILES}
            for row, question in enumerate(some):
                yield question, {picker: records[row] for picker, records in found.items()}
