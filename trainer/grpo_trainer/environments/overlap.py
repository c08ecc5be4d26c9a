"""Finds the puzzles of a benchmark that training plays too. Puzzles are equal if they first look equal."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from grpo_api.environments import Environment
from grpo_api.errors import Outage
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import SandboxUnavailable
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.environments.services import Services

_MOST_PUZZLES, _MOST_SECONDS = 20_000, 60


def first_look(rules: Environment, number: int, services: Services | None = None) -> str:
    """Gives the text by which a puzzle is compared: its environment and its first observation."""
    game, seed = rules.puzzle(number)
    with opened(game, services) as environment:
        usual, observation = environment.instruction, environment.reset(seed)
        # An instruction that `reset` has written is a part of the puzzle, unless the spec's replaces it.
        has_own = environment.instruction != usual and not game.instruction
        own = f"{environment.instruction}\n" if has_own else ""
        return f"{game.factory or game.id or game.url or game.name}\n{own}{observation}"


def look_or_name(rules: Environment, number: int, services: Services) -> str:
    """Gives the first look, or the name of a puzzle that cannot start. Its episodes will report why."""
    try:
        return first_look(rules, number, services)
    except (ImportError, Outage, SandboxUnavailable):  # then none can
        raise
    except (Exception, SystemExit):
        game, seed = rules.puzzle(number)
        return f"{game.label}/{seed}"


@dataclass(frozen=True)
class Overlap:
    is_seen: list[bool]
    """For each puzzle of the benchmark."""
    compared: int
    planned: int
    """These two count the puzzles of training."""

    def __str__(self) -> str:
        some = f" in the first {self.compared:,} of" if self.compared < self.planned else " among"
        return (
            f"{sum(self.is_seen)} of its {len(self.is_seen)} puzzles occur{some} training's {self.planned:,}"
        )


def with_training(looks: Sequence[str], spec: GRPORunSpec, services: Services) -> Overlap:
    """Compares the looks with training's puzzles, in every round that dynamic sampling could add."""
    dynamic = spec.algorithm.dynamic_sampling
    planned = spec.batches * spec.episodes.groups * (1 + (dynamic.max_rounds if dynamic else 0))
    unseen, deadline, number = set(looks), time.monotonic() + _MOST_SECONDS, 0
    while unseen and number < min(planned, _MOST_PUZZLES) and time.monotonic() < deadline:
        unseen -= {look_or_name(rules, number, services) for rules in spec.environments}
        number += 1
    return Overlap([look not in unseen for look in looks], number if unseen else planned, planned)
