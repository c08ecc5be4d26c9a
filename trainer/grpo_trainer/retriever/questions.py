"""Questions with their passages, from rows in HotpotQA's forms or in the plain one."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_api.errors import InputError
from grpo_api.retrieval import Retrieval
from grpo_trainer.data.cells import unpacked
from grpo_trainer.data.rows import BadRows, Row, Rows

MAX_PASSAGES = 10_000
COLUMNS = ("question", "passages", "context", "answer")
_PLAIN_FORM = '{"question": "...", "passages": ["...", "..."], "gold": [0], "answer": "..."}'


@dataclass(frozen=True)
class Question:
    id: str
    text: str
    passages: tuple[str, ...]
    gold: frozenset[int]
    """Empty if the row names none, or some that it lacks."""
    answers: tuple[str, ...]


class _BadRow(Exception):
    """The cause and the fix."""


def _text(value: Any, field: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise _BadRow(f"{field} is missing, empty or not text. Write it as a JSON string")
    # Half of a surrogate pair is valid in JSON, and no tokenizer takes it.
    return value.strip().encode(errors="replace").decode()


def _items(value: Any, field: str, example: str) -> list[Any]:
    if not isinstance(value := unpacked(value), list):
        raise _BadRow(f"{field} is not a list. Write it as {example}")
    return value


def _pairs(value: Any, field: str, second: str, example: str) -> list[tuple[str, Any]]:
    """The official files have a list of pairs, and the Hub's copy has two lists."""
    if isinstance(value := unpacked(value), dict):
        titles, others = (_items(value.get(key), f"{field}.{key}", "[...]") for key in ("title", second))
        if len(titles) != len(others):
            raise _BadRow(f"{field}.title and {field}.{second} differ in length. Give each title one")
        value = list(map(list, zip(titles, others, strict=True)))
    for index, pair in enumerate(_items(value, field, f"[{example}, ...]")):
        if not (isinstance(pair, list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise _BadRow(f"{field}[{index}] is not a pair with a title. Write it as {example}")
    return [(title, other) for title, other in value]


def _hotpot(row: Row, *, needs_gold: bool) -> tuple[list[str], set[int]]:
    titles: list[str] = []
    passages = []
    for title, sentences in _pairs(row["context"], "context", "sentences", '["Title", ["A sentence."]]'):
        field = f"context[{len(titles)}]"
        if not all(isinstance(each, str) for each in _items(sentences, f"{field}[1]", '["A sentence."]')):
            raise _BadRow(f"{field} has a sentence that is not text. Write each as a JSON string")
        titles.append(title)
        passages.append(_text(" ".join(filter(None, map(str.strip, [title, *sentences]))), field))
    facts = _pairs(row.get("supporting_facts") or [], "supporting_facts", "sent_id", '["Title", 0]')
    wanted = {title for title, _ in facts}
    if (missing := sorted(wanted - set(titles))) and needs_gold:
        raise _BadRow(
            f"supporting_facts names {missing[0][:80]!r}, which is no title in context. Add that paragraph; "
            "of HotpotQA, use the distractor setting"
        )
    return passages, {index for index, title in enumerate(titles) if title in wanted and not missing}


def _passage(value: Any, field: str) -> str:
    if not isinstance(value, dict):
        return _text(value, field)
    text = _text(value.get("text"), f"{field}.text")
    return f"{_text(value['title'], f'{field}.title')} {text}" if value.get("title") else text


def _plain(row: Row) -> tuple[list[str], set[int]]:
    listed = _items(row["passages"], "passages", '["A passage.", "Another."]')
    gold = [] if row.get("gold") is None else _items(row["gold"], "gold", "[0, 3]")
    for place, index in enumerate(gold):
        if isinstance(index, bool) or not isinstance(index, int | float) or index not in range(len(listed)):
            raise _BadRow(
                f"gold[{place}] is not the number of one of the {len(listed)} passages. Count from 0, and "
                "write no quotes"
            )
    return [_passage(each, f"passages[{index}]") for index, each in enumerate(listed)], set(map(int, gold))


def _answers(value: Any) -> tuple[str, ...]:
    if value in (None, ""):
        return ()
    listed = unpacked(value)  # as a CSV cell holds several
    is_listed = isinstance(listed, list) and (
        listed is value or all(isinstance(each, str) for each in listed)
    )
    given = listed if is_listed else [value]
    return tuple(_text(str(each) if type(each) in (int, float) else each, "answer") for each in given)


class Questions:
    """Reads rows as questions. They stay on disk, and reading a bad one raises InputError with its place."""

    def __init__(
        self, rows: Rows, retrieval: Retrieval, *, needs_answers: bool, limit: int | None = None
    ) -> None:
        """Each row needs gold passages, or else an answer."""
        self._rows, self._needs_answers = rows, needs_answers
        self._kept: Sequence[int] = range(len(rows))[:limit]
        self._span = retrieval.positions.most_passages

    def __len__(self) -> int:
        return len(self._kept)

    def __iter__(self) -> Iterator[Question]:
        return (self[index] for index in range(len(self)))

    def drop_bad(self, bad: BadRows) -> Iterator[Question]:
        """Yields the good questions, and adds the other rows to `bad`. At its end they are left out."""
        kept = array("Q")
        for position, index in enumerate(self._kept):
            try:
                yield self[position]
                kept.append(index)
            except InputError as error:
                bad.add(str(error))
        self._kept = kept

    def __getitem__(self, position: int) -> Question:
        index = self._kept[position]
        row = self._rows[index]
        name = next((str(row[key]) for key in ("id", "_id") if row.get(key) is not None), None)
        try:
            return self._parsed(row, name or str(index + 1))
        except _BadRow as error:
            known_as = f" (id {name[:64]!r})" if name else ""
            raise InputError(f"{self._rows.place(index)}{known_as}: {error}.") from None

    def _parsed(self, row: Row, name: str) -> Question:
        if row.get("passages") is not None:
            field, (passages, gold) = "gold", _plain(row)
        elif row.get("context") is not None:
            field, (passages, gold) = "supporting_facts", _hotpot(row, needs_gold=not self._needs_answers)
        else:
            raise _BadRow(f"it has neither passages nor HotpotQA's context. Write a row as {_PLAIN_FORM}")
        text, answers = _text(row.get("question"), "question"), _answers(row.get("answer"))
        if not 0 < len(passages) <= MAX_PASSAGES:
            raise _BadRow(f"it has {len(passages):,} passages. Give it from 1 to {MAX_PASSAGES:,}")
        if self._span and len(passages) > self._span:
            raise _BadRow(f"it has {len(passages):,} passages. Raise spec.retrieval.positions.span to that")
        if self._needs_answers and not answers:
            raise _BadRow("answer is missing, and the reader's is held against it. Add it, or remove the row")
        if not self._needs_answers and not gold:
            raise _BadRow(f"{field} is missing or empty. Name the passages that answer it, or remove the row")
        return Question(name, text, tuple(passages), frozenset(gold), answers)
