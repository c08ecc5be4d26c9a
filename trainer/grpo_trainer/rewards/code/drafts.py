"""Whether a later block is a new program, or only quotes the earlier one or shows its use."""

import re
from collections.abc import Set

from grpo_trainer.rewards.code.outlines import Outline, cpp_outline, python_outline

_EXAMPLE = re.compile(r"(?i)\b(?:examples?|usage|samples?|outputs?|prints|tests?|demo\w*|instance|e\.g)\b")
_CORRECTION = re.compile(r"(?i)\b(?:correct\w*|fix\w*|actually|instead|final|updated|revised|wait)\b")


class Draft:
    """A block that may be the program. `heading` is the text just before it."""

    def __init__(self, code: str, language: str, heading: str = "") -> None:
        self.outline = cpp_outline(code) if language == "cpp" else python_outline(code)
        self.lines = [line for line in code.split("\n") if line.strip()]
        self.unindented = "".join(f"\n{line.strip()}" for line in self.lines) + "\n"
        first_line = self.lines[0].strip() if self.lines else ""
        title = heading.rstrip().rpartition("\n")[2]
        if first_line.startswith(("#", "//")):
            title += first_line
        self.is_called_example = bool(_EXAMPLE.search(title)) and not _CORRECTION.search(title)


def replaces(later: Draft, earlier: Draft, *, names: Set[str], has_input: bool) -> bool:
    """Whether the later block takes the earlier one's place as the program.

    `names` are what the tests ask of the program, and `has_input` says that they supply standard input.
    """
    new, old = later.outline, earlier.outline
    if not old.is_code and not names & old.variables:
        return new.is_code or bool(new.variables) or not old.variables
    if _quotes(later, earlier):
        return False
    if names & new.defines:
        return True
    if not new.is_code or _uses(new, old):
        return bool(names & new.variables) and not _uses(new, old)
    if names & (old.defines | old.variables):
        return False
    if has_input and old.reads and old.runs:
        if new.reads:
            return new.runs and (new.writes or not old.writes)
        # Code with data of its own is an example. What prints a bare constant is a guess at the answer.
        has_names = new.defines - {"main"} or new.variables or new.needs
        return new.runs and not has_names and not later.is_called_example
    return bool(new.defines - {"main"}) or (new.runs and (new.reads or not later.is_called_example))


def _uses(new: Outline, old: Outline) -> bool:
    """Whether it needs something of the earlier block's, and rewrites none of it but `main`."""
    if (new.defines & old.defines) - {"main"} or (new.is_whole_file and old.runs):
        return False
    return not new.needs.isdisjoint(old.defines | old.variables)


def _quotes(later: Draft, earlier: Draft) -> bool:
    """Whether it repeats a run of the earlier block's lines that is no program on its own."""
    start = earlier.unindented.find(later.unindented)
    if start < 0:
        return False
    following = earlier.unindented.count("\n", 0, start) + len(later.lines)
    stops_midway = following < len(earlier.lines) and earlier.lines[following][0].isspace()
    return stops_midway or bool(
        later.outline.defines < earlier.outline.defines
        or later.outline.needs & (earlier.outline.variables - earlier.outline.needs)
    )
