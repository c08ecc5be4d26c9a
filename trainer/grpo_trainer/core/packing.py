"""Shares completions among ranks and passes. Every rank works out the same plan."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

# Roughly, a key and its value take this much less memory than the rest of what a layer keeps of a token.
_KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class Packing:
    """How a learner can have its micro-batches packed."""

    max_tokens: int
    shares_prompts: bool
    """Whether a micro-batch is laid out as one sequence with each prompt once. If not, it is padded."""
    max_padded_rows: int
    needs_all: bool
    """Whether a sequence with no advantage still adds to the loss, as it does to a KL term."""
    ranks_per_pass: int = 1
    """So many neighbouring ranks get the same sequences, and share their tokens."""


@dataclass(frozen=True)
class Shape:
    """Of one completion."""

    prompt: Hashable
    """Equal for those that can share their prompt."""
    prompt_tokens: int
    completion_tokens: int

    @property
    def load(self) -> int:
        """In a pass that has its prompt: its tokens, and a copy of the prompt's keys and values."""
        return self.completion_tokens + (self.prompt_tokens - 1) // _KEYS_PER_TOKEN


Pass = list[int]
"""Positions of shapes. Those with the same prompt are next to each other."""


def load_of(positions: Sequence[int], shapes: Sequence[Shape]) -> int:
    """A prompt's last token is an input of each completion, whose own last token is only a label."""
    prompts = {shapes[at].prompt: shapes[at].prompt_tokens - 1 for at in positions}
    return sum(prompts.values()) + sum(shapes[at].load for at in positions)


def _pieces(shapes: Sequence[Shape], limit: int, max_rows: int) -> list[Pass]:
    """The groups, each cut where it would pass the limit."""
    groups: defaultdict[Hashable, list[tuple[int, Pass]]] = defaultdict(list)
    for at in sorted(range(len(shapes)), key=lambda at: -shapes[at].completion_tokens):
        shape, cuts = shapes[at], groups[shapes[at].prompt]
        for index, (tokens, piece) in enumerate(cuts):
            if tokens + shape.load <= limit and len(piece) < max_rows:
                cuts[index] = tokens + shape.load, [*piece, at]
                break
        else:
            cuts.append((shape.prompt_tokens - 1 + shape.load, [at]))
    return [piece for cuts in groups.values() for _, piece in cuts]


def _filled(
    pieces: list[tuple[int, Pass]], count: int, budget: int, max_rows: int
) -> list[tuple[int, Pass]] | None:
    """Each piece, largest first, goes to the emptiest pass that has room. None if one finds none."""
    passes: list[tuple[int, Pass]] = [(0, []) for _ in range(count)]
    for tokens, piece in pieces:
        with_room = (at for at, (_, rows) in enumerate(passes) if len(rows) + len(piece) <= max_rows)
        at = min(with_room, key=lambda at: passes[at][0], default=None)
        if at is None or (passes[at][0] and passes[at][0] + tokens > budget):
            return None
        passes[at] = passes[at][0] + tokens, [*passes[at][1], *piece]
    return passes


def plan_passes(
    shapes: Sequence[Shape], ranks: int, budget: int, max_rows: int | None = None
) -> list[list[Pass]]:
    """For each turn, a pass for each rank. A pass may be empty, but there is always a turn.

    Sharded ranks wait for each other in every layer, so the passes of a turn are of like size.
    """
    max_rows = max_rows or len(shapes) or 1
    # With fewer groups than ranks, repeating a prompt costs less than leaving a rank idle.
    share = math.ceil(load_of(range(len(shapes)), shapes) / ranks)
    longest_prompt = max((shape.prompt_tokens for shape in shapes), default=0)
    cut = _pieces(shapes, min(budget, share + longest_prompt), max_rows)
    pieces = sorted(((load_of(piece, shapes), piece) for piece in cut), key=lambda pair: -pair[0])
    least = max(sum(min(tokens, budget) for tokens, _ in pieces) / budget, len(shapes) / max_rows, 1)
    turns = math.ceil(least / ranks)
    while (passes := _filled(pieces, turns * ranks, budget, max_rows)) is None:
        turns += max(1, turns // 16)
    first = {shape.prompt: at for at, shape in reversed(list(enumerate(shapes)))}
    ordered = [
        sorted(rows, key=lambda at: (first[shapes[at].prompt], at))
        for _, rows in sorted(passes, key=lambda pair: -pair[0])
    ]
    planned = [ordered[start : start + ranks] for start in range(0, len(ordered), ranks)]
    return [turn for turn in planned if any(turn)] or planned[:1]
