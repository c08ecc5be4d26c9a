"""Rewards for the layout of a completion: its tags and its steps of reasoning."""

import re

import regex

from grpo_trainer.rewards.samples import Mark

PATTERN_SECONDS = 1.0

TAGS = ("<think>", "</think>", "<answer>", "</answer>")
_TAGS_ON_THEIR_LINES = ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>")
_STEP = re.compile(
    r"Step \d+:|^[ \t]*\d+[.)][ \t]|^[ \t]*[-*][ \t]|\b(?:First|Second|Next|Finally),", re.MULTILINE
)


def answer_section(text: str) -> str | None:
    """The inside of the answer tags, if the text is one think section and then one answer section."""
    text = text.strip()
    if any(text.count(tag) != 1 for tag in TAGS):
        return None
    rest = text.partition("\n</think>\n")[2]
    # Chat templates put an empty line after the thinking.
    answer = rest.lstrip("\n")
    if text.startswith("<think>\n") and answer.startswith("<answer>\n"):
        return answer[len("<answer>") : -len("</answer>")] if answer.endswith("\n</answer>") else None
    return None


def tag_count(text: str) -> float:
    """A quarter for each tag that appears once, on a line of its own and after those that it follows."""
    places = [
        text.index(tag)
        for tag, on_its_line in zip(TAGS, _TAGS_ON_THEIR_LINES, strict=True)
        if text.count(tag) == 1 and on_its_line in text
    ]
    return sum(place == max(places[: index + 1]) for index, place in enumerate(places)) / 4


def reasoning_steps(text: str) -> float:
    return min(1.0, len(_STEP.findall(text)) / 3)


def matches(pattern: str, text: str) -> Mark:
    """1 if the whole text, outer blanks aside, matches. A match that takes too long is no match."""
    try:
        found = regex.fullmatch(pattern, text.strip(), flags=regex.DOTALL, timeout=PATTERN_SECONDS)
    except (TimeoutError, MemoryError):
        return Mark(0.0, "pattern_timeouts")
    return Mark(float(found is not None))
