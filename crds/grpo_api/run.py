"""The GRPORun object, and what may not change about one."""

import re
from collections.abc import Iterable
from functools import reduce
from typing import ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, Document, Problem, Rule
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Status

KIND = "GRPORun"
PLURAL = "grporuns"

# A PyTorchJob's Services are named <run>-<5>-a<attempt>-worker-<index>, and hold 63 characters.
MAX_NAME_CHARS = 40
_NAME = "^[a-z]([-a-z0-9]*[a-z0-9])?$"

# A checkpoint continues only the training that wrote it.
FIXED_FIELDS = (
    "model",
    "dataset",
    "rewards",
    "algorithm",
    "training",
    "trainerArgs",
    "storage",
    "resumeFrom",
    "benchmarks",
    "evaluation.bestBy",
    "workers.nodes",
    "workers.gpus",
    "rollout.engine",
    "rollout.maxCompletionTokens",
    "rollout.temperature",
    "rollout.topP",
    "rollout.topK",
    "rollout.minP",
    "rollout.repetitionPenalty",
)
FIXED_MESSAGE = "cannot change once training has started; change it back, or start a new run"


_NOT_STARTED = "!has(oldSelf.status) || !has(oldSelf.status.startTime)"
# A mistyped name can be mended. But the trainer has been told whether it may remove exports.
_REPO_STAYS = Rule(
    f"{_NOT_STARTED} || has(self.spec.hub.repo) == has(oldSelf.spec.hub.repo)",
    "cannot be added or removed once training has started; change it back, or start a new run",
    ".spec.hub.repo",
)


def _unchanged(path: str) -> Rule:
    new, old = f"self.spec.{path}", f"oldSelf.spec.{path}"
    return Rule(
        f"{_NOT_STARTED} || (has({new}) ? has({old}) && {new} == {old} : !has({old}))",
        FIXED_MESSAGE,
        f".spec.{path}",
    )


def differing_fields(old: GRPORunSpec, new: GRPORunSpec, paths: Iterable[str]) -> list[str]:
    first, second = old.to_json(), new.to_json()
    return [
        f"spec.{path}"
        for path in paths
        if reduce(dict.get, path.split("."), first) != reduce(dict.get, path.split("."), second)  # type: ignore[arg-type]
    ]


def changed_fixed_fields(old: GRPORunSpec, new: GRPORunSpec) -> list[Problem]:
    found = [Problem(field, FIXED_MESSAGE) for field in differing_fields(old, new, FIXED_FIELDS)]
    if (old.hub.repo is None) != (new.hub.repo is None):
        found.append(Problem("spec.hub.repo", _REPO_STAYS.message))
    return found


class Metadata(Document):
    """The part of Kubernetes' ObjectMeta that we read."""

    name: str
    namespace: str | None = None
    uid: str = ""
    generation: int = 1
    resource_version: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class GRPORun(ApiModel):
    """A run of GRPO training for a language model."""

    api_version: Literal["grpo-operator.dev/v1alpha1"]
    kind: Literal["GRPORun"]
    metadata: Metadata
    spec: GRPORunSpec = Field(description="What to train, on what, and where.")
    status: Status | None = Field(None, description="What the operator has observed.")

    rules: ClassVar = (
        Rule(
            f"size(self.metadata.name) <= {MAX_NAME_CHARS}",
            f"the name may have at most {MAX_NAME_CHARS} characters, as the names of its pods build on it",
        ),
        Rule(
            f"self.metadata.name.matches('{_NAME}')",
            "the name must start with a letter and hold only lower-case letters, digits and '-', as the "
            "names of its Services build on it",
        ),
        *map(_unchanged, FIXED_FIELDS),
        _REPO_STAYS,
    )

    def problems(self) -> list[Problem]:
        name = self.metadata.name
        fitting = re.sub("[^a-z0-9]+", "-", name.lower()).lstrip("-0123456789")[:MAX_NAME_CHARS].rstrip("-")
        verdicts = (len(name) > MAX_NAME_CHARS, not re.fullmatch(_NAME, name))
        return [
            Problem("metadata.name", f"{rule.message}; try {fitting or 'my-run'}")
            for rule, is_broken in zip(self.rules, verdicts, strict=False)
            if is_broken
        ]
