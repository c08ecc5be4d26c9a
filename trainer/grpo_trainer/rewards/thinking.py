"""Tells a completion's thinking from its reply."""

from grpo_trainer.rewards.samples import Sample


def with_opening_tag(sample: Sample) -> str:
    """The completion as it would read had the model, and not the chat template, opened <think>."""
    text = sample.completion.replace("\r\n", "\n")
    return "<think>\n" + text.removeprefix("\n") if sample.think_opened else text


def all_but_thinking(sample: Sample) -> str:
    """The completion without the thinking that it starts with. Unlike in `reply`, later tags hide nothing."""
    text = with_opening_tag(sample).strip()
    for opening, closing in (("<think>", "</think>"), ("[THINK]", "[/THINK]")):
        if text.startswith(opening):
            return text.partition(closing)[2].strip()
    return text


def reply(sample: Sample) -> str:
    """What the model says once it has finished thinking. Empty if it never finishes."""
    _, closed, after = sample.completion.rpartition("</think>")
    if sample.think_opened and not closed:
        return ""
    return after.partition("<think>")[0]
