"""Decides which of an episode's changes are given to the tests' session."""

import glob
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate

from grpo_trainer.data.tasks import GUARDED, STAND_INS, HiddenTests
from grpo_trainer.workflows.end_state.chores import parents_of
from grpo_trainer.workflows.end_state.listing import Listing
from grpo_trainer.workflows.end_state.scope import Scope


@dataclass(frozen=True)
class Changes:
    removed: Listing
    """What is gone or has been replaced, as it was."""
    added: Listing
    """What is new or has replaced something. A link's target is relative and stays within the listing."""


def _guarded_by(tests: HiddenTests) -> list[str]:
    return [] if tests.artifacts else [name for name in GUARDED if name not in tests.allow]


def ignored_by(tests: HiddenTests) -> list[str]:
    """The patterns of the paths whose changes the tests never get."""
    return [*(name for name in _guarded_by(tests) if name not in STAND_INS), *tests.ignore]


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Tells whether a pattern fits a path or a folder above it. One with no slash is held against names."""
    patterns = [*patterns, *(each.replace("**/", "") for each in patterns)]  # that may be no folder at all
    of_name, of_path = (
        re.compile("|".join(translate(each) for each in patterns if ("/" in each) == has_slash) or "(?!)")
        for has_slash in (False, True)
    )
    return lambda path: any(
        of_name.match(posixpath.basename(each)) or of_path.match(each) for each in (path, *parents_of(path))
    )


def _relinked(path: str, after: Listing, folder: str, hidden: set[str]) -> str | None:
    """The link's target as it is to be written. None if it could lead to a test's file, or anywhere else."""
    inside = f"{folder.rstrip('/')}/"
    parent = posixpath.dirname(posixpath.join(folder, path))
    target = posixpath.normpath(posixpath.join(parent, after[path].mark))
    is_listed = target in after or target.removeprefix(inside) in after
    return posixpath.relpath(target, parent) if is_listed and target not in hidden else None


def _environments(before: Listing) -> Iterator[str]:
    """Yields patterns for the programs of the virtual environments that the task began with."""
    for prefix, name in map(posixpath.split, before):
        if prefix and name in ("pyvenv.cfg", "conda-meta"):
            yield from (posixpath.join(glob.escape(prefix), each) for each in ("bin", "pyvenv.cfg"))


def changes_between(before: Listing, after: Listing, tests: HiddenTests, scope: Scope) -> Changes:
    before, after = ({path: each[path] for path in filter(scope.has, each)} for each in (before, after))
    folder = scope.folder
    is_ignored = _matcher([*ignored_by(tests), *_environments(before)])
    is_wanted = _matcher(tests.only or ["*"])
    stand_ins = set(STAND_INS).intersection(_guarded_by(tests))

    def is_planted(path: str) -> bool:
        return any(
            posixpath.basename(each) in stand_ins and each not in before for each in (path, *parents_of(path))
        )

    differing = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    kept = {path for path in differing if is_wanted(path) and not is_ignored(path) and not is_planted(path)}
    kept |= differing & {parent for path in kept if path in after for parent in parents_of(path)}
    of_tests = [posixpath.join(folder, path) for path in (*(f.path for f in tests.files), *tests.reward_file)]
    hidden = {each for path in of_tests for each in (path, *parents_of(path))}
    added: Listing = {}
    for path in sorted(kept & after.keys()):
        if after[path].kind != "link":
            added[path] = after[path]
        elif not scope.leads_to_tool_chain(path) and (target := _relinked(path, after, folder, hidden)):
            added[path] = replace(after[path], mark=target)
    return Changes({path: before[path] for path in sorted(kept & before.keys())}, added)


def in_parts(changes: Changes) -> list[tuple[str, Changes]]:
    """Splits them by the outermost file or folder. The parts that add the fewest paths come first."""
    parts = defaultdict[str, Changes](lambda: Changes({}, {}))
    for path, entry in changes.removed.items():
        parts[[path, *parents_of(path)][-1]].removed[path] = entry
    for path, entry in changes.added.items():
        parts[[path, *parents_of(path)][-1]].added[path] = entry
    return sorted(parts.items(), key=lambda part: len(part[1].added))
