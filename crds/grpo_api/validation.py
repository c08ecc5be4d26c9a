"""Checks an object as the API server does, with messages that name the field, the cause and the fix."""

import difflib
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from grpo_api.base import ApiModel, Json, Problem
from grpo_api.errors import InputError
from grpo_api.field_types import choices, fields_of, model_in
from grpo_api.kinds import RESOURCES
from grpo_api.managed_args import FORMER_ARGS, MANAGED_ARGS, MANAGED_SFT_ARGS
from grpo_api.modes import unread_fields
from grpo_api.run import RUNS, GRPORun, Resource, RetrieverRun, Run, SFTRun
from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs

R = TypeVar("R", bound=Resource)
_SECTIONS_OF_OPTIONS = tuple(
    f"spec.{name}." for name in ("model", "dataset", "sequences", "algorithm", "training", "rollout")
)


class InvalidRun(InputError):
    def __init__(self, source: str, problems: list[Problem]) -> None:
        self.problems = problems
        super().__init__("\n".join(": ".join(filter(None, (source, p.field, p.message))) for p in problems))


def _paths(model: Any, prefix: str) -> Iterator[str]:
    for name, field in fields_of(model).items():
        yield f"{prefix}.{name}"
        if nested := model_in(field.annotation):
            yield from _paths(nested, f"{prefix}.{name}")


def _fold(name: str) -> str:
    return name.replace("_", "").replace("-", "").lower()


def nearest_name(word: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    folded = {_fold(name): name for name in names}
    matches = difflib.get_close_matches(_fold(word[:100]), folded, n=1, cutoff=cutoff)
    return folded[matches[0]] if matches else None


def _unknown_choice(value: str, known: Collection[str]) -> str:
    hint = f"did you mean {nearest}? " if (nearest := nearest_name(value, known)) else ""
    return f"{value[:80]!r} is not known; {hint}The choices are {', '.join(known)}"


def _unknown_option(name: str, model: type[BaseModel]) -> str:
    """The message for an unknown key of trainerArgs, with the nearest name.

    That may be an option of TRL, one that a field of ours stands for, or such a field.
    """
    managed = MANAGED_SFT_ARGS if model is SFTArgs else MANAGED_ARGS | FORMER_ARGS
    if name in managed:
        return managed[name]
    spec = (SFTRun if model is SFTArgs else GRPORun).model_fields["spec"].annotation
    ours = {
        path.rpartition(".")[2]: f"did you mean {path}?"
        for path in _paths(spec, "spec")
        if path.startswith(_SECTIONS_OF_OPTIONS) and path.count(".") == 2
    }
    # Of names that are spelt alike, the last holds.
    hints = (
        ours
        | {option: f"did you mean {option}? If so: {advice}" for option, advice in managed.items()}
        | {option: f"did you mean {option}?" for option in fields_of(model)}
    )
    nearest = nearest_name(name, hints, cutoff=0.7)
    return f"unknown field; {hints[nearest]}" if nearest else "the pinned TRL has no such option; remove it"


def _unknown_field(name: str, model: type[BaseModel], root: type[Resource]) -> str:
    if model in (TrainerArgs, SFTArgs):
        return _unknown_option(name, model)
    managed = MANAGED_SFT_ARGS if root is SFTRun else {} if root is RetrieverRun else MANAGED_ARGS
    nearest = nearest_name(name, fields_of(model))
    if nearest is None or _fold(nearest) != _fold(name):
        elsewhere = [
            p
            for p in _paths(root.model_fields["spec"].annotation, "spec")
            if _fold(p.rsplit(".", 1)[1]) == _fold(name)
        ]
        if elsewhere and (nearest is None or len(elsewhere) == 1):
            return f"unknown field here; did you mean {' or '.join(elsewhere[:3])}?"
        if name in managed:
            return f"unknown field; {managed[name]}"
    if nearest:
        return f"unknown field; did you mean {nearest}?"
    return f"unknown field; the fields here are {', '.join(fields_of(model))}"


def unknown_part(root: type[Resource], parts: Iterable[str]) -> str | None:
    """What is wrong with a path below the spec, if it names no field."""
    model = model_in(root.model_fields["spec"].annotation)
    for part in parts:
        if model and not part.isdecimal():
            if part not in fields_of(model):
                return _unknown_field(part, model, root)
            model = model_in(fields_of(model)[part].annotation)
    return None


def _explain(error: ErrorDetails, root: type[Resource]) -> Problem:
    model: type[BaseModel] | None = root
    owner: type[BaseModel] = root
    field, path = None, ""
    for part in error["loc"]:
        if isinstance(part, int):
            path += f"[{part}]"
        elif model is not None:
            owner, field = model, fields_of(model).get(part)
            model = model_in(field.annotation) if field else None
            path += f".{part}"
        elif not part.startswith("constrained-"):  # pydantic names each member of a union
            path += f".{part}"
    is_unknown = error["type"] == "extra_forbidden"
    message = _unknown_field(str(error["loc"][-1]), owner, root) if is_unknown else _message(error, field)
    return Problem(path.removeprefix("."), message)


def _message(error: ErrorDetails, field: FieldInfo | None) -> str:
    value, kind = error["input"], error["type"]
    if kind == "json_invalid":
        return "a value is nested too deeply, or is not valid text; remove it"
    if kind == "missing":
        return f"is required. {field.description or '' if field else ''}".strip()
    if kind == "literal_error" and field:
        known = [
            str(c)
            for t in choices(field.annotation, in_lists=True)
            if get_origin(t) is Literal
            for c in get_args(t)
        ]
        return _unknown_choice(str(value), known)
    if kind == "string_type" and isinstance(value, int | float):
        return f"must be text, but YAML reads this as {json.dumps(value)}; put it in quotes"
    is_malformed = kind == "string_pattern_mismatch" or str(error["loc"][-1]).startswith("constrained-")
    if is_malformed and field and field.examples:
        return f"is not in a known form; write it as {' or '.join(map(str, field.examples))}"
    # Text is not echoed, since it may be long or a secret.
    got = f", not {json.dumps(value)}" if isinstance(value, int | float) else ""
    quoted = "; remove the quotes" if isinstance(value, str) and value.replace(".", "").isdigit() else ""
    text = error["msg"].removeprefix("Value error, ").replace(" after validation", "")
    return f"{text.replace('Input should', 'should', 1)}{got}{quoted}"


def cross_field_problems(value: Any, path: str) -> Iterator[Problem]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from cross_field_problems(item, f"{path}[{index}]")
    elif isinstance(value, ApiModel):
        for problem in [*value.problems(), *unread_fields(value)]:
            yield Problem(f"{path}.{problem.field}".strip("."), problem.message)
        for name, field in type(value).model_fields.items():
            yield from cross_field_problems(getattr(value, name), f"{path}.{field.alias or name}")


def _without_nulls(value: Any, model: type[BaseModel] | None) -> Any:
    """Drops null fields, such as a heading with nothing below it, which the API server reads as not set."""
    if model is None:
        return value
    if isinstance(value, list):
        return [_without_nulls(item, model) for item in value]
    if not isinstance(value, dict):
        return value
    fields = fields_of(model)
    return {
        key: _without_nulls(item, model_in(fields[key].annotation) if key in fields else None)
        for key, item in value.items()
        if item is not None
    }


def parse(root: type[R], document: Json, source: str) -> R:
    """Parses an object, or raises InvalidRun with all that is wrong. `source` starts each line of that."""
    try:
        text = json.dumps(_without_nulls(document, root))
        parsed = root.model_validate_json(text, strict=True, by_name=False)
    except ValidationError as error:
        first_of_each: dict[str, Problem] = {}
        for problem in (_explain(found, root) for found in error.errors()):
            first_of_each.setdefault(problem.field, problem)
        raise InvalidRun(source, list(first_of_each.values())) from None
    if problems := list(cross_field_problems(parsed, "")):
        raise InvalidRun(source, problems)
    return parsed


def parse_run(document: Json, source: str) -> Run:
    return parse(RUNS.get(str(document.get("kind")), GRPORun), document, source)


def parse_object(document: Json, source: str) -> Resource:
    """Parses a run or a sweep, by its kind."""
    kind = str(document.get("kind"))
    if kind not in RESOURCES:
        raise InvalidRun(source, [Problem("kind", _unknown_choice(kind, RESOURCES))])
    return parse(RESOURCES[kind], document, source)
