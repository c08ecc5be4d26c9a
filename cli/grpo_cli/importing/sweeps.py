"""Folds several imported runs into one sweep, whose runs have the same specs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.kinds import SWEEP
from grpo_api.run import MAX_NAME_CHARS
from grpo_api.spec import GRPORunSpec
from grpo_api.sweep import MAX_VARIANTS, GRPOSweep
from grpo_api.validation import parse
from grpo_api.variants import Member, members_of
from grpo_cli.importing import names
from grpo_cli.importing.draft import Imported, document
from grpo_cli.importing.fields import types_at
from grpo_cli.importing.notes import Note, Topic

_MAX_VARIANT_CHARS = 32
_LEAST_VARIANT_CHARS = 4
_SHORT_SWEEP_CHARS = 12


@dataclass(frozen=True)
class Folded:
    document: Json
    members: list[Member]
    notes: list[Note]


def _changes(old: Json, new: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """None unsets a path."""
    for key in {**new, **old}:
        before, after, path = old.get(key), new.get(key), f"{prefix}{key}"
        if before == after:
            continue
        # A path cannot name a key with a dot in it, or set one to null, so a free-form map goes whole.
        if isinstance(before, dict) and isinstance(after, dict) and dict not in types_at(GRPORunSpec, path):
            yield from _changes(before, after, f"{path}.")
        else:
            yield path, after


def _template(runs: Sequence[Imported]) -> Json:
    """The run nearest to all others, since the commonest values need not be valid together."""
    specs = [run.written for run in runs]
    template = min(specs, key=lambda old: sum(1 for new in specs for _ in _changes(old, new)))
    if len({run.spec.best_by for run in runs}) > 1:
        return {key: value for key, value in template.items() if key not in ("benchmarks", "evaluation")}
    return template


def sharing_a_branch(runs: Sequence[Imported]) -> list[bool]:
    branches = [(run.spec.hub.repo, run.spec.hub.revision) for run in runs]
    counts = Counter(branches)
    return [branch[0] is not None and counts[branch] > 1 for branch in branches]


def _variant(name: str, template: Json, run: Imported, revision: str) -> Json:
    changes = dict(_changes(template, run.written))
    # A sweep fills in these two, unless the variant speaks of them.
    if "hub" in changes and run.spec.hub.repo:
        changes["hub"] = changes["hub"] | {"revision": revision}
    elif run.spec.hub.repo:
        changes["hub.revision"] = revision
    wandb = run.spec.logging.wandb
    if wandb and not wandb.group and not changes.keys() & {"logging", "logging.wandb"}:
        changes["logging.wandb.group"] = None
    variant = {
        "name": name,
        "set": {path: value for path, value in changes.items() if value is not None},
        "unset": [path for path, value in changes.items() if value is None],
    }
    return {key: value for key, value in variant.items() if value}


def _names(runs: Sequence[Imported], name: str | None) -> tuple[str, list[str]]:
    common, own = names.without_common_start([names.words_of(run) for run in runs])
    longest = max(len(each) for each in names.distinct(own, _MAX_VARIANT_CHARS))
    room = max(MAX_NAME_CHARS - 1 - longest, _SHORT_SWEEP_CHARS)
    name = name or names.joined(names.starting_with_a_letter(common, "sweep"), room)
    left = min(max(MAX_NAME_CHARS - 1 - len(name), _LEAST_VARIANT_CHARS), _MAX_VARIANT_CHARS)
    return name, names.distinct(own, left)


def folded(runs: Sequence[Imported], name: str | None) -> Folded:
    if other := next((run for run in runs if run.spec.kind != "GRPORun"), None):
        raise InputError(f"{other.source.path}: a sweep holds only GRPO recipes. Import this one by itself.")
    if len(runs) > MAX_VARIANTS:
        raise InputError(f"--sweep: a sweep holds {MAX_VARIANTS} runs, and not {len(runs)}. Make several.")
    template, (name, ends), shared = _template(runs), _names(runs, name), sharing_a_branch(runs)
    variants = [
        _variant(end, template, run, run.spec.hub.revision + f"-{end}" * is_shared)
        for end, run, is_shared in zip(ends, runs, shared, strict=True)
    ]
    made = document(SWEEP, name, {"template": {"spec": template}, "variants": variants})
    notes = [Note(Topic.ASSUMED, (), "one run trains at a time; spec.maxConcurrent allows more")]
    if any(shared):
        text = "recipes that would publish to one branch each get their variant's name after it"
        notes.append(Note(Topic.DIFFERS, ("hub_model_revision",), text))
    if "benchmarks" not in template and any(run.spec.benchmarks for run in runs):
        text = "the recipes do not start with the same one, so the leaderboard ranks the runs by reward"
        notes.append(Note(Topic.DIFFERS, ("benchmarks",), text))
    return Folded(made, members_of(parse(GRPOSweep, made, "--sweep"), "--sweep"), notes)
