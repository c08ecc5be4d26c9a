"""Stands in for verl's built-in maths rewards, which a row picks by its `data_source`.

Each looks for the answer where verl does and pays what verl pays. Formulas are compared as `accuracy` does.
"""

import re
from collections.abc import Callable

from grpo_trainer.rewards.maths.boxes import last_box
from grpo_trainer.rewards.maths.extraction import gold_values
from grpo_trainer.rewards.maths.golds import accepted_answers, gold_fault
from grpo_trainer.rewards.maths.judging import is_spelled_as_gold, verdict_by_value
from grpo_trainer.rewards.maths.questions import Verdict

_TAIL_CHARS = 300

Golds = tuple[str, ...]


def _is_right(golds: Golds, reply: str) -> bool:
    if is_spelled_as_gold(golds, reply):
        return True
    return verdict_by_value([value for gold in golds for value in gold_values(gold)], reply) is Verdict.RIGHT


def _after_hashes(golds: Golds, reply: str) -> float:
    numbers = re.findall(r"#### (-?[0-9.,]+)", reply[-_TAIL_CHARS:])
    return float(bool(numbers) and numbers[-1].replace(",", "") in golds)


def _boxed(golds: Golds, reply: str) -> float:
    box = last_box(reply)
    return float(
        box is not None and box.content is not None and _is_right(golds, f"\\boxed{{{box.content}}}")
    )


def _on_answer_line(golds: Golds, reply: str) -> float:
    lines = re.findall(r"answer\s*:\s*(.+)", reply[-_TAIL_CHARS:], re.IGNORECASE)
    return 1.0 if lines and _is_right(golds, f"<answer>{lines[-1]}</answer>") else -1.0


def _anywhere(golds: Golds, reply: str) -> float:
    return float(_is_right(golds, reply))


_RULES: dict[str, Callable[[Golds, str], float]] = {
    "openai/gsm8k": _after_hashes,
    "lighteval/MATH|DigitalLearningGmbH/MATH-lighteval|HuggingFaceH4/MATH-500": _boxed,
    "math|math_dapo|math_dapo_reasoning|aime.*": _on_answer_line,
    "numina_(aops_forum|synthetic_math|amc_aime|synthetic_amc|cn_k12|olympiads)": _anywhere,
}


def by_data_source(data_source: object, solution_str: str, ground_truth: object) -> float:
    """Raises ValueError for a row that it has no rule for, since a guess would train on wrong rewards."""
    rule = next((rule for names, rule in _RULES.items() if re.fullmatch(names, str(data_source))), None)
    if rule is None:
        raise ValueError(
            f"data_source: {data_source!r:.80} is none of verl's maths sets. In spec.rewards, name accuracy "
            "for other maths, code for programs, or a function of your own."
        )
    if fault := gold_fault(ground_truth):
        raise ValueError(f"reward_model.ground_truth {fault}")
    return rule(accepted_answers(ground_truth), solution_str)
