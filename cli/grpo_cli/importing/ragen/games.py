"""Turns the tags of `es_manager`, and their entries in `custom_envs`, into a mix of environments."""

import re
from collections import Counter

from grpo_api.environments import Game
from grpo_cli.importing.fields import coerced
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.ragen.keys import TAGS
from grpo_cli.importing.verl.draft import ConfigDraft

_NAMES = {"rubikscube": "rubiks_cube", "sokoban": "sokoban", "frozen_lake": "frozen_lake"}
# RAGEN adds a legend to every instruction, while ours replaces the rules and the legend together.
_LEGENDS = {
    "sokoban": "Symbols: # wall, _ floor, O target, X box, √ box on a target, P you, S you on a target.",
    "frozen_lake": "Symbols: P you, _ ice, O hole, G goal, X you in a hole, √ you on the goal.",
}
# What the classes take for a setting that an entry leaves out.
_SCRAMBLES, _BOXES, _SIDE = 5, 3, 6
_STEPS = {"rubiks_cube": 20, "sokoban": 100}
_MOST_TAGS = 16


def _number(draft: ConfigDraft, key: str, default: int) -> int:
    return default if draft.get(key, int) is None else int(draft.number(key))


def _cube(draft: ConfigDraft, config: str, path: str) -> None:
    key = f"{config}.scramble_depth"
    draft.put(f"{path}.scrambleDepth", depth := _number(draft, key, _SCRAMBLES), key)
    if depth == 1:
        text = "a cube that is one move from solved has only 12 puzzles, so validation is not held out"
        draft.note(Topic.ASSUMED, (), text)


def _sokoban(draft: ConfigDraft, config: str, path: str) -> None:
    room, boxes, keys = f"{config}.dim_room", f"{config}.num_boxes", [f"{config}.dim_x", f"{config}.dim_y"]
    sides = [draft.take(key, int) for key in keys]
    if None in sides:
        keys, sides = [room], draft.get(room, list) or [_SIDE, _SIDE]
    if len(sides) != 2 or sides[0] != sides[1]:
        draft.refuse(", ".join(keys), "rooms are square here; give both sides one length")
    draft.put(f"{path}.size", sides[0], *keys)
    draft.put(f"{path}.boxes", _number(draft, boxes, _BOXES), boxes)
    draft.leave_out([room], Topic.NO_EFFECT, "dim_x and dim_y override it")
    text = "Sokoban's rooms come from a generator of our own, so a seed gives another room than in RAGEN"
    draft.note(Topic.DIFFERS, draft.present([f"{config}.search_depth"]), text)


def _lake(draft: ConfigDraft, config: str, path: str) -> None:
    draft.copy(f"{config}.size", f"{path}.size")
    chances = {f"{config}.p": "holeChance", f"{config}.success_rate": "slipChance"}
    if draft.take(slippery := f"{config}.is_slippery", bool) is False:
        draft.put(f"{path}.{chances.popitem()[1]}", 0, slippery)
        draft.leave_out([f"{config}.success_rate"], Topic.NO_EFFECT, "is_slippery is off")
    for key in filter(draft.has, chances):
        draft.put(f"{path}.{chances[key]}", round(1 - draft.number(key, float, 0, 1), 9), key)


def _view(draft: ConfigDraft, config: str, path: str, name: str) -> None:
    if draft.take(key := f"{config}.render_mode", str) not in (None, "text"):
        draft.refuse(key, "only text is played here; write text")
    if name != "rubiks_cube" and draft.get(key := f"{config}.observation_format", str):
        view = draft.choice(key, {each: each for each in ("grid", "grid_coord", "coord")})
        draft.put(f"{path}.coordinates", view != "grid" or None, key)
        if view == "coord":
            draft.note(Topic.DIFFERS, [key], "the grid is shown with the coordinates")
    own = [key for key in draft.source.values if re.match(rf"{re.escape(config)}\.\w+_(lookup|vocab)", key)]
    draft.leave_out(own, Topic.DIFFERS, "the usual symbols and action names are used")


def _game(draft: ConfigDraft, tag: str, path: str, name: str) -> None:
    entry = f"custom_envs.{tag}"
    config, budget = f"{entry}.env_config", f"{entry}.max_actions_per_traj"
    usual = Game.model_validate({"name": name}).action_budget
    actions = _number(draft, budget, usual)
    actions = min(actions, _number(draft, f"{config}.max_steps", _STEPS.get(name, actions)))
    draft.put(f"{path}.maxActions", None if actions == usual else actions, budget)
    draft.copy(f"{entry}.max_tokens", f"{path}.lengthHint")
    if text := (draft.take(key := f"{entry}.env_instruction", str) or "").strip():
        draft.put(f"{path}.instruction", f"{text}\n{_LEGENDS.get(name, '')}".strip(), key)
    {"rubiks_cube": _cube, "sokoban": _sokoban, "frozen_lake": _lake}[name](draft, config, path)
    _view(draft, config, path, name)


def _shares(draft: ConfigDraft, part: str) -> dict[str, int]:
    """The groups of each tag that has any."""
    total, key = draft.number(f"{part}.env_groups"), f"{part}.env_configs.tags"
    tags = [str(tag) for tag in draft.take(key, list) or ()]
    if not 0 < len(set(tags)) == len(tags) <= _MOST_TAGS:
        draft.refuse(key, f"must list 1 to {_MOST_TAGS} tags, each once, such as [SimpleSokoban]")
        return {}
    key = f"{part}.env_configs.n_groups"
    counts = [coerced(each, {int}) for each in draft.take(key, list) or [total // len(tags)] * len(tags)]
    if len(counts) != len(tags) or any(type(n) is not int or n < 0 for n in counts) or sum(counts) != total:
        draft.refuse(key, f"must hold a count for each tag, and sum to env_groups ({total}); change one")
        return {}
    return {tag: count for tag, count in zip(tags, counts, strict=True) if count}


def _name(draft: ConfigDraft, part: str, tag: str) -> str | None:
    key, own = f"custom_envs.{tag}.env_type", "bring it as a custom environment in the manifest"
    if (kind := draft.take(key, str)) is None:
        fix = f"use {', '.join(TAGS)}, describe it in custom_envs, or {own}"
        draft.refuse(f"{part}.env_configs.tags", f"{tag[:80]} is no tag that is built in; {fix}")
    elif kind not in _NAMES:
        draft.refuse(key, f"this type is not built in; use {', '.join(_NAMES)}, or {own}")
    return _NAMES.get(kind)


def carry_mix(draft: ConfigDraft, part: str, path: str) -> list[str]:
    """`part` is the section of `es_manager`, and `path` the environment. Returns the tags."""
    shares, tags = _shares(draft, part), f"{part}.env_configs.tags"
    names = {tag: name for tag in shares if (name := _name(draft, part, tag))}
    draft.put(f"{path}.mix", [{"name": name} for name in names.values()], tags)
    uses = Counter(names.values())
    for index, (tag, name) in enumerate(names.items()):
        game = f"{path}.mix.{index}"
        if uses[name] > 1:
            draft.put(f"{game}.alias", re.sub(r"\W|^(?=\d)", "_", tag, flags=re.ASCII), tags)
        if len(names) > 1:
            draft.put(f"{game}.weight", shares[tag], f"{part}.env_configs.n_groups")
        _game(draft, tag, game, name)
    return list(shares)
