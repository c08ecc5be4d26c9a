"""Makes and grades puzzles. This source is sent to a session's interpreter, and the trainer never imports it.

Each of `prepare` and `grade` prints its result as a last line of JSON.
"""

import dataclasses
import difflib
import functools
import json
import math
import os
import random
from typing import Any

import sympy.physics.units  # noqa: F401  `simplify` would import it again in every fork
from reasoning_gym.factory import DATASETS, create_dataset

_SET_BY_US = ("seed", "size")
_FAR_INDEX = 1_000_000


class Refused(Exception):
    """The message says which field of the spec is at fault, and how to fix it."""


def _check(task: str, options: dict[str, Any]) -> None:
    if task == "composite":
        raise Refused("id: composite cannot be used. Give each of its tasks an entry in mix")
    if task not in DATASETS:
        similar = difflib.get_close_matches(task, DATASETS, cutoff=0.5) or ["countdown"]
        raise Refused(f"id: Reasoning Gym has no task {task}. Name one that it has: {', '.join(similar)}")
    known = [each.name for each in dataclasses.fields(DATASETS[task][1]) if each.name not in _SET_BY_US]
    for name in options:
        if name in _SET_BY_US:
            raise Refused(f"options: remove {name}. Each puzzle has a seed of its own, from firstSeed on")
        if name not in known:
            raise Refused(f"options: {task} has no option {name}. It has {', '.join(known) or 'none'}")


@functools.cache
def _dataset(task: str, options: str) -> Any:
    _check(task, json.loads(options))
    try:
        return create_dataset(task, seed=0, size=1, **json.loads(options))
    except Exception as error:
        raise Refused(f"options: {task} refuses them ({error!r}). Change them") from None


@functools.cache
def _is_endless(task: str, options: str) -> bool:
    """Most data sets derive an entry from the sum of their seed and its index. The rest hold only a few."""
    try:
        _dataset(task, options)[_FAR_INDEX]
    except IndexError:
        return False
    return True


@functools.lru_cache(maxsize=1024)
def _entry(task: str, options: str, seed: int) -> Any:
    """Gives the first entry of a data set with this seed. Some take long to make, so one serves if it can."""
    is_endless = _is_endless(task, options)
    random.seed(seed)  # list_functions draws from the global generator
    if is_endless:
        return _dataset(task, options)[seed]
    return create_dataset(task, seed=seed, size=1, **json.loads(options))[0]


def _report(**result: object) -> None:
    print(f"\n{json.dumps(result)}")


def prepare(task: str, options: str, seed: int) -> None:
    try:
        _report(question=_entry(task, options, seed)["question"])
    except Refused as refusal:
        _report(error=str(refusal))
    except Exception as error:
        _report(error=f"options: {task} made no puzzle for the seed {seed} ({error!r}). Change them")


def grade(task: str, options: str, seed: int, answer: str) -> None:
    """The grader runs in a fork, so that nothing which an answer does to it outlasts that answer."""
    dataset, entry = _dataset(task, options), _entry(task, options, seed)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writing, repr(float(dataset.score_answer(answer, entry))).encode())
        finally:
            os._exit(0)
    os.close(writing)
    written = os.read(reading, 64)
    os.close(reading)
    os.waitpid(child, 0)
    score = float(written or 0)
    _report(score=min(max(score, 0.0), 1.0) if math.isfinite(score) else 0.0)
