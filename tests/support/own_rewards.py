"""Rewards for the tests that train. They run in a process of their own, so this module imports little."""

import json
from collections import Counter
from pathlib import Path

_GRADED = Counter()


def by_row(useful, trainer_state, log_extra, log_metric):
    _GRADED[trainer_state.global_step] += 1
    # A step's metric is the mean of what was logged, and the mean of 1, 3, 5 and so on is their count.
    log_metric("batches", 2 * _GRADED[trainer_state.global_step] - 1)
    log_extra("useful", useful)
    return [float(at % 2) if is_useful else 0.0 for at, is_useful in enumerate(useful)]


def first_has_no_value(completion_ids):
    return [None, *[1.0] * (len(completion_ids) - 1)]


def away_for_some(completion_ids):
    if any(sum(ids) % 6 == 0 for ids in completion_ids):
        raise ConnectionError("the judge is down")
    return [1.0] * len(completion_ids)


def letters(completions, useful, **_):
    return [
        sum(map(str.isalpha, c[0]["content"])) / 10 * u + 0.1
        for c, u in zip(completions, useful, strict=True)
    ]


def recording_letters(completions, useful, completion_ids, prompts, record):
    """Adds each batch to the file that the column `record` names."""
    with Path(record[0]).open("a") as file:
        print(json.dumps([prompts, completion_ids]), file=file)
    return letters(completions, useful)


def failing_on_some(completions, fails):
    if any(fails):
        raise KeyError("no such jar")
    return [float(at % 2) for at, _ in enumerate(completions)]


def letter_share(completions, **_):
    """Two long completions seldom earn the same."""
    texts = (turns[0]["content"] for turns in completions)
    return [sum(map(str.isalpha, text)) / max(len(text), 1) for text in texts]
