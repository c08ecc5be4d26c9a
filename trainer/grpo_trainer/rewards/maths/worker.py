"""A maths worker: reads a question from each line of standard input and writes its verdict."""

import contextlib
import functools
import json
import os
import resource
import signal
import sys
import warnings
from collections.abc import Iterator

from grpo_trainer.rewards.maths.extraction import gold_values
from grpo_trainer.rewards.maths.judging import is_spelled_as_gold, verdict_by_value
from grpo_trainer.rewards.maths.questions import READY, Question, Verdict
from grpo_trainer.rewards.maths.values import Value

MEMORY_BYTES = 2 << 30
_GRACE_SECONDS = 1.0


class _OutOfTime(BaseException):
    """Not an Exception, which sympy would catch."""


def _interrupt(*_: object) -> None:
    raise _OutOfTime


@contextlib.contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """Interrupts Python after this much CPU time. The kernel ends a process that is stuck in C."""
    signal.setitimer(signal.ITIMER_PROF, seconds + _GRACE_SECONDS)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.setitimer(signal.ITIMER_PROF, 0)


@functools.lru_cache(maxsize=4096)
def _gold_values(gold: str, seconds: float) -> list[Value]:
    """There are none if the gold is too costly to read. Only its own text is then right."""
    try:
        with _deadline(seconds):
            return gold_values(gold)
    except (_OutOfTime, MemoryError):
        return []


def _judge(question: Question) -> Verdict:
    try:
        with _deadline(question.seconds):
            if is_spelled_as_gold(question.golds, question.reply):
                return Verdict.RIGHT
        golds = [value for gold in question.golds for value in _gold_values(gold, question.seconds)]
        with _deadline(question.seconds):
            return verdict_by_value(golds, question.reply)
    except (_OutOfTime, MemoryError):
        return Verdict.TIMEOUT
    except Exception:
        # The answer is not shown to be right. The count keeps that in view.
        return Verdict.UNDECIDED


def main() -> None:
    # Whatever a library prints must not be taken for a verdict.
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore")
    # The pool ends its workers: they must not die first when a signal reaches the whole process group.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.signal(signal.SIGVTALRM, _interrupt)
    with contextlib.suppress(ValueError):  # The inherited limit is already lower, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    print(READY, file=channel, flush=True)
    for line in sys.stdin.buffer:
        print(_judge(Question(*json.loads(line))), file=channel, flush=True)


if __name__ == "__main__":
    main()
