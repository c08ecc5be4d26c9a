"""The sources of a GRPORun's tasks."""

import re
from dataclasses import dataclass

from grpo_api.spec import GRPORunSpec

_OF_A_SOURCE = re.compile(r"\bspec\.(?=(dataset|rewards|environment|workflow|tools)\b)")
_LIMIT = re.compile(r"\b(spec\.)?rollout\.maxCompletionTokens\b")


@dataclass(frozen=True)
class SourceSpec:
    name: str
    """Empty for the only source of a run."""
    weight: float
    spec: GRPORunSpec
    """The run as it would be with this source alone."""
    path: str = "spec"
    """Where its fields are in the manifest."""
    has_own_limit: bool = False
    """Whether its completions have a lower limit than the run's."""

    def with_own_paths(self, message: str) -> str:
        """Takes a message about `spec`, and makes it name the fields that the manifest has."""
        message = _OF_A_SOURCE.sub(f"{self.path}.", message)
        return _LIMIT.sub(f"{self.path}.maxCompletionTokens", message) if self.has_own_limit else message

    def named_in(self, message: str) -> str:
        """The same, and it starts with the name of a mixture's source."""
        return f"Source {self.name}: {self.with_own_paths(message)}" if self.name else message


def sources_of(spec: GRPORunSpec) -> list[SourceSpec]:
    if spec.mixture is None:
        return [SourceSpec("", 1, spec)]
    return [
        SourceSpec(
            each.name,
            each.weight,
            spec.with_only(each),
            f"spec.mixture[{at}]",
            has_own_limit=each.max_completion_tokens not in (None, spec.rollout.max_completion_tokens),
        )
        for at, each in enumerate(spec.mixture)
    ]
