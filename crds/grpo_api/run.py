"""The kinds of run, and what may not change about one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field

from grpo_api.base import ApiModel, Document, Problem, Rule, Rules, TransitionRule
from grpo_api.field_types import fields_of, model_in
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.resizing import LAYOUT, MAY_RESIZE, RESIZABLE, can_resize, problems_of_resize, rules_of_resize
from grpo_api.retired_args import rules_of_retired
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run_spec import RunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.sft_args import SFTArgs
from grpo_api.spec import GRPORunSpec
from grpo_api.status import Origin, Status
from grpo_api.trainer_args import TrainerArgs

# A PyTorchJob's Services are named <run>-<5>-a<attempt>-worker-<index>, and hold 63 characters.
MAX_NAME_CHARS = 40
NAME_PATTERN = "^[a-z]([-a-z0-9]*[a-z0-9])?$"

FIXED_MESSAGE = "cannot change once training has started; change it back, or start a new run"
_RESIZE = (
    "Under DDP and FSDP2, but not ZeRO, the nodes, the GPUs and their shares of the batch can change while "
    "spec.suspend is true and the phase is Suspended"
)

_NOT_STARTED = "!has(oldSelf.status) || !has(oldSelf.status.startTime)"
# A mistyped name can be fixed. But the trainer has been told whether it may remove exports.
_REPO_STAYS = TransitionRule(
    cel=f"{_NOT_STARTED} || has(self.spec.hub.repo) == has(oldSelf.spec.hub.repo)",
    message="cannot be added or removed once training has started; change it back, or start a new run",
    field="spec.hub.repo",
)


_NOT_ITSELF = Rule["Run"](
    cel="!has(self.spec.model.fromRun) || self.spec.model.fromRun.name != self.metadata.name"
    " || self.spec.model.fromRun.kind != self.kind",
    is_broken=lambda run: (
        run.spec.model.from_run is not None
        and run.spec.model.from_run.name == run.metadata.name
        and run.spec.model.from_run.kind == run.kind
    ),
    message="a run cannot start from its own export; name another",
    field="spec.model.fromRun",
)


def _has(spec: str, path: str) -> str:
    """The CEL that says whether a field is set."""
    # `has` fails where the field's parent is missing, and only the reader has no default.
    if path.startswith("reader."):
        return f"has({spec}.reader) && has({spec}.{path})"
    return f"has({spec}.{path})"


def _is_always_set(kind: type[BaseModel], path: str) -> bool:
    model: type[BaseModel] | None = kind
    for part in path.split("."):
        if (field := fields_of(model)[part]).default is None:
            return False
        model = model_in(field.annotation)
    return True


def _is_same(kind: type[BaseModel], path: str) -> str:
    """The API server runs every rule at each write of a status, and its time goes by the fields selected."""
    is_equal = f"self.spec.{path} == oldSelf.spec.{path}"
    if _is_always_set(kind, path):
        return is_equal
    has_new, has_old = _has("self.spec", path), _has("oldSelf.spec", path)
    return f"({has_new} ? {has_old} && {is_equal} : !({has_old}))"


def unchanged(kind: type[BaseModel], path: str) -> TransitionRule:
    """The rule that a field of the spec is fixed once training has started."""
    return TransitionRule(
        cel=f"{_is_same(kind, path)} || {_NOT_STARTED}", message=FIXED_MESSAGE, field=f"spec.{path}"
    )


def _fixed_in_a_resize(kind: type[RunSpec], path: str) -> list[str]:
    """What stays of a fixed field when a run is resized."""
    if path != "training":
        return [] if path in RESIZABLE else [path]
    training: Any = kind.model_fields[path].annotation
    paths = (f"{path}.{field.alias}" for field in training.model_fields.values())
    return [each for each in paths if each not in RESIZABLE]


def _rules_of_fixed_fields(kind: type[LanguageRunSpec]) -> Iterator[TransitionRule]:
    for path in kind.fixed_fields:
        rule, kept = unchanged(kind, path), _fixed_in_a_resize(kind, path)
        if kept != [path]:
            is_resize = " && ".join([MAY_RESIZE, *(_is_same(kind, each) for each in kept)])
            rule = replace(rule, cel=f"{rule.cel} || ({is_resize})", message=f"{FIXED_MESSAGE}. {_RESIZE}")
        yield rule
    yield from rules_of_resize(kind, _NOT_STARTED)


def _value(document: Any, path: str) -> Any:
    for part in path.split("."):
        document = (document or {}).get(part)
    return document


def differing_fields(old: RunSpec, new: RunSpec, paths: Iterable[str]) -> list[str]:
    first, second = without_literal_secrets(old.to_json()), without_literal_secrets(new.to_json())
    return [f"spec.{path}" for path in paths if _value(first, path) != _value(second, path)]


def changed_fixed_fields(old: RunSpec, new: RunSpec) -> list[Problem]:
    """Lists the changes that the transition rules refuse, for a run that has no API server."""
    found = [
        replace(problem, message=f"{problem.message}, or start a new run")
        for problem in problems_of_resize(old, new)
    ]
    for path in new.fixed_fields:
        if differing_fields(old, new, _fixed_in_a_resize(type(new), path)):
            found.append(Problem(f"spec.{path}", FIXED_MESSAGE))
    if not can_resize(old):
        rest = [path for path in RESIZABLE if path not in LAYOUT]
        found += [Problem(field, FIXED_MESSAGE) for field in differing_fields(old, new, rest)]
    if (old.hub.repo is None) != (new.hub.repo is None):
        found.append(Problem(_REPO_STAYS.field, _REPO_STAYS.message))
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


def name_like(text: str) -> str:
    """A valid name for a run, as close to the text as it can be."""
    dashed = re.sub("[^a-z0-9]+", "-", text.lower())
    return dashed.lstrip("-0123456789")[:MAX_NAME_CHARS].rstrip("-") or "my-run"


def _with_valid_name(resource: "Resource", message: str) -> str:
    return f"{message}; try {name_like(resource.metadata.name)}"


class Resource(ApiModel):
    """An object of our API group."""

    short_name: ClassVar[str]

    api_version: Literal["grpo-operator.dev/v1alpha1"]
    kind: str
    metadata: Metadata

    rules: ClassVar[Rules] = (
        Rule["Resource"](
            cel=f"size(self.metadata.name) <= {MAX_NAME_CHARS}",
            is_broken=lambda resource: len(resource.metadata.name) > MAX_NAME_CHARS,
            message=f"the name may have at most {MAX_NAME_CHARS} characters, as the names of its pods build "
            "on it",
            explain=_with_valid_name,
            python_field="metadata.name",
        ),
        Rule["Resource"](
            cel=f"self.metadata.name.matches('{NAME_PATTERN}')",
            is_broken=lambda resource: not re.fullmatch(NAME_PATTERN, resource.metadata.name),
            message="the name must start with a letter and hold only lower-case letters, digits and '-', as "
            "the names of its Services build on it",
            explain=_with_valid_name,
            python_field="metadata.name",
        ),
    )


class Run(Resource):
    spec: RunSpec
    status: Status | None = Field(None, description="What the operator has observed.")

    @property
    def origin(self) -> Origin | None:
        """The source that the operator chose for the model, or None if it chose none for this spec."""
        chosen = self.status and self.status.origin
        return chosen if chosen and chosen.run == self.spec.model.label else None

    def with_origin(self, origin: Origin | None) -> Self:
        """The run as its pods get it: if `fromRun` stands for a named model, that is its model."""
        if origin is None or origin.model is None:
            return self
        named = {"from_run": None, "name": origin.model, "revision": origin.revision or "main"}
        spec = self.spec.model_copy(update={"model": self.spec.model.model_copy(update=named)})
        return self.model_copy(update={"spec": spec})


class GRPORun(Run):
    """A run of GRPO training for a language model."""

    short_name: ClassVar = "grpo"

    kind: Literal["GRPORun"]
    spec: GRPORunSpec = Field(description="What to train, on what, and where.")

    rules: ClassVar = (
        *Resource.rules,
        *_rules_of_fixed_fields(GRPORunSpec),
        _REPO_STAYS,
        _NOT_ITSELF,
        *rules_of_retired(TrainerArgs, sweeps_make_it=True),
    )


class SFTRun(Run):
    """A run of supervised fine-tuning for a language model."""

    short_name: ClassVar = "sft"

    kind: Literal["SFTRun"]
    spec: SFTRunSpec = Field(description="What to fine-tune, on what, and where.")

    rules: ClassVar = (
        *Resource.rules,
        *_rules_of_fixed_fields(SFTRunSpec),
        _REPO_STAYS,
        _NOT_ITSELF,
        *rules_of_retired(SFTArgs),
    )


class RetrieverRun(Run):
    """A run that trains two text encoders, by Q-learning, to pick passages one at a time."""

    short_name: ClassVar = "retriever"

    kind: Literal["RetrieverRun"]
    spec: RetrieverRunSpec = Field(description="Which encoders to train, on what questions, and where.")

    rules: ClassVar = (
        *Resource.rules,
        *(unchanged(RetrieverRunSpec, path) for path in RetrieverRunSpec.fixed_fields),
        _REPO_STAYS,
        _NOT_ITSELF,
    )


RUNS: dict[str, type[Run]] = {"GRPORun": GRPORun, "SFTRun": SFTRun, "RetrieverRun": RetrieverRun}
SPECS: dict[str, type[RunSpec]] = {spec.kind: spec for spec in (GRPORunSpec, SFTRunSpec, RetrieverRunSpec)}
