"""The base of every API model, the rules that span its fields, and the bounded types that fields share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, TypeVar, final

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

Json = dict[str, Any]

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
PathText = Annotated[str, Field(min_length=1, max_length=1024)]
EndpointUrl = Annotated[str, Field(max_length=1024, pattern=r"^https?://[^@?#\s/][^@?#\s]*$")]
IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{IDENTIFIER}(\.{IDENTIFIER})*"
Importable = Annotated[str, Field(max_length=256, pattern=f"^{_DOTTED}:{_DOTTED}$")]


M = TypeVar("M")


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a manifest. `field` is a camelCase path below the model that reports it."""

    field: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Rule(Generic[M]):
    """One rule over the fields of a model of type M, in both of its languages.

    Write it as `Rule["TheModel"](...)`, so that mypy checks its functions.
    """

    cel: str
    """True if the model is valid."""
    is_broken: Callable[[M], bool]
    """The opposite of `cel`: true if the model is refused."""
    message: str
    field: str = ""
    """The camelCase path below the model that a refusal points at. Empty means the model itself."""
    explain: Callable[[M, str], str] | None = None
    """Makes a fuller message from the model and `message`, such as one that names values that work."""
    python_field: str | Callable[[M], str] | None = None
    """Replaces `field` in Python, which can point where the API server cannot."""

    def check(self, model: M) -> Problem | None:
        if not self.is_broken(model):
            return None
        message = self.explain(model, self.message) if self.explain else self.message
        field = self.python_field(model) if callable(self.python_field) else self.python_field
        return Problem(field or self.field, message)


@dataclass(frozen=True, kw_only=True)
class TransitionRule:
    """A rule on how an object may change. It reads `oldSelf`, so only the API server can check it."""

    cel: str
    message: str
    field: str
    on_create: bool = False
    """Whether it also holds for a new object, for which `oldSelf` is an empty optional."""

    def __post_init__(self) -> None:
        if "oldSelf" not in self.cel:
            raise ValueError(f"this does not read oldSelf, so write it as a Rule: {self.cel}")


Rules = tuple[Rule[Any] | TransitionRule, ...]


def problems_with(model: BaseModel, rules: Rules) -> list[Problem]:
    """Checks a model against each of the rules that Python can check."""
    results = (rule.check(model) for rule in rules if isinstance(rule, Rule))
    return [problem for problem in results if problem is not None]


class ApiModel(BaseModel):
    """A part of a spec: camelCase on the wire, immutable, and with no unknown field.

    A check of several fields is a `Rule` in `rules`. A check that only Python can make is no rule, but a
    validator of pydantic.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    rules: ClassVar[Rules] = ()

    @final
    def problems(self) -> list[Problem]:
        """Lists what `rules` refuse in this model. `validation.parse` visits the nested models."""
        return problems_with(self, self.rules)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


class Document(ApiModel):
    """Written by one process and read by another, which may be older: unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")
