"""Reads every question of a run once, before training draws from them."""

from collections.abc import Callable
from dataclasses import dataclass

from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.rows import BadRows, load_rows, require_rows
from grpo_trainer.retriever.questions import COLUMNS, Questions


@dataclass(frozen=True)
class Survey:
    questions: int
    passages: int
    out_of_reach: int
    """Questions that can never be paid, as they have more gold passages than there are picks."""
    bad: BadRows

    @property
    def dropped(self) -> str | None:
        if not self.bad.count:
            return None
        return f"{self.bad.count:,} of {self.questions + self.bad.count:,} rows are dropped. {self.bad}"

    def warning(self, spec: RetrieverRunSpec) -> str | None:
        if not self.out_of_reach:
            return None
        return (
            f"{self.out_of_reach:,} of {self.questions:,} questions have more gold passages than "
            f"spec.retrieval.picks ({spec.retrieval.picks}), so they are never paid. Raise it."
        )


def training_questions(spec: RetrieverRunSpec) -> Questions:
    require_rows(rows := load_rows(spec.dataset, COLUMNS), spec.dataset)
    return Questions(rows, spec.retrieval, needs_answers=spec.trains_with_reader)


def survey(spec: RetrieverRunSpec, questions: Questions, beat: Callable[[], None] = lambda: None) -> Survey:
    """Drops the bad rows from `questions`. Raises RunFailure if no question is left that can be paid."""
    passages = out_of_reach = 0
    bad = BadRows()
    for question in questions.drop_bad(bad):
        passages += len(question.passages)
        if not spec.trains_with_reader and len(question.gold) > spec.retrieval.picks:
            out_of_reach += 1
        beat()
    if not len(questions):
        raise RunFailure("InvalidData", f"No row of the data set can be used. {bad}")
    found = Survey(len(questions), passages, out_of_reach, bad)
    if out_of_reach == len(questions):
        raise RunFailure("NoSignal", str(found.warning(spec)))
    return found
