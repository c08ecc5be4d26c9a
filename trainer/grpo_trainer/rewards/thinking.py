"""Tells a completion's thinking from its reply."""

from collections.abc import Sequence
from typing import Any

from grpo_trainer.rewards.samples import Sample

_LAST_TOKENS = 16


def opens_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith("<think>")


def tokens_open_thinking(prompt_ids: Sequence[int], tokenizer: Any) -> bool:
    return opens_thinking(tokenizer.decode(list(prompt_ids[-_LAST_TOKENS:])))


def with_opening_tag(sample: Sample) -> str:
    """The completion as it would read had the model, and not the chat template, opened <think>."""
    text = sample.completion.replace("\r\n", "\n")
    return "<think>\n" + text.removeprefix("\n") if sample.think_opened else text


def reply(sample: Sample) -> str:
    """What the model says once it has finished thinking. Empty if it never finishes."""
    _, closed, after = sample.completion.rpartition("</think>")
    if sample.think_opened and not closed:
        return ""
    return after.partition("<think>")[0]
