"""Tells which puzzles of a benchmark are one problem. Two can look the same, and hide different secrets."""

from collections import defaultdict
from collections.abc import Sequence

from grpo_api.environments import Environment
from grpo_trainer.core.digests import digest
from grpo_trainer.environments.catalogue import opened

_FULLY_SHOWN = ("rubiks_cube", "sokoban", "frozen_lake", "reasoning_gym")


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _hidden_state(rules: Environment, number: int) -> tuple[dict[str, object], bool]:
    """Gives the environment's attributes that are plain data, and whether it has others."""
    game, seed = rules.puzzle(number)
    if game.name in _FULLY_SHOWN:
        return {}, False
    if game.name == "openenv":  # what its server hides cannot be read
        return {"seed": seed}, False
    try:
        with opened(game) as environment:
            environment.reset(seed)
            attributes = vars(environment)
            plain = {name: each for name, each in attributes.items() if _is_plain(each)}
            state: dict[str, object] = {
                name: repr(each) for name, each in plain.items() if "seed" not in name
            }
            return state, len(plain) < len(attributes)
    except (Exception, SystemExit):  # its episodes report why
        return {}, True


def question_keys(rules: Environment, looks: Sequence[str]) -> list[str]:
    """Gives keys that are equal for puzzles that are the same, from how each first looks."""
    states = [_hidden_state(rules, number) for number in range(len(looks))]
    keys = [digest(look, state) for look, (state, _) in zip(looks, states, strict=True)]
    games, keys_of_game = [rules.puzzle(number)[0].label for number in range(len(looks))], defaultdict(set)
    for game, key in zip(games, keys, strict=True):
        keys_of_game[game].add(key)
    # Where nothing that can be read tells a game's puzzles apart, what cannot be read may well.
    return [
        digest(key, number) if is_opaque and len(keys_of_game[game]) == 1 else key
        for number, (key, game, (_, is_opaque)) in enumerate(zip(keys, games, states, strict=True))
    ]
