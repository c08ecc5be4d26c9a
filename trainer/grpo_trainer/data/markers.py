"""The text that a chat template puts around messages, found by giving it some."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from grpo_trainer.data.messages import Messages

THINK, END_OF_THINKING = "<think>", "</think>"
TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Za-z_]+\]")
"""What special tokens look like."""

_PIECE = re.compile(rf"{TAG.pattern}|\w+|\S")
_SYSTEM, _ASKED, _ANSWERED, _ASKED_AGAIN = (f"\ue000{number}\ue001" for number in range(4))


def _pieces(text: str) -> list[str]:
    return _PIECE.findall(text)


def _shared_start(first: list[str], second: list[str]) -> list[str]:
    return [
        piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    ]


def _pattern(pieces: Sequence[str]) -> str:
    """Matches the pieces with any spacing between them, or nothing at all if there are none."""
    return r"\s*".join(map(re.escape, pieces)) if pieces else "(?!)"


def _between(text: str, start: str, end: str | None = None) -> str:
    after = text.partition(start)[2]
    if end is None:
        return after
    return after.partition(end)[0] if end in after else ""


@dataclass(frozen=True)
class Markers:
    """Holds the text by which a chat template marks the parts of a conversation.

    A marker that the template does not have is empty, or matches nothing.
    """

    bos: str
    """The token that the template puts first, and only there."""
    opening: re.Pattern[str]
    """How a conversation starts, after that token."""
    starts_bare: bool
    """A conversation may also start with a message's own text."""
    user: re.Pattern[str]
    """What comes before a message of the user."""
    reply: re.Pattern[str]
    """What comes before a reply."""
    question_end: re.Pattern[str]
    """What closes a text whose last message is the user's."""
    generation_prompt: str
    """All that follows the user's last words."""
    gap: str
    """What the template has between its generation prompt and a reply's text, such as a space."""
    answer_end: str

    @classmethod
    def of(cls, render: Callable[[Messages, bool], str], bos: str | None) -> Self:
        """`render` takes messages and whether to add the generation prompt, and gives "" if it fails."""
        system, asked, answered, again = (
            {"role": role, "content": text}
            for role, text in (
                ("system", _SYSTEM),
                ("user", _ASKED),
                ("assistant", _ANSWERED),
                ("user", _ASKED_AGAIN),
            )
        )
        prompt, with_system = render([asked], True), render([system, asked], True)
        whole, longer = render([asked, answered], False), render([asked, answered, again], True)
        tail, before_answer = _between(prompt, _ASKED), _between(whole, _ASKED, _ANSWERED)
        answer_end = _between(whole, _ANSWERED)
        # SmolLM calls the token that opens every message its BOS.
        bos = bos if bos and prompt.startswith(bos) and bos not in tail else ""

        question_end = _shared_start(_pieces(_between(render([asked], False), _ASKED)), _pieces(tail))
        reply = _shared_start(_pieces(tail.partition(THINK)[0]), _pieces(before_answer))
        if len(question_end) < len(reply):
            reply = reply[len(question_end) :]
        else:  # the template has no generation prompt of its own
            question_end = []
        user = _pieces(_between(longer, _ANSWERED, _ASKED_AGAIN))
        user = [each for each in user[len(_shared_start(user, _pieces(answer_end))) :] if each != bos]
        heads = [
            _pieces(text.removeprefix(bos).partition(first)[0])
            for text, first in ((prompt, _ASKED), (with_system, _SYSTEM))
            if first in text
        ]
        gap = before_answer.removeprefix(tail) if before_answer.startswith(tail) else ""
        return cls(
            bos=bos,
            opening=re.compile("|".join(_pattern(pieces[:2]) for pieces in [*heads, user])),
            starts_bare=[] in heads,
            user=re.compile(_pattern(user)),
            reply=re.compile(_pattern(reply)),
            question_end=re.compile(rf"{_pattern(question_end)}\s*\Z"),
            generation_prompt=tail,
            gap="" if THINK in gap or END_OF_THINKING in gap else gap,
            answer_end=answer_end,
        )

    def after_last_reply(self, text: str) -> str | None:
        """What follows the last marker of a reply. None if there is no such marker."""
        *earlier, last = self.reply.split(text)
        return last if earlier else None
