"""Turns a cell of the data into the answers that it accepts. It is cheap enough to run on every row."""

import json
import re
from collections.abc import Mapping, Sequence, Sized

from grpo_trainer.rewards.maths.boxes import HASHES, last_box, unemphasised

# What data sets hold where there is no answer. "None", "Na" and "unknown" are answers.
_PLACEHOLDER = re.compile(
    r"NA|(?i:n/a|<na>|nan|null|proof|not ?found|tbd|todo)"
    r"|(?:[\s$~]|\\[()\[\],;! ]|\\(?:boxed|text)\{\s*\})*+"
)
_CONSTANT = re.compile(r"(?<![A-Za-z\\{])[cC](?![A-Za-df-wz_])")
_VARIABLE = re.compile(r"(?<![A-Za-bd-z\\])[txy](?![A-Za-z])")
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
_ITEM = re.compile(rf"{_STRING}|-?\d[\d.]*+(?:[eE][-+]?\d+)?|null|None", re.DOTALL)
# NumPy prints a list with no commas.
_LIST = re.compile(rf"\[\s*(?:(?:{_ITEM.pattern})\s*,?\s*)*+\]", re.DOTALL)
_ESCAPE = re.compile(r"""(?:\\u[0-9a-fA-F]{4})+|\\[\\"'/]|\\[nrt](?![a-z])""")


def accepted_answers(cell: object) -> tuple[str, ...]:
    """The text of each answer, or whole solution, in the cell. There is none if the cell has a fault."""
    texts = map(_as_text, _items(cell))
    return tuple(dict.fromkeys(text for text in texts if not _PLACEHOLDER.fullmatch(text)))


def gold_fault(cell: object) -> str | None:
    """Why the cell cannot serve as a gold, and the fix, in words that follow the column's name."""
    if accepted_answers(cell):
        return None
    items = _items(cell)
    if any(isinstance(item, Mapping) for item in items):
        return (
            f"holds {cell!r:.80}, which is an object and not an answer. "
            "Name the field that has the answer in the reward's `column`, as in reward_model.ground_truth."
        )
    if any(isinstance(item, bytes) for item in items):
        return f"holds {cell!r:.80}, which is not text. Store the answer as text or a number."
    what = "is empty" if cell is None or not str(cell).strip() else f"holds {cell!r:.80}, which is no answer"
    return f"{what}. Fill in the gold answer, or leave the row out."


def is_malformed(cell: object) -> bool:
    """Whether the cell holds something that can be no answer, and does not merely lack one."""
    return any(isinstance(item, Mapping | bytes) for item in _items(cell))


def short_answer(gold: str) -> str:
    """What a solution has after `####` or in its last box. Any other gold is returned whole."""
    gold = unemphasised(gold.rpartition("</think>")[2]) or gold
    hashes, box = HASHES.search(gold), last_box(gold)
    # In Markdown, `####` also starts a heading.
    if hashes and not last_box(hashes[1]) and not (box and re.match(r"[A-Za-z]{3}", hashes[1])):
        return hashes[1].strip() or gold
    return box.content if box and box.content else gold


def other_meanings(gold: str) -> list[str]:
    """What a key may also mean: metres by `12 m`, three options by `ACD`, and `x + C` by `x + c`."""
    if len(set(_CONSTANT.findall(gold))) == 1 and _VARIABLE.search(gold):
        return [_CONSTANT.sub(lambda letter: letter[0].swapcase(), gold)]
    if measure := re.fullmatch(r"(-?[\d.,]+) +([mgshLKNJWVAC](?:\^\d)?)\.?", gold):
        return [rf"{measure[1]} \text{{{measure[2]}}}"]
    letters = re.sub(r"[,;\s]|and", "", gold)
    if re.fullmatch("A?B?C?D?E?F?G?H?I?J?", letters) and len(letters) > 1:
        return [letters, ", ".join(letters)]
    return []


def unquoted(text: str) -> str:
    """The contents of a JSON or Python string. One with a bare `\\frac` was never escaped, and is left so."""
    text = text[1:-1] if text.startswith(("'", '"')) else text
    if "\\" in _ESCAPE.sub("", text):
        return text
    return _ESCAPE.sub(lambda escape: "'" if escape[0] == r"\'" else json.loads(f'"{escape[0]}"'), text)


def _items(cell: object) -> Sequence[object]:
    if isinstance(cell, str):
        return _listed_in(cell.strip())
    if isinstance(cell, list | tuple):
        return cell
    # This is a NumPy or Arrow array. A NumPy number has the method too, but no length.
    if hasattr(cell, "tolist") and hasattr(cell, "__len__") and not isinstance(cell, bytes):
        return _items(cell.tolist())
    return [cell]


def _listed_in(text: str) -> list[str]:
    """The items of a list that is stored as text. With no quoted item, `[1, 2]` is an interval."""
    if not _LIST.fullmatch(text):
        return [text]
    items = [item for item in _ITEM.findall(text) if item not in ("null", "None")]
    if items and not any(item.startswith(("'", '"')) for item in items):
        return [text]
    return [unquoted(item) for item in items]


def _as_text(gold: object) -> str:
    if gold is None or isinstance(gold, Mapping | bytes):
        return ""
    if isinstance(gold, float) and not gold.is_integer():
        # Fifteen digits drop the noise of binary fractions, as in 0.30000000000000004.
        return f"{gold:.15g}"
    if isinstance(gold, Sized) and not isinstance(gold, str):
        # A list inside the list of answers is one point or interval.
        parts = [_as_text(part) for part in _items(gold) if part is not gold]
        return f"[{', '.join(parts)}]" if parts else ""
    return str(gold).strip()
