"""How the key of a service, such as a judge or an MCP server, gets from a Secret to the code that sends it.

The service's settings have a `key_ref`, and the spec lists it in `training_keys` or `keys_for`. The operator
gives each pod the variables of its own keys, and the pod's entry point reads them with `read_keys`.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import NamedTuple, Protocol


class KeyName(StrEnum):
    """The name under which a Secret holds the key, for each kind of service."""

    JUDGE = "JUDGE_API_KEY"
    MCP = "MCP_TOKEN"
    OPENENV = "OPENENV_TOKEN"


class KeyRef(NamedTuple):
    """Where a key is kept."""

    secret: str
    name: KeyName


Keys = Mapping[KeyRef, str]


class Service(Protocol):
    @property
    def key_ref(self) -> KeyRef | None: ...


def key_refs(services: Iterable[Service]) -> list[KeyRef]:
    return [service.key_ref for service in services if service.key_ref]


def _variable(ref: KeyRef) -> str:
    """JUDGE_API_KEY for a judge. Others are named for their Secret: MCP_MY_SEARCH_SECRET for my-search."""
    if ref.name is KeyName.JUDGE:
        return ref.name.value
    return f"{ref.name.name}_{ref.secret.upper().replace('-', '_').replace('.', '__')}_SECRET"


def key_variables(refs: Iterable[KeyRef]) -> dict[KeyRef, str]:
    """Gives each key a variable. Where several would share one, the later ones end in _2, _3 and so on.

    So both ends must pass the same keys. For a run, those are `RunSpec.service_keys`.
    """
    uses, variables = Counter[str](), {}
    for ref in dict.fromkeys(refs):
        name = _variable(ref)
        uses[name] += 1
        variables[ref] = name if uses[name] == 1 else f"{name}_{uses[name]}"
    return variables


def is_key_variable(name: str) -> bool:
    """Whether `key_variables` can give this name, for any run."""
    kinds = "|".join(kind.name for kind in KeyName if kind is not KeyName.JUDGE)
    return bool(re.fullmatch(rf"({KeyName.JUDGE}|({kinds})_\w+_SECRET)(_\d+)?", name))


def read_keys(refs: Iterable[KeyRef], env: Mapping[str, str]) -> dict[KeyRef, str]:
    """Reads the keys, without the line break that a file leaves in a Secret. Unset ones are left out."""
    found = {ref: env.get(variable, "").strip() for ref, variable in key_variables(refs).items()}
    return {ref: key for ref, key in found.items() if key}
