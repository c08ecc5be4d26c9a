"""Tells a bad node from its peers. A collective fails for all in it, so it is tried in small groups."""

from collections.abc import Mapping, Sequence

Group = tuple[int, ...]
"""The numbers of its nodes."""


def rounds_of_pairs(nodes: Sequence[int]) -> list[list[Group]]:
    """Each node meets both its neighbours in a ring, one at a time. Two nodes have nobody to compare with."""
    if len(nodes) < 2:
        return []
    ring: list[Group] = [(node, nodes[(at + 1) % len(nodes)]) for at, node in enumerate(nodes)]
    if len(nodes) == 2:
        return [ring[:1]]
    return [ring[:-1:2], ring[1::2], ring[-1:]] if len(nodes) % 2 else [ring[::2], ring[1::2]]


def at_fault(passed: Mapping[Group, bool]) -> list[int]:
    """The nodes that have passed with nobody, and have failed with one that passed with another."""
    sound = {node for pair, has_passed in passed.items() if has_passed for node in pair}
    return sorted({node for pair in passed if sound.intersection(pair) for node in pair} - sound)
