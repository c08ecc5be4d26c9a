"""Scores a retriever on held-out questions. The benchmark Job and `grpo eval` both call this."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from grpo_api import formats
from grpo_api.base import Json
from grpo_api.baselines import BASELINES, Baseline, BaselineName
from grpo_api.reader import ANSWERING_FIELDS
from grpo_api.retrieval import Retrieval, RetrievalBenchmark
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.training import RowSource
from grpo_trainer.benchmarks.contamination import Comparison
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.progress import logged
from grpo_trainer.benchmarks.scoring import repeats, summary_of, values_by_question
from grpo_trainer.benchmarks.statistics import mean_and_stderr, paired_gain
from grpo_trainer.benchmarks.versions import versions
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.rows import BadRows, load_rows
from grpo_trainer.retriever import scores
from grpo_trainer.retriever.questions import COLUMNS, Question, Questions
from grpo_trainer.retriever.recorder import FILES, OWN, Picker, Record, Recorder, Subject
from grpo_trainer.retriever.survey import training_questions

_READER_NOTES = ("prompts_too_long", "truncated")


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


def _marks(question: Question, record: Record, *, with_answer: bool) -> dict[str, float]:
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
    at_start: Sequence[Path] = (),
) -> tuple[list[ProblemResult], Summary]:
    """Scores the subject, and writes the results to a folder that is `held`.

    `siblings` hold other results of the same subject, which are reused. So are the baselines of those
    `at_start`, the results of its run's step 0.
    """
    questions = benchmark_questions(benchmark, dataset, subject.retrieval)
    for _ in questions:  # a bad row at the end is not worth an hour of retrieval
        pass
    for sibling in (*siblings, *at_start):
        formats.BENCHMARK_RESULTS.check_folder(sibling)
    recorder = Recorder(benchmark, subject, siblings, at_start)
    reader = subject.reader.to_json() if subject.reader and recorder.client else {}
    how = {
        "retrieval": subject.retrieval.to_json(),
        "dtype": subject.dtype,
        "reader": {field: reader[field] for field in ANSWERING_FIELDS if field in reader},
    }
    data = [str(benchmark.path or benchmark.split)]
    folder.begin(Settings(benchmark=benchmark, data=data, generation=how, versions=versions()))
    records, results = defaultdict[Picker, list[Record]](list), defaultdict[Picker, list[ProblemResult]](list)
    marks = []
    for question, found in logged(recorder.records(questions), len(questions), "questions done"):
        content = digest(question.text, question.passages, sorted(question.gold), question.answers)
        for picker, record in found.items():
            value = _marks(question, record, with_answer=benchmark.needs_reader)[benchmark.name]
            results[picker].append(ProblemResult(question.id, content, value, [value], [None]))
            records[picker].append(record)
        marks.append(_marks(question, found[OWN], with_answer=benchmark.needs_reader))
    for picker, file in FILES.items():
        folder.write_rows(file, (each.row() for each in records[picker]))
    folder.write_results(own := results[OWN])
    counts = Counter({event: count for event, count in recorder.events.items() if event in _READER_NOTES})
    counts["repeated_problems"] = repeats(own)
    means = {name: fmean(m[name] for m in marks) for name in marks[0] if all(name in m for m in marks)}
    more: Json = {
        "pass_at_k": {},
        "baselines": [_compared(name, results[name], own) for name in BASELINES],
        "baseline_encoder": records["TopK"][0].encoder,
    }
    return own, summary_of(benchmark.label, own, counts, means=means).model_copy(update=more)


def _compared(name: BaselineName, results: list[ProblemResult], own: list[ProblemResult]) -> Baseline:
    values = values_by_question(results)
    gain = paired_gain(values, values_by_question(own))
    score = mean_and_stderr(values)[0]
    return Baseline(name=name, score=score, gain=gain.mean, gain_low=gain.low, gain_high=gain.high)


def _asked(question: Question) -> str:
    """The question with its evidence, since `Where is Mary?` is another question in each story."""
    return "\n".join([question.text, *sorted(question.passages[at] for at in question.gold)])


def comparison_of(benchmark: RetrievalBenchmark, spec: RetrieverRunSpec) -> Comparison:
    def training() -> tuple[int, Iterator[list[str]]]:
        questions = training_questions(spec)
        return len(questions), ([each.text, _asked(each)] for each in questions.drop_bad(BadRows()))

    held_out = benchmark_questions(benchmark, spec.dataset, spec.retrieval)
    return Comparison({question.id: _asked(question) for question in held_out}, training)
