"""What an import has to say beside the manifest, and its layout on standard error."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

_WIDTH = 110
_NAMES_SHOWN = 3


class Topic(Enum):
    TO_DO = "Before you apply it"
    DIFFERS = "What differs"
    ASSUMED = "What was assumed"
    NO_EFFECT = "Left out, with no effect on training"


@dataclass(frozen=True)
class Note:
    """`text` holds no value that the manifest does not, since a file's values may be secrets."""

    topic: Topic
    keys: tuple[str, ...]
    text: str


def _some(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def laid_out(notes_by_run: Mapping[str, Sequence[Note]]) -> str:
    """Each reason once, with all of its keys, and with its runs unless it holds for all."""
    lines = []
    for topic in Topic:
        groups: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
        for run, notes in notes_by_run.items():
            for note in (note for note in notes if note.topic is topic):
                keys, runs = groups.setdefault(note.text, ({}, {}))
                keys.update(dict.fromkeys(note.keys))
                runs[run] = None
        lines += ["", f"{topic.value}:"] if groups else []
        for text, (keys, runs) in groups.items():
            where = f" [{_some(list(runs))}]" if len(runs) < len(notes_by_run) else ""
            lines += textwrap.wrap(
                f"{', '.join(keys)}{': ' * bool(keys)}{text}.{where}",
                _WIDTH,
                initial_indent="  - ",
                subsequent_indent="    ",
                break_long_words=False,
                break_on_hyphens=False,
            )
    return "\n".join(lines)
