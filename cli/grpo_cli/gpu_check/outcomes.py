"""What became of each test: as a line in the pod's log, and as the table at the end."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, Self

from pydantic import ValidationError

from grpo_api.base import Document

MARK = "grpo-check-gpu: "
_REASON_CHARS = 200

State = Literal["not run", "passed", "failed", "skipped"]


class Outcome(Document):
    """Each test is first announced as not run, so that a pod that dies leaves an account of all."""

    test: str
    """As pytest names it, such as `test_runs.py::test_sidecar_gets_each_steps_weights[DDP]`."""
    state: State
    reason: str = ""

    @property
    def subject(self) -> str:
        """The test's file and function, in words."""
        file, _, function = self.test.partition("[")[0].partition("::")
        area = file.removeprefix("test_").removesuffix(".py").removesuffix("_gpu")
        return ": ".join(filter(None, (area, function.removeprefix("test_")))).replace("_", " ")

    @property
    def case(self) -> str:
        return self.test.partition("[")[2].removesuffix("]")

    @property
    def text(self) -> str:
        case = f" [{self.case}]" if self.case else ""
        return f"{self.state:8}{self.subject}{case}"

    def to_line(self) -> str:
        brief = self.model_copy(update={"reason": " ".join(self.reason.split())[:_REASON_CHARS]})
        return MARK + brief.model_dump_json(exclude_defaults=True)

    @classmethod
    def in_line(cls, line: str) -> Self | None:
        try:
            return cls.model_validate_json(line.removeprefix(MARK)) if line.startswith(MARK) else None
        except ValidationError:
            return None


def _rows(outcomes: Sequence[Outcome]) -> Iterator[str]:
    by_subject = defaultdict(list)
    for outcome in outcomes:
        by_subject[outcome.subject].append(outcome)
    yield "RESULT   PASSED  TEST"
    for subject, cases in by_subject.items():
        states = Counter(case.state for case in cases)
        word = "works" if states["passed"] else "skipped"
        word = "FAILED" if states["failed"] else "not run" if states["not run"] else word
        passed = f"{states['passed']}/{len(cases)}"
        yield f"{word:9}{passed:8}{subject}"
        for case in cases:
            if case.state == "failed":
                yield f"{'':19}{f'[{case.case}] ' if case.case else ''}{case.reason}"


def table(outcomes: Sequence[Outcome]) -> str:
    """One row for each test with all its cases, then the reasons for skipping, then the totals."""
    skips = Counter(outcome.reason for outcome in outcomes if outcome.state == "skipped")
    totals = Counter(outcome.state for outcome in outcomes)
    states: list[State] = ["passed", "failed", "skipped", "not run"]
    return "\n".join(
        [
            *_rows(outcomes),
            "",
            *(f"{count} skipped: {reason}" for reason, count in skips.most_common()),
            ", ".join(f"{totals[state]} {state}" for state in states if totals[state]) + ".",
        ]
    )


def is_success(outcomes: Sequence[Outcome]) -> bool:
    """A pod that skips every test has shown nothing."""
    return {outcome.state for outcome in outcomes} - {"skipped"} == {"passed"}
