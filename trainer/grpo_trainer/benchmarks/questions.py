"""Tells whether two prompts ask the same, whatever their letter case and spacing."""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from grpo_api.base import Json
from grpo_trainer.core.digests import digest

ID_COLUMNS = ("id", "unique_id", "question_id", "Record ID")
# A shorter question can stand inside another by chance.
_QUOTABLE_WORDS = 13
_WORD = re.compile(r"\w+|[^\w\s]")

Words = tuple[str, ...]


def _words(text: str) -> Words:
    """Splits a text into words. A sign is a word too, since 2+3 is not 2-3."""
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _without_stop(words: Words) -> Words:
    return words[:-1] if words[-1:] in (("?",), (".",)) else words


def asked_in(messages: Sequence[Json]) -> str:
    """Gives what the user says, without the system prompt, which may differ between two copies."""
    return "\n".join(str(each.get("content") or "") for each in messages if each["role"] == "user")


def row_text(row: Mapping[str, Any]) -> str:
    """Gives the text that stands for a prompt where a workflow writes its own."""
    cells = {name: value for name, value in row.items() if name not in ID_COLUMNS and value is not None}
    return json.dumps(cells, sort_keys=True, default=str, ensure_ascii=False)


def question_key(messages: Sequence[Json]) -> str:
    """Gives a key that ignores a prompt's spacing. Letter case counts, as a task may be about it."""
    return digest([(each["role"], str(each.get("content") or "").split()) for each in messages])


class Finder:
    """Finds held-out questions in other texts: as the whole text or, if they are long, as a part of it."""

    def __init__(self, questions: Mapping[str, str]) -> None:
        """Takes each question under the id of its problem."""
        self.found: set[str] = set()
        self._ids: dict[Words, list[str]] = defaultdict(list)
        self._lengths: dict[Words, set[int]] = defaultdict(set)
        """Of the long questions, by their first words."""
        for name, text in questions.items():
            words = _words(text)
            self._ids[_without_stop(words)].append(name)
            if len(words) >= _QUOTABLE_WORDS:
                self._lengths[words[:_QUOTABLE_WORDS]].add(len(words))
        self._ids.pop((), None)

    def look_in(self, texts: Iterable[str]) -> None:
        for words in map(_words, texts):
            self._note(words)
            for at in range(len(words) - _QUOTABLE_WORDS + 1 if self._lengths else 0):
                for length in self._lengths.get(words[at : at + _QUOTABLE_WORDS], ()):
                    self._note(words[at : at + length])

    def _note(self, words: Words) -> None:
        self.found.update(self._ids.get(_without_stop(words), ()))
