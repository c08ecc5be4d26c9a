"""Whether a model that writes as the prompt shows earns the format rewards."""

import re
from collections.abc import Sequence

from grpo_api.preflight import Check
from grpo_api.rewards import Reward
from grpo_trainer.preflight.probes import Posed
from grpo_trainer.preflight.verdicts import warning
from grpo_trainer.rewards import layout

LAYOUT_REWARDS = ("format", "tag_count", "code_format")
# A pair of tags with what is between them. Pairs in a row are a layout; "<a> </a> and <b> </b>" is not.
_SECTION = r"<([A-Za-z_]\w*)>(?:(?!<\1>).){0,2000}?</\1>"
_GAP = r"(?:\s|\\n)*"  # a backslash and an n are what YAML's single quotes leave of a line break
_TAG_WITH_GAPS = re.compile(rf"{_GAP}(</?[A-Za-z_]\w*>){_GAP}")


def shown_layouts(posed: Posed) -> list[str]:
    """The examples of an answer with several tagged sections that the prompt holds."""
    layouts = []
    for text in (str(message.get("content") or "") for message in posed.messages):
        runs: list[list[re.Match[str]]] = []
        for section in re.finditer(_SECTION, text, re.DOTALL):
            if runs and re.fullmatch(_GAP, text[runs[-1][-1].end() : section.start()]):
                runs[-1].append(section)
            else:
                runs.append([section])
        layouts += [text[run[0].start() : run[-1].end()] for run in runs if len(run) > 1]
    return layouts


def _respaced(text: str) -> list[str]:
    """With each tag on a line of its own, with no blanks at the tags, and with blanks between sections."""
    tight = _TAG_WITH_GAPS.sub(r"\1", text)
    on_own_lines = re.sub(r"\n+", "\n", _TAG_WITH_GAPS.sub(r"\n\1\n", tight)).strip()
    return [on_own_lines, tight, tight.replace("><", ">\n<"), tight.replace("><", "> <")]


def _is_earned(reward: Reward, text: str) -> bool:
    if reward.pattern:
        return bool(layout.matches(reward.pattern, text).value)
    return (
        layout.tag_count(text) > 0 if reward.name == "tag_count" else layout.answer_section(text) is not None
    )


def layout_not_rewarded(reward: Reward, shown: str, fix: str) -> Check:
    message = f"The prompt shows the layout {shown!r:.200}, which earns no {reward.label} reward. {fix}"
    return warning("rewards", "LayoutNotRewarded", message)


def check_layout(reward: Reward, rows: Sequence[Posed]) -> list[Check]:
    """Warns if the layout that the prompts show would not earn one of the `LAYOUT_REWARDS`."""
    for shown in filter(None, map(shown_layouts, rows)):
        if any(_is_earned(reward, text) for text in shown):
            continue
        # A pattern may also want more than placeholders between the tags, which is no fault of the layout.
        if paid := [text for each in shown for text in _respaced(each) if _is_earned(reward, text)]:
            fix = f"Show it as {paid[0]!r:.200} in the prompt, or use `format` with a pattern that takes it."
            return [layout_not_rewarded(reward, shown[-1], fix)]
    return []
