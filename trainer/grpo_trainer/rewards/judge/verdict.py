"""Reads the score out of what the judge says."""

import re

from grpo_trainer.rewards.judge.question import MAX_SCORE

_DECORATION = r"[ \t*_`\"']{0,16}"
_SCORE = re.compile(
    rf"([0-9]{{1,2}}(?:\.[0-9]{{1,6}})?)(?:{_DECORATION}(?:/|out of) ?{MAX_SCORE})?[\s*_`\"'.]*"
)


def _after_thinking(text: str) -> str:
    said = text.rpartition("</think>")[2].rpartition("[/THINK]")[2]
    return "" if said.lstrip().startswith(("<think>", "[THINK]")) else said


def score_in(text: str, label: str) -> float | None:
    """Gives the score after `label`, from 0 to 1. None unless the judge gave one clear score on the scale."""
    # Where no number follows the label, the judge only repeats its instructions.
    verdict = rf"{re.escape(label)}{_DECORATION}[:=]\s{{0,4}}{_DECORATION}(?=[-+.0-9])(.*)"
    found = [_SCORE.fullmatch(rest) for rest in re.findall(verdict, _after_thinking(text), re.IGNORECASE)]
    scores = {float(each[1]) if each else None for each in found}
    score = scores.pop() if len(scores) == 1 else None
    return None if score is None or score > MAX_SCORE else score / MAX_SCORE
