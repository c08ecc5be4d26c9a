"""Lays a config of Hydra over the files that its `defaults` name, where those are beside it."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_cli.importing.source import Source

_SELF = "_self_"
_NAME = re.compile(r"\w[\w.-]{0,99}")
_MOST_FILES = 32
# A checkout links to these. They hold hundreds of keys that nobody chose, and their defaults are built in.
VERL_LAYERS = ("ppo_trainer", "ppo_megatron_trainer")


@dataclass
class Layers:
    read: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    has_groups: bool = False
    """Whether an entry picks from a config group, which is not followed."""


def overlaid(below: Json, above: Json, *, fills_nulls: bool = False) -> Json:
    """Maps merge, and anything else replaces."""
    result = dict(below)
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(below.get(key), dict):
            result[key] = overlaid(below[key], value, fills_nulls=fills_nulls)
        elif not (fills_nulls and value is None and key in below):
            result[key] = value
    return result


def _values(source: Source, layers: Layers, seen: set[Path]) -> Json:
    if not isinstance(entries := source.values.get("defaults") or [], list):
        raise InputError(f"{source.path}: defaults: must be a list of files; write it as [base, _self_].")
    values: Json = {}
    for entry in entries if _SELF in entries else [*entries, _SELF]:
        if entry == _SELF:
            values = overlaid(values, source.values)
        elif not (isinstance(entry, str) and _NAME.fullmatch(entry)):
            layers.has_groups = True
        elif (path := source.path.parent / f"{entry.removesuffix('.yaml')}.yaml") not in seen:
            seen.add(path)
            if path.stem in VERL_LAYERS or not path.is_file():
                layers.missing.append(path.stem)
            elif len(layers.read) == _MOST_FILES:
                raise InputError(f"{source.path}: defaults: lead to over {_MOST_FILES} files; use fewer.")
            else:
                layers.read.append(path.name)
                values = overlaid(values, _values(Source.read(path), layers, seen))
    return values


def composed(source: Source) -> tuple[Source, Layers]:
    layers = Layers()
    return replace(source, values=_values(source, layers, {source.path})), layers
