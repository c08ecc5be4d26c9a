"""The base of every API model, and the bounded types that their fields share."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

Json = dict[str, Any]

ObjectName = Annotated[str, Field(max_length=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")]
ShortText = Annotated[str, Field(min_length=1, max_length=256)]
PathText = Annotated[str, Field(min_length=1, max_length=1024)]
IDENTIFIER = "[A-Za-z_][A-Za-z0-9_]*"
_DOTTED = rf"{IDENTIFIER}(\.{IDENTIFIER})*"
Importable = Annotated[str, Field(max_length=256, pattern=f"^{_DOTTED}:{_DOTTED}$")]


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a manifest. `field` is a camelCase path below the model that reports it."""

    field: str
    message: str


@dataclass(frozen=True)
class Rule:
    """A cross-field rule as the API server checks it. `field` is where the server points."""

    cel: str
    message: str
    field: str = ""


class ApiModel(BaseModel):
    """A part of a spec: camelCase on the wire, immutable, and with no unknown field.

    A rule over several fields is written twice, in `rules` for the API server and in `problems` for the
    command line, where it can name values that would work. One table of cases tests both.
    """

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
    )

    rules: ClassVar[tuple[Rule, ...]] = ()

    def problems(self) -> list[Problem]:
        """What `rules` would refuse in this model. The loader visits nested models itself."""
        return []

    def broken(self, *verdicts: bool) -> list[Problem]:
        """The problems of the rules whose verdict is true, given one verdict for each of `rules`."""
        pairs = zip(self.rules, verdicts, strict=True)
        return [Problem(rule.field.removeprefix("."), rule.message) for rule, is_broken in pairs if is_broken]

    def to_json(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)


class Document(ApiModel):
    """Written by one process and read by another, which may be older: unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")
