"""GPQA's multiple-choice prompt, and the letter that a reply settles on."""

import re
from collections.abc import Mapping
from typing import Any

from grpo_trainer.core.digests import digest

COLUMNS = ("Question", "Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")

# The prompt is part of the protocol. It is lighteval's (MIT), adapted there from OpenAI's simple-evals (MIT).
_PROMPT = (
    "Answer the following multiple choice question. The last line of your response should be of the "
    "following format: 'Answer: $LETTER' (without quotes) where LETTER is one of ABCD. Think step by step "
    "before answering.\n\n{}\n\nA) {}\nB) {}\nC) {}\nD) {}"
)

_DRESSING = re.compile(r"\\(?:text\w*|math\w+)|\\[()\[\],; ]|[*_$`'\"{}]")
_CHOICE = re.compile(
    r"(?:(?i:\banswer\b\s*+(?:is\b\s*+:?|:)\s*+(?:option|choice)?)|\\boxed)[\s(\[]*+(?:\\boxed[\s(]*+)?"
    r"(?P<letter>[A-D]\b(?![-+=^])|[a-d](?=[).\]]*+[ \t\r]*+$))"
    r"(?P<hedge>[)\]]?[ \t]*+(?:,|/|or\b|and\b)[ \t(]*+[A-D]\b(?![ \t]+[a-z]))?",
    re.MULTILINE,
)
_ALONE = re.compile(r"\(?([A-D])[).]?")


def pose(row: Mapping[str, Any]) -> tuple[str, str]:
    """Gives the prompt and the right letter, which follows from the question and so is one for all models."""
    question, right, *options = (str(row[column]).strip() for column in COLUMNS)
    place = int(digest(question), 16) % 4
    options.insert(place, right)
    return _PROMPT.format(question, *options), "ABCD"[place]


def chosen_letter(reply: str) -> str | None:
    """Finds the last choice that is stated as the answer. One that names two letters is none."""
    text = _DRESSING.sub(" ", re.sub("</?answer>", "\n", reply))
    if choices := list(_CHOICE.finditer(text)):
        return None if choices[-1]["hedge"] else choices[-1]["letter"].upper()
    alone = _ALONE.fullmatch(text.strip().rpartition("\n")[2].strip())
    return alone[1] if alone else None
