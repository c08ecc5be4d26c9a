"""Tells a completion's thinking from its reply."""

from grpo_trainer.rewards.samples import Sample

_TAGS, _MISTRAL_TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]")


def with_opening_tag(sample: Sample) -> str:
    """The completion as it would read had the model, and not the chat template, opened <think>."""
    text = sample.completion.replace("\r\n", "\n")
    return "<think>\n" + text.removeprefix("\n") if sample.think_opened else text


def all_but_thinking(sample: Sample) -> str:
    """The completion without the thinking that it starts with. Unlike in `reply`, later tags hide nothing."""
    text = with_opening_tag(sample).strip()
    for opening, closing in (_TAGS, _MISTRAL_TAGS):
        if text.startswith(opening):
            return text.partition(closing)[2].strip()
    return text


def reply(sample: Sample) -> str:
    """What the model says once it has finished thinking. Empty if it never finishes."""
    is_mistral = sample.completion.lstrip().startswith(_MISTRAL_TAGS[0])
    opening, closing = _MISTRAL_TAGS if is_mistral else _TAGS
    _, closed, after = sample.completion.rpartition(closing)
    if sample.think_opened and not closed:
        return ""
    return after.partition(opening)[0]
