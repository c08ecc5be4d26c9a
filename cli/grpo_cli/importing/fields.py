"""What the API models say about a spec's fields: their types, their defaults and their order."""

import json
from typing import Any, Literal, get_origin

from pydantic import BaseModel

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.field_types import choices, fields_of, model_in
from grpo_api.yaml_files import parse_documents

# From what is learned to where it runs. The models list the shared envelope first.
_SECTIONS = (
    "model",
    "dataset",
    "mixture",
    "environment",
    "workflow",
    "sequences",
    "retrieval",
    "feedback",
    "reader",
    "rewards",
    "episodes",
    "algorithm",
    "training",
    "rollout",
    "workers",
)


def types_at(spec: type[BaseModel], path: str) -> set[Any]:
    """The types that a field takes. Empty if there is no such field."""
    annotation: Any = spec
    for part in (part for part in path.split(".") if not part.isdigit()):
        if not (field := fields_of(model_in(annotation)).get(part)):
            return set()
        annotation = field.annotation
    origins = (get_origin(choice) or choice for choice in choices(annotation))
    return {str if origin is Literal else origin for origin in origins}


def maximum(model: type[BaseModel], name: str) -> int:
    """The largest value that a field takes."""
    return next(int(rule.le) for rule in fields_of(model)[name].metadata if hasattr(rule, "le"))


def coerced(value: Any, wanted: set[Any], spelling: str | None = None) -> Any:
    """As a command line would read it: `"8"` is a number where one is wanted, and `05.30` is text."""
    if wanted & {str, int, float, bool} == {str} and isinstance(value, int | float):
        return spelling or json.dumps(value)
    if isinstance(value, str) and list in wanted:
        return value.replace(",", " ").split()
    if isinstance(value, str) and wanted and str not in wanted:
        try:
            return next(iter(parse_documents(value, "")), value)
        except InputError:
            return value
    return value


def shortened(values: Json, model: type[BaseModel], kept: frozenset[str], prefix: str = "") -> Json:
    """In the models' order, without what equals a default. The paths in `kept` stay whatever their value."""
    fields, result = fields_of(model), {}
    order = [*(_SECTIONS if not prefix else ()), *fields]
    for name in sorted(values, key=order.index):
        field, value, path = fields[name], values[name], f"{prefix}{name}"
        if (nested := model_in(field.annotation)) and isinstance(value, list):
            value = [shortened(item, nested, kept, f"{path}.") for item in value]
        elif nested and value is not None:
            value = shortened(value, nested, kept, f"{path}.")
        # An empty `lora` still turns adapters on, as its default is none.
        is_default = value == field.default or (value == {} and isinstance(field.default, BaseModel))
        if value is not None and (path in kept or not is_default):
            result[name] = value
    return result
