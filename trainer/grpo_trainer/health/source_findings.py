"""Puts what is found in the sources of a mixture among the findings of its totals."""

from collections.abc import Sequence

from grpo_api.findings import MAX_FINDING_CHARS, Finding
from grpo_api.sources import SourceSpec

_CUT = " ... "


def named(found: Sequence[tuple[SourceSpec, Finding]]) -> Finding:
    """Joins findings of one reason. It gives the evidence of the first source, and the names of the rest."""
    (source, first), others = found[0], ", ".join(source.name for source, _ in found[1:])
    message = source.named_in(first.message) + (f" The same holds for {others}." if others else "")
    if len(message) > MAX_FINDING_CHARS:  # the start has the name, and the end has the advice
        half = (MAX_FINDING_CHARS - len(_CUT)) // 2
        message = message[:half] + _CUT + message[-half:]
    return first.model_copy(update={"message": message})


def with_sources(totals: Sequence[Finding], found: Sequence[tuple[SourceSpec, Finding]]) -> list[Finding]:
    """Each reason comes at most once, and a finding that names a source replaces that of the totals."""
    by_reason = {each.reason: each for each in totals}
    for reason in dict.fromkeys(each.reason for _, each in found):
        by_reason[reason] = named([(source, each) for source, each in found if each.reason == reason])
    return list(by_reason.values())
