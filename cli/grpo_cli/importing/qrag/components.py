"""Reads the components that a config selects, and accounts for every key that it does not."""

from collections.abc import Mapping
from typing import Any, TypeVar

from grpo_api.credentials import is_secret_key
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.hydra import Config, leaves, with_overrides
from grpo_cli.importing.layers import composed
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Options, Source

T = TypeVar("T")


class Components:
    """Keys lead through references. Messages name the key where the value is written."""

    def __init__(self, source: Source, options: Options) -> None:
        source, options = with_overrides(composed(source)[0], options)
        self._config, self._values = Config(source), dict(leaves(source.values))
        self.draft = Draft(Source(source.path, self._values, source.spellings), "RetrieverRun", options)

    def key(self, key: str) -> str:
        """The key under which the draft has this one's value, resolved."""
        if (place := self._config.place(key)) is None:
            return key
        self._values[place] = self._config.get(key)
        return place

    def get(self, key: str, wanted: type) -> Any:
        return self.draft.get(self.key(key), wanted)

    def need(self, key: str, wanted: type) -> Any:
        """None if it is refused."""
        if (value := self.get(key, wanted)) is None:
            self.draft.refuse(
                self.key(key), "is missing; give the whole config, as Q-RAG saves it with a run"
            )
        return value

    def copy(self, prefix: str, fields: Mapping[str, str]) -> None:
        for key, path in fields.items():
            self.draft.copy(self.key(f"{prefix}{key}"), path)

    def select(self, key: str, known: Mapping[str, T]) -> T | None:
        """Matches the component's `_target_` against known names. Nothing is ever imported."""
        name = self.need(f"{key}._target_", str)
        if name is not None and name not in known:
            choices = " or ".join(known)
            self.draft.refuse(
                self.key(f"{key}._target_"), f"{name[:80]} has no counterpart here; use {choices}"
            )
        return known.get(name)

    def expect(self, key: str, target: str) -> bool:
        return bool(self.select(key, {target: True}))

    def are_alike(self, first: str, second: str) -> bool:
        return bool(self._config.get(first) == self._config.get(second))

    def is_written(self, component: str, name: str) -> bool:
        """Resolves nothing, so that a secret is not even looked at."""
        return self._values.get(f"{self._config.place(component)}.{name}") not in (None, "")

    def note(self, topic: Topic, keys: list[str], text: str) -> None:
        """For those of the keys that the config has."""
        if present := [place for key in keys if (place := self._config.place(key)) is not None]:
            self.draft.note(topic, dict.fromkeys(present), text)

    def note_the_rest(self, unused: Mapping[str, str]) -> None:
        """The last step. `unused` has the reason for each key, or start of keys, that may stay unread."""
        for key in self._config.unread():
            start = next((each for each in unused if f"{key}.".startswith(f"{each}.")), None)
            if start:
                self.draft.note(Topic.NO_EFFECT, [start], unused[start])
            elif is_secret_key(key.rpartition(".")[2]):
                self.draft.note(Topic.NO_EFFECT, [key], "a secret never goes into a manifest")
            else:
                self.draft.note(Topic.DIFFERS, [key], "unknown here, and left out")
