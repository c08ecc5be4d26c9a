"""Runs a fuzz target: a few seeded cases, or with GRPO_FUZZ_SECONDS that much CPU time of new ones.

A failure does not end a campaign. Each place that fails is reported once, with its shortest input.
"""

import contextlib
import itertools
import os
import random
import signal
import time
import traceback
from collections import Counter

import psutil
import pytest

from support.runs import ROOT

SECONDS = float(os.environ.get("GRPO_FUZZ_SECONDS", 0))
IS_LONG = bool(SECONDS)
_HANG_SECONDS = 5


class Hang(BaseException):
    """Not an Exception, which the code under test might catch."""


@contextlib.contextmanager
def cpu_limit(seconds):
    def interrupt(*_):
        raise Hang(f"it took over {seconds} s of CPU time")

    handler = signal.signal(signal.SIGVTALRM, interrupt)
    outer = signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, *outer)
        signal.signal(signal.SIGVTALRM, handler)


def _cpu_seconds():
    """Of this process and those below it, such as a router."""
    total = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:4])
    return total


def _seeds(cases):
    if "GRPO_FUZZ_CASE" in os.environ:
        yield int(os.environ["GRPO_FUZZ_CASE"])
    elif IS_LONG:
        end, next_look = _cpu_seconds() + SECONDS, 0
        for seed in itertools.count(random.randrange(10**12)):
            if time.monotonic() > next_look:  # a look costs more than most cases
                next_look = time.monotonic() + 1
                if _cpu_seconds() > end:
                    return
            yield seed
    else:
        yield from range(cases)


def _place(error):
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if f.filename.startswith(str(ROOT)) and ".venv" not in f.filename]
    frame = [f for f in own if f.filename != __file__][-1]
    return f"{type(error).__name__} at {os.path.relpath(frame.filename, ROOT)}:{frame.lineno}"


def fuzz(make, check, *, cases, reaching):
    """`make` builds an input from a Random. `check` asserts the property, and returns words for what it met.

    The campaign must meet each word in `reaching`, so that a generator that has gone stale cannot pass.
    """
    met, failures, count = Counter(), {}, 0
    for seed in _seeds(cases):
        count += 1
        shown = repr(given := make(random.Random(seed)))
        try:
            with cpu_limit(_HANG_SECONDS):
                met.update(check(given))
        except (Exception, Hang) as error:
            shown = " ".join([shown, *getattr(error, "__notes__", ())])
            found = (len(shown), f"GRPO_FUZZ_CASE={seed}: {str(error)[:500]}\n    input: {shown[:1000]}")
            failures[_place(error)] = min(found, failures.get(_place(error), found))
    print(f"\n{count} cases: {dict(met.most_common())}")
    if failures:
        pytest.fail("\n\n".join(f"{place}, {text}" for place, (_, text) in failures.items()), pytrace=False)
    assert "GRPO_FUZZ_CASE" in os.environ or set(reaching) <= set(met)
