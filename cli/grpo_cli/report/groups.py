"""Shows each group: its prompt once, and its completions side by side."""

import math

from grpo_cli.report.axes import short
from grpo_cli.report.markup import Content, Html, note, tag, verbatim
from grpo_cli.report.runs import Run
from grpo_cli.report.samples import Group, Sample


def _text(body: str) -> Html:
    return verbatim(body) if body else note("(empty)")


def _signed(value: float) -> str:
    return f"+{short(value)}" if value > 0 else short(value)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _standing(sample: Sample) -> Content:
    parts: list[Content] = []
    if sample.total is not None:
        parts.append(
            tag("b", f"Reward {short(sample.total)}" if math.isfinite(sample.total) else "No reward")
        )
    if sample.advantages:
        parts.append(tag("span", f"advantage {' to '.join(map(_signed, sample.advantages))}"))
    return tag("p", parts, class_="standing") if parts else None


def _direction(sample: Sample) -> str:
    """The class that says which way the update pushes it."""
    if sample.advantages and min(sample.advantages) > 0:
        return "up"
    return "down" if sample.advantages and max(sample.advantages) < 0 else ""


def _badges(sample: Sample) -> Content:
    # The reward named `episode` is the total, which the heading has.
    rewards = {
        name: value for name, value in sample.rewards.items() if (name, value) != ("episode", sample.total)
    }
    badges = [
        tag("span", tag("bdi", name), f" {short(value)}", class_="badge") for name, value in rewards.items()
    ]
    if sample.is_cut:
        badges.append(tag("span", "cut off", class_="badge warn"))
    return tag("p", badges, class_="badges") if badges else None


def _completion(sample: Sample, *, has_own_prompt: bool) -> Html:
    facts = [
        _counted(sample.tokens, "token") if sample.tokens is not None else "",
        _counted(sample.turns, "turn") if sample.turns > 1 else "",
        f"ended {sample.ending}" if sample.ending not in ("", "Done") else "",
    ]
    line = " · ".join(filter(None, facts))
    own = (
        tag("details", tag("summary", "Its prompt differs"), _text(sample.prompt)) if has_own_prompt else None
    )
    return tag(
        "li",
        tag("header", _standing(sample), _badges(sample), note(line) if line else None, own),
        _text(sample.completion),
        class_=f"completion {_direction(sample)}".strip(),
    )


def _caption(group: Group) -> str:
    shown = len(group.samples)
    if group.size == 1:
        return "Completion"
    count = f"{shown} completions" if shown == group.size else f"{shown} of {group.size} completions"
    return f"{count}, best first" if group.rewards_differ else f"{count}, with equal rewards"


def _group(group: Group) -> Html:
    prompt = group.samples[0].prompt
    cards = [_completion(sample, has_own_prompt=sample.prompt != prompt) for sample in group.samples]
    return tag(
        "article",
        note(f"Prompt, from {group.source}" if group.source else "Prompt"),
        tag("div", _text(prompt), class_="prompt"),
        note(_caption(group)),
        tag("ol", cards, class_="completions"),
    )


def completions(run: Run) -> Content:
    last = max(run.samples, default=None)
    return [
        tag(
            "details",
            tag("summary", f"Step {step:,}"),
            map(_group, groups),
            open="" if step == last else None,
        )
        for step, groups in run.samples.items()
    ] or None
