"""A reward that counts the batches of each step."""

from collections import Counter

GRADED = Counter()


def by_row(completions, useful, trainer_state, log_extra, **_):
    GRADED[trainer_state.global_step] += 1
    log_extra("useful", useful)
    return [float(at % 2) if is_useful else 0.0 for at, is_useful in enumerate(useful)]
