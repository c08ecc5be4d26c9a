"""Which faults a seed stands for: their order, their company, their victims and how long they last."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    name: str
    part: str
    """A round has at most one fault of each part."""
    weight: int
    seconds: tuple[float, float] = (0, 0)
    """How long it lasts, at least and at most."""
    loses_steps: bool = False


_OUTAGE = (4, 12)
# Faults that are struck together come in this order, since most need the API server.
KINDS = (
    Kind("rank killed", "learner", 3, loses_steps=True),
    Kind("rank frozen", "learner", 1, loses_steps=True),
    Kind("pod deleted", "learner", 2),
    Kind("pod removed by force", "learner", 2, loses_steps=True),
    Kind("pool's learner killed", "samplers", 1, loses_steps=True),
    Kind("server killed", "samplers", 1),
    Kind("server deleted", "samplers", 1),
    Kind("server frozen", "samplers", 3, _OUTAGE),
    Kind("router killed", "sandbox", 3),
    Kind("router deleted", "sandbox", 3),
    Kind("store refuses connections", "storage", 4, _OUTAGE),
    Kind("store frozen", "storage", 4, _OUTAGE),
    Kind("leader killed", "operator", 2),
    Kind("leader frozen", "operator", 2),
    Kind("leader deleted", "operator", 3),
    Kind("API server throttles", "API server", 3, _OUTAGE),
    Kind("API server away", "API server", 4, _OUTAGE),
)
# These wait for the next export's Jobs, so there is one for each export.
OF_JOBS = tuple(
    Kind(name, "Jobs", 1) for name in ("upload killed", "commit's reply lost", "benchmark killed")
)
ROUNDS_AN_EXPORT = 10
_SIZES = {1: 9, 2: 7, 3: 4}


@dataclass(frozen=True)
class Round:
    kinds: tuple[Kind, ...]
    delay: float
    """From the start of a step."""
    seconds: float
    victim: int
    """Which of two pods."""


def _deck(chance, kinds):
    """Each kind comes once before any comes again, and from then on as often as its weight says."""
    cards = list(kinds)
    while True:
        yield from chance.sample(cards, len(cards))
        cards = [kind for kind in kinds for _ in range(kind.weight)]


def schedule(seed, faults):
    """Fewer faults with the same seed give the same first rounds."""
    chance, rounds = random.Random(seed), []
    alone, together, of_jobs = (_deck(chance, kinds) for kinds in (KINDS, KINDS, OF_JOBS))
    while faults:
        (size,), by_part = chance.choices(list(_SIZES), list(_SIZES.values())), {}
        while len(by_part) < size:
            kind = next(alone if size == 1 else together)
            by_part.setdefault(kind.part, kind)
        traps = [next(of_jobs)] if len(rounds) % ROUNDS_AN_EXPORT == 0 else []
        kinds = (*traps, *sorted(by_part.values(), key=KINDS.index))[:faults]
        seconds = max(chance.uniform(*kind.seconds) for kind in kinds)
        rounds.append(Round(kinds, chance.uniform(0, 0.5), seconds, chance.randrange(2)))
        faults -= len(kinds)
    return rounds
