"""A spec in the making, which knows the key of the recipe behind each field."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from grpo_api import API_VERSION, credentials
from grpo_api.base import Json, Problem
from grpo_api.modes import NO_EFFECT
from grpo_api.overrides import NoSuchPlace, assign, parts_of
from grpo_api.retired_args import RETIRED, retired_in
from grpo_api.run import SPECS
from grpo_api.run_spec import RunSpec
from grpo_api.validation import InvalidRun, nearest_name, parse_run
from grpo_cli.importing.fields import coerced, shortened, types_at
from grpo_cli.importing.notes import Note, Topic
from grpo_cli.importing.source import Options, Source

_PLACEHOLDER = re.compile(
    r"<[^<>]*>|\$\{[^{}]*\}|\$[A-Za-z_]\w*|\{\{[^{}]*\}\}|^\?\?\?$|(^|/)path/to/|^(TODO|CHANGE_?ME)$"
    r"|(^|/)your[-_]",
    re.IGNORECASE,
)
# Angle brackets and braces are at home in prompts, templates and tokens.
_NAMES_SOMETHING = re.compile(r"(name|path|revision|config|split|column|repo|project|entity|group)$", re.I)
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a map of names to values",
}


def document(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}


@dataclass(frozen=True)
class Imported:
    source: Source
    written: Json
    """The spec as the manifest shows it."""
    spec: RunSpec
    notes: tuple[Note, ...]
    carried: frozenset[str]
    """The keys whose meaning is in the spec. Every other key is in a note."""


class Draft:
    def __init__(self, source: Source, kind: str, options: Options) -> None:
        self.source, self.kind, self.options = source, kind, options
        self.spec: Json = {}
        self.defaults: Json = {}
        """What the recipe's own trainer took for a key that is not set."""
        self.kept: set[str] = set()
        """Paths to write even where they hold our default."""
        self._origins: dict[str, tuple[str, ...]] = {}
        self._notes: list[Note] = []
        self._problems: dict[str, str] = {}
        self._carried: set[str] = set()

    def has(self, key: str) -> bool:
        return self.source.values.get(key) is not None

    def present(self, keys: Iterable[str]) -> list[str]:
        return [key for key in keys if key in self.source.values]

    def _raw(self, key: str) -> Any:
        return self.source.values[key] if self.has(key) else self.defaults.get(key)

    def get(self, key: str, wanted: type) -> Any:
        """None if it has no value or default, or if it is refused for its type."""
        value = coerced(self._raw(key), {wanted}, self.source.spellings.get(key))
        if value is None or type(value) is wanted or (wanted, type(value)) == (float, int):
            return value
        self.refuse(key, f"must be {_WANTED[wanted]}")
        return None

    def at(self, path: str) -> Any:
        node: Any = self.spec
        for part in parts_of(path):
            items = {str(at): item for at, item in enumerate(node)} if isinstance(node, list) else node
            node = items.get(part) if isinstance(items, dict) else None
        return node

    def put(self, path: str, value: Any, *keys: str) -> None:
        """`keys` are those that the value comes from. None leaves the field to our default."""
        if credentials.holds_secret(value):
            self.refuse(keys[0], "holds what looks like a token or a password; remove it, and use a Secret")
        elif isinstance(value, str) and _NAMES_SOMETHING.search(path):
            self.check_filled_in(keys[0], value)
        if (cleaned := credentials.without_secret_keys(value)) != value:
            self.note(Topic.TO_DO, keys, "a secret within it is left out; put that in a Secret")
        assign(self.spec, path, cleaned)
        self._origins[path] = keys
        self.account_for(*keys)

    def copy(self, key: str, path: str) -> None:
        """Carries a key, or its default, to the field that means the same."""
        if (value := self._raw(key)) is not None:
            self.put(path, coerced(value, self.types_at(path), self.source.spellings.get(key)), key)

    def drop(self, path: str, topic: Topic, reason: str) -> None:
        if self.at(path) is not None:
            assign(self.spec, path, None)
            keys = self._origins.pop(path, ())
            self._carried -= set(keys)
            self.leave_out(keys, topic, reason)

    def types_at(self, path: str) -> set[Any]:
        return types_at(SPECS[self.kind], path)

    def account_for(self, *keys: str) -> None:
        """For keys that the spec follows, though no one field holds them."""
        self._carried.update(filter(self.has, keys))

    def note(self, topic: Topic, keys: Iterable[str], text: str) -> None:
        self._notes.append(Note(topic, tuple(keys), text))

    def leave_out(self, keys: Iterable[str], topic: Topic, reason: str) -> None:
        """Notes those of the keys that the recipe has and that nothing has taken."""
        unclaimed = set(self.unclaimed if (present := self.present(keys)) else ())
        if left := [key for key in present if key in unclaimed]:
            self.note(topic, left, reason)

    @property
    def unclaimed(self) -> list[str]:
        claimed = self._carried.union(*(note.keys for note in self._notes))
        return [key for key in self.source.values if key not in claimed]

    def refuse(self, key: str, message: str) -> None:
        self._problems.setdefault(key, message)

    def check_filled_in(self, key: str, text: str) -> None:
        if _PLACEHOLDER.search(text):
            self.refuse(key, f"{text[:80]} is a placeholder; write the real value, or add --set {key}=VALUE")

    def note_unknown(self, known: Iterable[str]) -> None:
        """The last step, so that no key is lost in silence."""
        names = sorted(known)
        for key in self.unclaimed:
            # The long start that dotted keys share makes any two of them look alike.
            near = nearest_name(key, names, cutoff=0.88 if "." in key else 0.75)
            hint = f"; did you mean {near}?" if near not in (None, key) else ""
            reason = f"unknown here, and left out; what a fork's code does with it will not happen{hint}"
            self.note(Topic.DIFFERS, [key], reason)

    def _in_recipe_terms(self, problem: Problem) -> Problem:
        field = ".".join(parts_of(problem.field))
        if any(f"{field}.".startswith(f"{path}.") for path in self.options.fields):
            return Problem(f"--set {field}", problem.message)
        places = (path for path in self._origins if f"{field}.".startswith(f"{path}."))
        keys = self._origins.get(max(places, key=len, default=""), ())
        named = ", ".join(list(filter(self.has, keys)) or keys)
        return Problem(f"{named} (as {problem.field})" if named else problem.field, problem.message)

    def checked(self, spec: Json) -> RunSpec:
        """Raises InvalidRun with all that was refused so far, or else with what our validation finds."""
        source = str(self.source.path)
        if self._problems:
            raise InvalidRun(source, [Problem(key, message) for key, message in self._problems.items()])
        try:
            return parse_run(document(self.kind, "draft", spec), source).spec
        except InvalidRun as error:
            problems = error.problems
        if not any(self._leave_out_unread(spec, problem) for problem in problems):
            raise InvalidRun(source, list(map(self._in_recipe_terms, problems)))
        return self.checked(spec)

    def _is_asked_for(self, path: str) -> bool:
        return any(f"{own}.".startswith(f"{path}.") for own in self.options.fields)

    def _leave_out_unread(self, spec: Json, problem: Problem) -> bool:
        """A recipe may hold keys that its own trainer ignored too. What --set asks for is refused instead."""
        path = ".".join(parts_of(problem.field))
        if self._is_asked_for(path) or not problem.message.startswith(NO_EFFECT) or self.at(path) is None:
            return False
        reason = f"spec.{path} {problem.message.partition(';')[0]}"
        for own in [own for own in self._origins if own.startswith(f"{path}.")]:
            self.drop(own, Topic.NO_EFFECT, reason)
        self.drop(path, Topic.NO_EFFECT, reason)
        assign(spec, path, None)
        return True

    def _leave_out_retired(self) -> None:
        """Leaves out their defaults too, which say nothing."""
        in_effect = retired_in(self.checked(self.spec))
        for retired in RETIRED.values():
            path, reason = f"trainerArgs.{retired.key}", f"retired, since {retired.reason}"
            if retired not in in_effect:
                if not retired.choices:
                    self.drop(path, Topic.NO_EFFECT, reason)
            elif self._is_asked_for(path):
                self.refuse(f"--set {path}", retired.message)
            elif retired.choices:
                self.drop(path, Topic.DIFFERS, f"{reason}; AdamW takes its place")
                self.drop("trainerArgs.optim_args", Topic.DIFFERS, "these are for a retired optimiser")
            else:
                self.drop(path, Topic.DIFFERS, reason)

    def finish(self) -> Imported:
        for path, value in self.options.fields.items():
            try:
                assign(self.spec, path, value)
            except NoSuchPlace as error:
                self.refuse(f"--set {path}", str(error))
        self._leave_out_retired()
        written = shortened(self.spec, SPECS[self.kind], frozenset(self.kept))
        spec = self.checked(written)
        return Imported(self.source, written, spec, tuple(self._notes), frozenset(self._carried))
