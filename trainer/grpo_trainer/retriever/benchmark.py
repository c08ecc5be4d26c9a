"""Scores a retriever on held-out questions. The benchmark Job and `grpo eval` both call this."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

from grpo_api import formats
from grpo_api.reader import ANSWERING_FIELDS, Reader
from grpo_api.retrieval import Retrieval, RetrievalBenchmark
from grpo_api.retriever import EncoderModel, RetrieverRunSpec
from grpo_api.training import RowSource
from grpo_trainer.benchmarks.contamination import Comparison
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.progress import logged
from grpo_trainer.benchmarks.scoring import repeats, summary_of
from grpo_trainer.benchmarks.versions import versions
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.rows import BadRows, load_rows
from grpo_trainer.health.folder import whole_rows
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.retriever import scores
from grpo_trainer.retriever.model import Retriever, State
from grpo_trainer.retriever.questions import COLUMNS, Question, Questions
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.survey import training_questions

PICKS = "picks.jsonl"
_PASSAGES_AT_ONCE = 4096
_READER_NOTES = ("prompts_too_long", "truncated")


@dataclass(frozen=True)
class Subject:
    """What is scored, and with whose help."""

    model: EncoderModel
    retrieval: Retrieval
    device: str = "cpu"
    dtype: str = "float32"
    reader: Reader | None = None
    connect: Callable[[Reader], ReaderClient] = ReaderClient


@dataclass(frozen=True)
class _Record:
    """One line of `picks.jsonl`."""

    id: str
    key: str
    """A digest of the question, and of the benchmark's settings that bear on its picks."""
    chosen: list[int]
    q_values: list[float]
    answer: str | None = None


def benchmark_questions(
    benchmark: RetrievalBenchmark, dataset: RowSource | None, retrieval: Retrieval
) -> Questions:
    """Loads a benchmark's questions. `dataset` is the run's, of which it may name another split."""
    source = RowSource(path=benchmark.path)
    if dataset and benchmark.split:
        source = dataset.model_copy(update={"split": benchmark.split})
    try:
        rows = load_rows(source, COLUMNS)
    except RunFailure as error:
        message = str(error).replace("spec.dataset.path", f"benchmark {benchmark.label}")
        raise RunFailure(error.reason, message) from None
    if not len(rows):
        place = benchmark.path or benchmark.split
        raise RunFailure("EmptyDataset", f"benchmark {benchmark.label}: {place} has no rows. Check it.")
    return Questions(rows, retrieval, needs_answers=benchmark.needs_reader, limit=benchmark.limit)


def _known(folders: Sequence[Path]) -> dict[str, _Record]:
    rows = (row for folder in folders for row in whole_rows(folder / PICKS))
    records = [_Record(**row) for row in rows if row.keys() == _Record.__annotations__.keys()]
    return {each.key: each for each in sorted(records, key=lambda each: each.answer is not None)}


def _in_chunks(questions: Questions) -> Iterator[list[Question]]:
    chunk, passages = [], 0
    for number, question in enumerate(questions, 1):
        chunk.append(question)
        if (passages := passages + len(question.passages)) >= _PASSAGES_AT_ONCE or number == len(questions):
            yield chunk
            chunk, passages = [], 0


class _Recorder:
    """Loads the retriever, and asks the reader, only for what is not known yet."""

    def __init__(self, benchmark: RetrievalBenchmark, subject: Subject, known: dict[str, _Record]) -> None:
        self._min_value, self._subject, self._known = benchmark.min_value, subject, known
        self._retriever: Retriever | None = None
        self.client = subject.connect(subject.reader) if subject.reader and benchmark.needs_reader else None

    def _retrieve(self, questions: dict[str, Question]) -> None:
        subject = self._subject
        if self._retriever is None:
            with hub_outages(f"the model {subject.model.label}"):
                self._retriever = Retriever.of(
                    subject.model, subject.retrieval, device=subject.device, dtype=subject.dtype
                )
        asked = [(question.text, question.passages) for question in questions.values()]
        found = self._retriever.retrieve_all(asked, min_value=self._min_value)
        for (key, question), picks in zip(questions.items(), found, strict=True):
            self._known[key] = _Record(question.id, key, [p.index for p in picks], [p.value for p in picks])

    def _ask(self, client: ReaderClient, questions: dict[str, Question]) -> None:
        states = [State(q.text, q.passages, tuple(self._known[key].chosen)) for key, q in questions.items()]
        replies = client.answer([(s.question, s.evidence(self._subject.retrieval)) for s in states])
        for key, reply in zip(questions, replies, strict=True):
            self._known[key] = replace(self._known[key], answer=reply)

    def records(self, questions: Questions) -> Iterator[tuple[Question, _Record]]:
        for some in _in_chunks(questions):
            chunk = [(digest(each.text, each.passages, self._min_value), each) for each in some]
            if new := {key: question for key, question in chunk if key not in self._known}:
                self._retrieve(new)
            if self.client:
                self._ask(self.client, {key: q for key, q in chunk if self._known[key].answer is None})
            yield from ((question, replace(self._known[key], id=question.id)) for key, question in chunk)


def _marks(question: Question, record: _Record, *, with_answer: bool) -> dict[str, float]:
    marks = {}
    if question.gold:
        marks["fact_f1"] = scores.fact_f1(record.chosen, question.gold)
        marks["fact_em"] = scores.fact_em(record.chosen, question.gold)
    if with_answer and record.answer is not None:
        marks["answer_f1"] = scores.answer_f1(record.answer, question.answers)
        marks["answer_em"] = scores.answer_em(record.answer, question.answers)
    return marks


def evaluate(
    benchmark: RetrievalBenchmark,
    subject: Subject,
    folder: ResultsFolder,
    *,
    dataset: RowSource | None = None,
    siblings: Sequence[Path] = (),
) -> tuple[list[ProblemResult], Summary]:
    """Scores the subject, and writes the results to a folder that is `held`.

    `siblings` hold other results of the same subject, which are reused.
    """
    questions = benchmark_questions(benchmark, dataset, subject.retrieval)
    for _ in questions:  # a bad row at the end is not worth an hour of retrieval
        pass
    for sibling in siblings:
        formats.BENCHMARK_RESULTS.check_folder(sibling)
    recorder = _Recorder(benchmark, subject, _known(siblings))
    reader = subject.reader.to_json() if subject.reader and recorder.client else {}
    how = {
        "retrieval": subject.retrieval.to_json(),
        "dtype": subject.dtype,
        "reader": {field: reader[field] for field in ANSWERING_FIELDS if field in reader},
    }
    data = [str(benchmark.path or benchmark.split)]
    folder.begin(Settings(benchmark=benchmark, data=data, generation=how, versions=versions()))
    records, results, marks = [], [], []
    for question, record in logged(recorder.records(questions), len(questions), "questions done"):
        marks.append(_marks(question, record, with_answer=benchmark.needs_reader))
        value = marks[-1][benchmark.name]
        content = digest(question.text, question.passages, sorted(question.gold), question.answers)
        results.append(ProblemResult(question.id, content, value, [value], [None]))
        records.append(record)
    folder.write_rows(PICKS, map(asdict, records))
    folder.write_results(results)
    events = recorder.client.events if recorder.client else {}
    counts = Counter({event: count for event, count in events.items() if event in _READER_NOTES})
    counts["repeated_problems"] = repeats(results)
    means = {name: fmean(m[name] for m in marks) for name in marks[0] if all(name in m for m in marks)}
    summary = summary_of(benchmark.label, results, counts, means=means)
    return results, summary.model_copy(update={"pass_at_k": {}})


def _asked(question: Question) -> str:
    """The question with its evidence, since `Where is Mary?` is another question in each story."""
    return "\n".join([question.text, *sorted(question.passages[at] for at in question.gold)])


def comparison_of(benchmark: RetrievalBenchmark, spec: RetrieverRunSpec) -> Comparison:
    def training() -> tuple[int, Iterator[list[str]]]:
        questions = training_questions(spec)
        return len(questions), ([each.text, _asked(each)] for each in questions.drop_bad(BadRows()))

    held_out = benchmark_questions(benchmark, spec.dataset, spec.retrieval)
    return Comparison({question.id: _asked(question) for question in held_out}, training)
