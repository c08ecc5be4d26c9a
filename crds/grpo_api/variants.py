"""Works out the runs of a sweep, and checks them all."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from grpo_api import API_VERSION
from grpo_api.base import Json, Problem
from grpo_api.comparison import differences, shared_settings
from grpo_api.literal_secrets import literal_secrets
from grpo_api.overrides import NoSuchPlace, assign, parts_of
from grpo_api.run import MAX_NAME_CHARS, GRPORun
from grpo_api.sweep import MAX_VARIANTS, GRPOSweep, Variant
from grpo_api.validation import InvalidRun, parse, unknown_part

_MAX_PROBLEMS = 8
_MAX_SUMMARY_CHARS = 256


@dataclass(frozen=True)
class Member:
    """One run of a sweep."""

    run: GRPORun
    changes: str
    """How it differs from the template, in words for people."""
    unranked: str | None = None
    """Why its figure cannot be compared with those of the others."""


Changes = list[tuple[str, Any]]


def combinations(sweep: GRPOSweep) -> Iterator[tuple[str, Changes]]:
    """The end of each run's name, with its changes. None unsets a field."""
    grid = [(axis.field, axis.values) for axis in sweep.spec.grid or ()]
    for place, variant in enumerate(sweep.spec.variants or [Variant()], 1):
        # By name, since the API server does not keep the order of a map.
        own = [*((path, None) for path in variant.unset or ()), *sorted((variant.set or {}).items())]
        for number, values in enumerate(itertools.product(*(values for _, values in grid)), 1):
            suffixes = [variant.name or str(place)] if sweep.spec.variants else []
            if grid:
                suffixes.append(str(number))
            yield "-".join(suffixes), [*own, *zip((path for path, _ in grid), values, strict=True)]


def _summary(changes: Changes) -> str:
    # Pod settings can hold what should not be copied about.
    def shown(path: str, value: Any) -> str:
        text = "(default)" if value is None else value if isinstance(value, str) else json.dumps(value)
        is_brief = len(text) <= 48 and text.isprintable() and "env" not in parts_of(path)
        is_brief = is_brief and not any(literal_secrets({"set": {path: value}}))
        return f"{path}={text if is_brief else '…'}"

    text = ", ".join(itertools.starmap(shown, changes)) or "none"
    return text if len(text) <= _MAX_SUMMARY_CHARS else text[: _MAX_SUMMARY_CHARS - 1] + "…"


def _removed_item(change: tuple[str, Any]) -> float:
    """A sort key that puts removals from a list last, from its end, so that positions do not shift."""
    last = parts_of(change[0])[-1]
    return -int(last) if change[1] is None and last.isdecimal() else -math.inf


def _document(sweep: GRPOSweep, suffix: str, changes: Changes) -> Json:
    template, name = sweep.spec.template.spec, f"{sweep.metadata.name}-{suffix}"
    spec = template.to_json()
    if template.hub.repo:
        spec["hub"]["revision"] = (
            name if template.hub.revision == "main" else f"{template.hub.revision}-{suffix}"
        )
    if template.logging.wandb:
        spec["logging"]["wandb"].setdefault("group", sweep.metadata.name)
    for path, value in sorted(changes, key=_removed_item):
        if value is None and (slip := unknown_part(GRPORun, parts_of(path))):
            raise InvalidRun(name, [Problem(path, slip)])
        try:
            assign(spec, path, value)
        except NoSuchPlace as error:
            raise InvalidRun(name, [Problem(path, str(error))]) from None
    return {"apiVersion": API_VERSION, "kind": "GRPORun", "metadata": {"name": name}, "spec": spec}


def _run(sweep: GRPOSweep, suffix: str, changes: Changes, source: str) -> GRPORun:
    document = _document(sweep, suffix, changes)
    run = parse(GRPORun, document, source)
    if not any(shared := shared_settings(run.spec, sweep.spec.template.spec)):
        return run
    benchmarks = [each.to_json() | fields for each, fields in zip(run.spec.benchmarks, shared, strict=True)]
    return parse(GRPORun, document | {"spec": document["spec"] | {"benchmarks": benchmarks}}, source)


def _clashes(sweep: GRPOSweep, members: list[Member]) -> Iterator[Problem]:
    names: set[str] = set()
    branches: dict[tuple[str, str], str] = {}
    for run in (member.run for member in members):
        name, hub = run.metadata.name, run.spec.hub
        if name in names:
            yield Problem("spec.variants", f"two runs would be named {name}; rename one")
        elif hub.repo and (first := branches.setdefault((hub.repo, hub.revision), name)) != name:
            yield Problem(
                "spec.variants",
                f"{first} and {name} would both publish to {hub.repo} at {hub.revision}; set hub.revision in "
                "each, or only in the template",
            )
        if run.spec.best_by != (wanted := sweep.spec.template.spec.best_by) and wanted:
            yield Problem(
                "spec.variants",
                f"{name} does not pick its best checkpoint by {wanted}, so it cannot be ranked; keep that "
                "benchmark, and name it in the template's evaluation.bestBy",
            )
        names.add(name)
    if any(member.run.spec.ttl_seconds_after_finished is not None for member in members):
        yield Problem(
            "spec.template.spec.ttlSecondsAfterFinished",
            "a run could be deleted before its score is on the leaderboard; remove this",
        )


def members_of(sweep: GRPOSweep, source: str) -> list[Member]:
    """Lists a sweep's runs in the order in which they start. Raises InvalidRun unless all are valid."""
    spec = sweep.spec
    count = len(spec.variants or [None]) * math.prod(len(axis.values) for axis in spec.grid or ())
    if count > MAX_VARIANTS:
        message = f"it makes {count:,} runs, and a sweep holds {MAX_VARIANTS}; use fewer values, or split it"
        raise InvalidRun(source, [Problem("spec.grid", message)])
    wanted = list(combinations(sweep))
    if (room := MAX_NAME_CHARS - 1 - max(len(suffix) for suffix, _ in wanted)) < len(sweep.metadata.name):
        message = f"with the variants' names, only {room} characters are left for it; shorten it or them"
        raise InvalidRun(source, [Problem("metadata.name", message)])
    members: list[Member] = []
    problems: dict[Problem, Problem] = {}
    for suffix, changes in wanted:
        try:
            members.append(Member(_run(sweep, suffix, changes, source), _summary(changes)))
        except InvalidRun as error:
            for found in error.problems:  # one slip in a grid is in many runs, and is told once
                where = f"run {sweep.metadata.name}-{suffix} ({_summary(changes)}): {found.field}"
                problems.setdefault(found, Problem(where, found.message))
    if refused := [*problems.values(), *_clashes(sweep, members)]:
        raise InvalidRun(source, refused[:_MAX_PROBLEMS])
    apart = differences([member.run.spec for member in members], spec.template.spec)
    return [
        replace(member, unranked=f"{', '.join(paths)} differs"[-_MAX_SUMMARY_CHARS:] if paths else None)
        for member, paths in zip(members, apart, strict=True)
    ]
