"""A draft whose keys are the dotted ones of a config, resolved when they are read."""

import copy
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from grpo_api.base import Json
from grpo_api.credentials import is_secret_key
from grpo_api.errors import InputError
from grpo_api.overrides import NoSuchPlace, assign
from grpo_cli.importing.draft import Draft, Imported
from grpo_cli.importing.hydra import Config, leaves, with_overrides
from grpo_cli.importing.layers import VERL_LAYERS, Layers, composed, overlaid
from grpo_cli.importing.notes import Note, Topic
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.volumes import size_volumes

_LARGEST = 2**53


@dataclass(frozen=True)
class Upstream:
    """What is known of the program that a config was written for."""

    name: str
    layers: tuple[str, ...]
    """Its own files, for which `defaults` stands in."""
    defaults: Json
    """Every key that is read, with its default or None."""
    lacking: Mapping[str, tuple[Any, str]]
    """Features that we lack: the value (or a tuple of them) at which each is off, and what to say if on."""
    left_out: Mapping[tuple[Topic, str], str]
    """Reasons, and the patterns of the keys that each holds for."""


def _lineage(key: str) -> list[str]:
    return list(accumulate(key.split("."), lambda section, name: f"{section}.{name}"))


def _is_secret(key: str) -> bool:
    return any(map(is_secret_key, key.split(".")))


def _is_within(spec: Any, path: str) -> bool:
    for part in path.split("."):
        spec = dict(enumerate(spec)).get(int(part)) if isinstance(spec, list) else (spec or {}).get(part)
    return spec is not None


def _dotted(values: Json, prefix: str = "") -> Iterator[str]:
    """Keys with a dot in one name, which Hydra does not read as a path."""
    for name, value in values.items():
        if "." in name:
            yield from (key for key, _ in leaves({name: value}, prefix))
        elif isinstance(value, dict):
            yield from _dotted(value, f"{prefix}{name}.")


def _overridden(source: Source, options: Options, known: Iterable[str]) -> tuple[Source, Options]:
    """`--set` also reaches a key that the file leaves to its default."""
    values, known, fields = copy.deepcopy(source.values), set(known), dict(options.fields)
    # Both a config and a spec have `algorithm`.
    sections = {key.partition(".")[0] for key in known} - {"algorithm"}
    for key in (key for key in options.fields if key in known or key.partition(".")[0] in sections):
        try:
            assign(values, key, fields.pop(key))
        except NoSuchPlace:
            message = "the file has no such place; change the key in the file"
            raise InputError(f"{source.path}: --set {key}: {message}.") from None
    return with_overrides(replace(source, values=values), replace(options, fields=fields))


class ConfigDraft(Draft):
    def __init__(self, source: Source, options: Options, upstream: Upstream) -> None:
        source, layers = composed(source)
        source, options = _overridden(source, options, upstream.defaults)
        super().__init__(Source(source.path, dict(leaves(source.values))), "GRPORun", options)
        below: Json = {}
        for key, value in upstream.defaults.items():
            assign(below, key, value)
        self.upstream = upstream
        self._config = Config(replace(source, values=overlaid(below, source.values, fills_nulls=True)))
        self._asked: set[str] = set()
        """The keys that were asked for by name, and their sections."""
        self._aliases: set[str] = set()
        """Sections that are a reference to another."""
        self._notes += source.notes
        self._note_layers(layers)
        for key in (key for key in _dotted(source.values) if key in upstream.defaults):
            self.refuse(key, "a name with dots is no path in a file; nest its parts, or use --set")

    def _note_layers(self, layers: Layers) -> None:
        self.account_for("defaults")
        if layers.read:
            text = f"also read, from beside the file: {', '.join(layers.read)}"
            self.note(Topic.ASSUMED, ["defaults"], text)
        if lost := [each for each in layers.missing if each not in (*VERL_LAYERS, *self.upstream.layers)]:
            self.refuse("defaults", f"{lost[0]}.yaml is not beside this file; put it there, or remove it")
        elif layers.missing:
            text = f"{self.upstream.name}'s published defaults stand in for {', '.join(layers.missing)}"
            self.note(Topic.ASSUMED, ["defaults"], f"{text}; a fork's may differ")
        if layers.has_groups:
            text = "config groups and other folders are not read; import what Hydra prints with `--cfg job`"
            self.note(Topic.TO_DO, ["defaults"], text)

    def _written(self, key: str) -> str | None:
        """The key of the file that gives this one its value: itself, or the one that it refers to."""
        self._asked.update(_lineage(key))
        found = (each for each in (key, self._config.place(key)) if each)
        return next((each for each in found if self.source.values.get(each) is not None), None)

    def has(self, key: str) -> bool:
        return self._written(key) is not None

    def _raw(self, key: str) -> Any:
        self._asked.update(_lineage(key))
        for section in _lineage(key)[:-1]:
            written = self.source.values.get(section)
            if written in (None, {}):
                continue
            self._aliases.add(section)
            if not (isinstance(written, str) and written.startswith("${")):
                message = "must have keys below it, and no value of its own; indent them"
                raise InputError(f"{self.source.path}: {section}: {message}.")
        try:
            value = self._config.get(key)
        except InputError:
            if self._problems:  # a key that it refers to may be the cause
                self.checked(self.spec)
            raise
        if secret := next(filter(_is_secret, sorted(self._config.read - self._asked)), None):
            raise InputError(f"{self.source.path}: {key}: it refers to the secret {secret}; write a value.")
        return value

    def take(self, key: str, wanted: type) -> Any:
        """For a key that the spec follows, though no one field holds it."""
        value = self.get(key, wanted)
        self.account_for(key)
        return value

    def take_as_written(self, key: str) -> Any:
        """As `take`, for a key whose value may have any type."""
        value = self._raw(key)
        self.account_for(key)
        return value

    def number(self, key: str, wanted: type = int, least: float = 1, most: float = _LARGEST) -> Any:
        """Always within its bounds, so that sums can go on after a refusal."""
        if (value := self.take(key, wanted)) is not None and least <= value <= most:
            return value
        bounds = f"at least {least}" if most == _LARGEST else f"from {least} to {most}"
        self.refuse(key, f"must be a number, {bounds}")
        return max(least, 0)

    def choice(self, key: str, meanings: Mapping[str, str]) -> str | None:
        if (word := self.take(key, str)) not in meanings:
            self.refuse(key, f"must be one of {', '.join(meanings)}")
        return meanings.get(word)

    def put(self, path: str, value: Any, *keys: str) -> None:
        super().put(path, value, *(self._written(key) or key for key in keys))

    def refuse(self, key: str, message: str) -> None:
        super().refuse(key if key in self.source.values else self._written(key) or key, message)

    def matching(self, patterns: str) -> list[str]:
        return [key for key in self.source.values if any(fnmatchcase(key, p) for p in patterns.split())]

    def skip(self, patterns: str, reason: str, topic: Topic = Topic.NO_EFFECT) -> None:
        self.leave_out(self.matching(patterns), topic, reason)

    @property
    def unclaimed(self) -> list[str]:
        """A note on a section holds for all its keys."""
        sections = {key for note in self._notes for key in note.keys}
        return [key for key in super().unclaimed if sections.isdisjoint(_lineage(key))]

    def _leave_out_the_rest(self) -> None:
        values = self.source.values
        for key, (off, reason) in self.upstream.lacking.items():
            offs = off if isinstance(off, tuple) else (off,)
            if self.present([key]) and self._raw(key) not in (None, {}, *offs):
                self.leave_out([key], Topic.DIFFERS, reason)
            within = (each for each in values if each.startswith(f"{key}.") and values[each] is not None)
            self.leave_out(within, Topic.DIFFERS, reason)
        self.leave_out(self.upstream.lacking, Topic.NO_EFFECT, "switched off")
        # The keys that references have led through.
        led = (self._config.read - self._asked) | self._aliases
        self._carried |= {key for key in led if values.get(key) is not None}
        for (topic, reason), patterns in self.upstream.left_out.items():
            self.skip(patterns, reason, topic)
        text = "a secret is never copied; put it in a Secret, and name that in spec.workers.envFrom"
        self.leave_out([key for key in values if values[key] and _is_secret(key)], Topic.TO_DO, text)
        self.leave_out([key for key in values if values[key] in (None, {})], Topic.NO_EFFECT, "has no value")
        self.note_unknown([*self.upstream.defaults, *self.upstream.lacking])

    def finish(self) -> Imported:
        self._leave_out_the_rest()
        # The volumes are sized for the spec as `--set` leaves it.
        before = copy.deepcopy(self.spec)
        changed, self.spec = super().finish().spec, before
        size_volumes(self, changed)
        run, assumed = super().finish(), set()
        defaults = {key for key, value in self.upstream.defaults.items() if value is not None}
        for path, keys in self._origins.items():
            if path not in self.options.fields and _is_within(run.written, path):
                for key in (key for key in keys if key in defaults and not self.has(key)):
                    value = json.dumps(self._raw(key)).strip('"')
                    assumed.add(f"{key}={value}")
        note = Note(Topic.ASSUMED, tuple(sorted(assumed)), f"{self.upstream.name}'s defaults, where not set")
        return replace(run, notes=(*run.notes, *[note] * bool(assumed)))
