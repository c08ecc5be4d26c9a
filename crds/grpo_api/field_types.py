"""What the models' annotations say about their fields."""

import types
from collections.abc import Iterator
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo


def fields_of(model: type[BaseModel] | None) -> dict[str, FieldInfo]:
    """Returns a model's fields, by their names in a manifest."""
    return {field.alias or name: field for name, field in model.model_fields.items()} if model else {}


def attribute_of(model: type[BaseModel], alias: str) -> str:
    return next(name for name, field in model.model_fields.items() if (field.alias or name) == alias)


def choices(annotation: Any, *, in_lists: bool = False) -> Iterator[Any]:
    """The types inside optionals and unions."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        yield from choices(members[0], in_lists=in_lists)
    elif origin in (Union, types.UnionType) or (in_lists and origin is list):
        for member in members:
            yield from choices(member, in_lists=in_lists)
    else:
        yield annotation


def model_in(annotation: Any) -> type[BaseModel] | None:
    """The model of a field, or of its items."""
    found = choices(annotation, in_lists=True)
    return next((kind for kind in found if isinstance(kind, type) and issubclass(kind, BaseModel)), None)
