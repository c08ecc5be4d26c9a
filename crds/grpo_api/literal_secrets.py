"""Finds the secrets that a user has written into a spec, and keeps them out of its stored copies."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpo_api.base import Json
from grpo_api.credentials import HIDDEN, is_secret, without_secret_shapes

# Below these keys a spec takes any text, so it is still valid once some of that is hidden.
_FREE_FORM = re.compile(r"env|args|options|annotations|values|set|\w+(Args|_kwargs)")
# kubectl's copy of the whole manifest.
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"

Place = tuple[str | int, ...]


@dataclass(frozen=True)
class LiteralSecret:
    place: Place
    name: str
    """The name of its variable, option or flag."""
    value: str
    shown: str
    """What a stored copy has in its place."""

    @property
    def field(self) -> str:
        return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.place)[1:]


def _free_texts(value: Any, place: Place, name: str, is_free: bool) -> Iterator[tuple[Place, str, str]]:
    """Yields each free-form text, with its place and the name that it goes under."""
    if isinstance(value, dict):
        # A variable is {name, value}, and an axis of a sweep is {field, values}.
        names = {"value": value.get("name"), "values": value.get("field")}
        for key, item in value.items():
            if key != "valueFrom":
                is_below = is_free or bool(_FREE_FORM.fullmatch(key))
                yield from _free_texts(item, (*place, key), str(names.get(key) or key), is_below)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            before = value[index - 1] if index else None
            follows_flag = isinstance(before, str) and before.startswith("--") and "=" not in before
            yield from _free_texts(item, (*place, index), str(before) if follows_flag else name, is_free)
    elif isinstance(value, str) and is_free:
        yield place, name, value


def literal_secrets(document: Json) -> Iterator[LiteralSecret]:
    """Finds the secrets that are written into a spec, or into a whole object."""
    for place, name, text in _free_texts(document, (), "", False):
        flag, _, argument = text.partition("=")
        if text.startswith("--"):
            if is_secret(flag, argument):
                yield LiteralSecret(place, flag, argument, f"{flag}={HIDDEN}")
                continue
        elif is_secret(name, text) or (name == _LAST_APPLIED and text != HIDDEN):
            yield LiteralSecret(place, name, text, HIDDEN)
            continue
        if (shown := without_secret_shapes(text)) != text:
            yield LiteralSecret(place, name, text, shown)


def _with_text(value: Any, place: Place, text: str) -> Any:
    if not place:
        return text
    changed = value.copy()
    changed[place[0]] = _with_text(value[place[0]], place[1:], text)
    return changed


def without_literal_secrets(document: Json) -> Json:
    """Returns a copy that may be stored, with its secrets hidden.

    Compare specs in this form too, so that a stored one equals its source.
    """
    for secret in list(literal_secrets(document)):
        document = _with_text(document, secret.place, secret.shown)
    return document


def variables_from_secrets(value: Any) -> Iterator[str]:
    """The names of the variables that a spec fills from a Secret."""
    if isinstance(value, dict) and isinstance(source := value.get("valueFrom"), dict):
        if "secretKeyRef" in source:
            yield str(value.get("name"))
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from variables_from_secrets(item)
