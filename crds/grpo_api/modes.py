"""Fields that only some modes read. In any other they are refused, unless they hold their default."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pydantic import BaseModel

from grpo_api.base import Problem, Rule, Rules, problems_with
from grpo_api.field_types import attribute_of, fields_of

NO_EFFECT = "has no effect"


@dataclass(frozen=True)
class Mode:
    """A mode is a condition without which some fields have no effect.

    A model lists its own in `modes`, and `rules_of_modes` makes a `Rule` for each of their fields.
    """

    fields: str
    """Paths below the model, with spaces between them. All their parents must have defaults."""
    needs: str
    """What is missing, in words that follow "has no effect without"."""
    cel: str
    """True if the model is in this mode."""
    holds: Callable[[Any], object]
    """The same as `cel`, in Python."""

    @property
    def message(self) -> str:
        return f"{NO_EFFECT} without {self.needs}; remove it"


def _value_at(value: Any, path: str) -> Any:
    for part in filter(None, path.split(".")):
        value = getattr(value, attribute_of(type(value), part))
    return value


def _default(model: type[BaseModel], path: str) -> Any:
    first, _, rest = path.partition(".")
    return _value_at(fields_of(model)[first].default, rest)


def _cel_equals(path: str, value: Any) -> str:
    """The CEL that says that a field has this value. CEL compares an object field by field."""
    if isinstance(value, BaseModel):
        return " && ".join(
            _cel_equals(f"{path}.{name}", _value_at(value, name)) for name in fields_of(type(value))
        )
    if value is None:
        return f"!has({path})"
    return f"size({path}) == 0" if value == [] else f"{path} == {json.dumps(value)}"


def _rule(mode: Mode, path: str, default: Any) -> Rule[BaseModel]:
    return Rule(
        cel=f"({_cel_equals(f'self.{path}', default)}) || ({mode.cel})",
        is_broken=lambda model: _value_at(model, path) != default and not mode.holds(model),
        message=mode.message,
        field=path,
    )


@cache
def rules_of_modes(model: type[BaseModel]) -> Rules:
    """Makes the rules that a field keeps its default outside the mode that reads it."""
    modes: tuple[Mode, ...] = getattr(model, "modes", ())
    return tuple(_rule(mode, path, _default(model, path)) for mode in modes for path in mode.fields.split())


def unread_fields(model: BaseModel) -> list[Problem]:
    """Lists the fields that are set, and that the model's modes leave without effect."""
    return problems_with(model, rules_of_modes(type(model)))


def options(names: str) -> str:
    """Turns names of TRL's options into their paths in a spec. Both have spaces between them."""
    return " ".join(f"trainerArgs.{name}" for name in names.split())


def switched_on(switch: str, names: str) -> Mode:
    """The mode in which TRL's option `switch` is true, which the options in `names` need."""
    path = f"trainerArgs.{switch}"
    return Mode(options(names), path, f"has(self.{path}) && self.{path}", lambda spec: _value_at(spec, path))
