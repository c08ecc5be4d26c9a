"""Carries an episode's changes from its session to that of the tests."""

import asyncio
import posixpath
from dataclasses import dataclass

from grpo_api.grading import MIB
from grpo_trainer.data.tasks import MAX_FILES, MAX_TOTAL_BYTES, File, HiddenTests
from grpo_trainer.workflows.end_state.changes import Changes, changes_between, ignored_by
from grpo_trainer.workflows.end_state.chores import ChoreFailed, chore, link, on_paths, write_files
from grpo_trainer.workflows.end_state.listing import listing_command, read_listing
from grpo_trainer.workflows.end_state.task_session import TaskSession


@dataclass(frozen=True)
class Parcel:
    changes: Changes
    files: list[File]


def _starts(tests: HiddenTests) -> tuple[str, ...]:
    return tests.artifacts or (".",)


async def survey(session: TaskSession, tests: HiddenTests) -> bytes:
    """Lists the files. The listing is kept unread through an episode, as that takes far less memory."""
    names = [pattern for pattern in ignored_by(tests) if "/" not in pattern]
    folder = "/" if all(map(posixpath.isabs, _starts(tests))) else session.folder
    path = posixpath.join(session.scratch, ".grpo-listing")
    await chore(session.plain, listing_command(folder, _starts(tests), names, path))
    data = await session.read(path)
    await on_paths(session, 'rm -f "$@"', [path])
    return data


async def collect(session: TaskSession, tests: HiddenTests, before: bytes | None) -> Parcel:
    """Reads what has changed since a survey, or with none all that there is."""
    after, starts = await survey(session, tests), _starts(tests)

    def compare() -> Changes:
        earlier = read_listing(before, starts) if before else {}
        return changes_between(earlier, read_listing(after, starts), tests, session.folder)

    changes = await asyncio.to_thread(compare)
    if len(changes.added) > MAX_FILES:
        raise ChoreFailed(f"{len(changes.added):,} paths are new or changed, and {MAX_FILES:,} may be")
    files, total = [], 0
    for path, entry in changes.added.items():
        if entry.kind == "file":
            files.append(File(path, await session.read(path), entry.is_executable))
            if (total := total + len(files[-1].content)) > MAX_TOTAL_BYTES:
                raise ChoreFailed(f"the changed files have more than {MAX_TOTAL_BYTES // MIB} MiB")
    return Parcel(changes, files)


async def deliver(session: TaskSession, parcel: Parcel) -> None:
    removed, added = parcel.changes.removed, parcel.changes.added
    gone_folders = [path for path in reversed(removed) if removed[path].kind == "folder"]
    await on_paths(session, 'rm -f "$@"', (path for path, each in removed.items() if each.kind != "folder"))
    # One that holds an ignored file stays, or removing the folder would be a way to remove the file.
    await on_paths(session, 'rmdir "$@" || true', gone_folders)
    await on_paths(session, 'rm -f "$@"', (path for path, each in added.items() if each.kind != "folder"))
    folders = {path if each.kind == "folder" else posixpath.dirname(path) for path, each in added.items()}
    await on_paths(session, 'mkdir -p "$@"', sorted(folders))
    await write_files(session, parcel.files)
    await link(session, ((path, each.mark) for path, each in added.items() if each.kind == "link"))
