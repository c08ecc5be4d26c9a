"""Decides which of an episode's changes are given to the tests' session."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate

from grpo_trainer.data.tasks import GUARDED, HiddenTests
from grpo_trainer.workflows.end_state.chores import parents_of
from grpo_trainer.workflows.end_state.listing import Listing


@dataclass(frozen=True)
class Changes:
    removed: Listing
    """What is gone or has been replaced, as it was."""
    added: Listing
    """What is new or has replaced something. A link's target is relative and stays within the listing."""


def ignored_by(tests: HiddenTests) -> list[str]:
    """The patterns of the paths whose changes the tests do not get."""
    guarded = () if tests.artifacts else GUARDED
    return [*(name for name in guarded if name not in tests.allow), *tests.ignore]


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """Tells whether a pattern fits a path or a folder above it. One with no slash is held against names."""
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
    is_listed = (target if posixpath.isabs(path) else target.removeprefix(inside)) in after
    return posixpath.relpath(target, parent) if is_listed and target not in hidden else None


def changes_between(before: Listing, after: Listing, tests: HiddenTests, folder: str) -> Changes:
    """`folder` is where the listings' relative paths started."""
    is_ignored, is_wanted = _matcher(ignored_by(tests)), _matcher(tests.only or ["*"])
    differing = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    kept = {path for path in differing if is_wanted(path) and not is_ignored(path)}
    kept |= differing & {parent for path in kept if path in after for parent in parents_of(path)}
    of_tests = [posixpath.join(folder, path) for path in (*(f.path for f in tests.files), *tests.reward_file)]
    hidden = {each for path in of_tests for each in (path, *parents_of(path))}
    added: Listing = {}
    for path in sorted(kept & after.keys()):
        if after[path].kind != "link":
            added[path] = after[path]
        elif target := _relinked(path, after, folder, hidden):
            added[path] = replace(after[path], mark=target)
    return Changes({path: before[path] for path in sorted(kept & before.keys())}, added)
