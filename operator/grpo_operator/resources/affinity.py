"""Keeps training pods off a run's bad nodes, within the user's own affinity."""

from grpo_api.base import Json
from grpo_api.status import Status

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def names_in(status: Status | None, state: str) -> list[str]:
    return [node.name for node in (status and status.bad_nodes) or () if node.state == state]


def _none_of(names: list[str]) -> list[Json]:
    """By the name, which a node's hostname label need not equal. A field takes only one value."""
    return [{"key": "metadata.name", "operator": "NotIn", "values": [name]} for name in names]


def _narrowed(term: Json, avoided: list[str]) -> Json:
    if not (term.get("matchExpressions") or term.get("matchFields")):
        return term  # an empty term matches no node, and must not come to match nearly all
    return term | {"matchFields": [*(term.get("matchFields") or ()), *_none_of(avoided)]}


def avoiding(affinity: Json | None, status: Status | None) -> Json | None:
    avoided, last_resorts = names_in(status, "Avoided"), names_in(status, "LastResort")
    if not (avoided or last_resorts):
        return affinity
    nodes = dict((affinity or {}).get("nodeAffinity") or {})
    if avoided:  # a node has to match only one of the terms
        terms = [
            _narrowed(term, avoided) for term in (nodes.get(_REQUIRED) or {}).get("nodeSelectorTerms") or ()
        ]
        nodes[_REQUIRED] = {"nodeSelectorTerms": terms or [{"matchFields": _none_of(avoided)}]}
    if last_resorts:
        own = [{"weight": 100, "preference": {"matchFields": [each]}} for each in _none_of(last_resorts)]
        nodes[_PREFERRED] = [*(nodes.get(_PREFERRED) or ()), *own]
    return (affinity or {}) | {"nodeAffinity": nodes}
