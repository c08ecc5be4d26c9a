"""Fields that only some modes read. In any other they are refused, unless they hold their default."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from grpo_api.base import Problem, Rule
from grpo_api.field_types import attribute_of, fields_of

NO_EFFECT = "has no effect"


@dataclass(frozen=True)
class Mode:
    """A model lists these in `modes`. Like a rule, each is written in CEL and in Python."""

    fields: str
    """Paths below the model, with spaces between them. All their parents must have defaults."""
    needs: str
    """What is missing, in words that follow "has no effect without"."""
    cel: str
    holds: Callable[[Any], object]

    @property
    def message(self) -> str:
        return f"{NO_EFFECT} without {self.needs}; remove it"


def _at(value: Any, path: str) -> Any:
    for part in filter(None, path.split(".")):
        value = getattr(value, attribute_of(type(value), part))
    return value


def _default(model: type[BaseModel], path: str) -> Any:
    first, _, rest = path.partition(".")
    return _at(fields_of(model)[first].default, rest)


def _is_at(path: str, value: Any) -> str:
    """In CEL, which cannot write an object."""
    if isinstance(value, BaseModel):
        return " && ".join(_is_at(f"{path}.{name}", _at(value, name)) for name in fields_of(type(value)))
    if value is None:
        return f"!has({path})"
    return f"size({path}) == 0" if value == [] else f"{path} == {json.dumps(value)}"


def _fields(model: type[BaseModel]) -> Iterator[tuple[Mode, str]]:
    return ((mode, path) for mode in getattr(model, "modes", ()) for path in mode.fields.split())


def rules_of(model: type[BaseModel]) -> list[Rule]:
    return [
        Rule(f"({_is_at(f'self.{path}', _default(model, path))}) || ({mode.cel})", mode.message, path)
        for mode, path in _fields(model)
    ]


def unread_fields(value: BaseModel) -> list[Problem]:
    """What `rules_of` would refuse."""
    return [
        Problem(path, mode.message)
        for mode, path in _fields(type(value))
        if _at(value, path) != _default(type(value), path) and not mode.holds(value)
    ]


def options(names: str) -> str:
    """The paths of options of TRL."""
    return " ".join(f"trainerArgs.{name}" for name in names.split())


def switched_on(switch: str, names: str) -> Mode:
    """Options of TRL that another turns on."""
    path = f"trainerArgs.{switch}"
    return Mode(options(names), path, f"has(self.{path}) && self.{path}", lambda spec: _at(spec, path))
