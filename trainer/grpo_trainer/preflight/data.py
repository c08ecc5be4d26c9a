"""What the data's lengths mean for a run."""

import random
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts, needed_columns
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.data.rows import BadRows, Rows, require_column
from grpo_trainer.data.template import ReplyStart, prefill_of
from grpo_trainer.preflight.verdicts import noting, passed, share, warning

NOTABLE_SHARE = 0.05
_PROMPTS_READ = 200
_FINAL_ANSWER = re.compile(r"\\boxed\{|</answer>|^#### |```\s*\Z", re.MULTILINE)


@dataclass(frozen=True)
class Workload:
    """What training gets from the data."""

    items: int
    """Prompts, or the sequences of an SFTRun."""
    longest: int
    """Tokens of the longest sequence, with its completion."""
    stored_tokens: int = 0
    """Those that the trainer keeps on the volume."""
    is_exact: bool = True


class Lengths:
    """Gives percentiles of token counts. It keeps a histogram, so its size does not grow with the data."""

    def __init__(self, lengths: Iterable[int]) -> None:
        counts = Counter(filter(None, lengths))
        self._values = sorted(counts)
        self._ranks = list(accumulate(counts[value] for value in self._values))

    def percentile(self, percent: int) -> int:
        return self._values[bisect_left(self._ranks, self._ranks[-1] * percent / 100)]

    def longest_within(self, limit: int) -> int:
        return self._values[bisect_left(self._values, limit + 1) - 1]

    def __str__(self) -> str:
        median, high, higher, longest = map(self.percentile, (50, 90, 99, 100))
        return f"median {median:,}, 90% within {high:,}, 99% within {higher:,}, longest {longest:,}"


def sample(positions: Sequence[int], size: int) -> list[int]:
    """Draws the same random sample each time. It is in no order, so that its start is a sample too."""
    return random.Random(0).sample(positions, min(size, len(positions)))


def check_columns(rows: Rows, spec: GRPORunSpec) -> list[Check]:
    found: list[Check] = []
    for column, fix in needed_columns(spec, rows).items():
        with noting("data", found):
            require_column(rows, column, fix)
    return found


def check_bad_rows(bad: BadRows, rows: int) -> list[Check]:
    message = f"{share(bad.count, rows)} rows cannot be read, and are dropped. {bad}"
    return [warning("data", "BadRows", message)] if bad.count else []


def _is_whole_answer(prefill: str, golds: Iterable[object], *, is_shared: bool) -> bool:
    """A start that many rows share is an instruction, even if it is a whole sentence."""
    start, text = ReplyStart(prefill), prefill.strip()
    if start.opens_thinking or start.unclosed:
        return False
    if _FINAL_ANSWER.search(text) or any(text == str(gold).strip() for gold in golds):
        return True
    return not is_shared and (text.endswith((".", "!", "$", "。")) or text[-1].isdigit())


def check_prefills(prompts: Prompts, spec: GRPORunSpec) -> list[Check]:
    """Whether the data is one for supervised training, whose conversations hold their answers."""
    chosen = sample(prompts.kept, _PROMPTS_READ)
    prefills = {index: (prefill_of(prompts.messages(index)) or "").strip() for index in chosen}
    uses, columns = Counter(prefills.values()), required_columns(spec.rewards)
    whole = [
        index
        for index, text in prefills.items()
        if text
        and _is_whole_answer(
            text, map(prompts.rows[index].get, columns), is_shared=uses[text] > max(1, len(chosen) // 10)
        )
    ]
    if len(whole) <= NOTABLE_SHARE * len(chosen):
        return []
    message = (
        f"{share(len(whole), len(chosen))} sampled prompts end with a message of the assistant that looks "
        f"like a whole answer; {prompts.rows.place(min(whole))} has {prefills[min(whole)][-80:]!r}. Such a "
        "message is the start of the reply, so the model would only add to it. Remove it, or use the data "
        "in an SFTRun."
    )
    return [warning("data", "AnswerInPrompt", message)]


def check_prompts(prompts: Prompts, lengths: Lengths) -> list[Check]:
    rows, dataset = len(prompts.rows), prompts.dataset
    found = check_bad_rows(prompts.bad, rows)
    if prompts.too_long > NOTABLE_SHARE * rows:
        message = (
            f"{share(prompts.too_long, rows)} prompts have more than {dataset.max_prompt_tokens:,} tokens, "
            f"and are dropped ({lengths}). To keep 99%, set spec.dataset.maxPromptTokens to "
            f"{lengths.percentile(99)}."
        )
        found.append(warning("data", "PromptsDropped", message))
    if prompts.empty > NOTABLE_SHARE * rows:
        message = f"{share(prompts.empty, rows)} rows have nothing in {dataset.prompt_column!r}"
        found.append(warning("data", "EmptyRows", f"{message}. Check spec.dataset.promptColumn."))
    summary = (
        f"{share(len(prompts.kept), rows)} prompts are used; {prompts.too_long:,} are too long and "
        f"{prompts.empty:,} empty. Tokens with the template: {lengths}."
    )
    return found or [passed("data", summary)]
