"""The sources of a GRPORun's tasks."""

from dataclasses import dataclass

from grpo_api.spec import GRPORunSpec


@dataclass(frozen=True)
class SourceSpec:
    name: str
    """Empty for the only source of a run."""
    weight: float
    spec: GRPORunSpec
    """The run as it would be with this source alone."""


def sources_of(spec: GRPORunSpec) -> list[SourceSpec]:
    return [SourceSpec("", 1, spec)]
