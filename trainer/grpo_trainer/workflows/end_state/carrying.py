"""Carries an episode's changes from its session to that of the tests."""

import asyncio
import errno
import posixpath
from dataclasses import dataclass

from grpo_trainer.data.tasks import MAX_FILES, MAX_TOTAL_BYTES, File, HiddenTests
from grpo_trainer.workflows.end_state.changes import Changes, changes_between, ignored_by, in_parts
from grpo_trainer.workflows.end_state.chores import chore, link, on_paths, write_files
from grpo_trainer.workflows.end_state.listing import Listing, listing_command, read_listing
from grpo_trainer.workflows.end_state.scope import Scope
from grpo_trainer.workflows.end_state.task_session import TaskSession


@dataclass(frozen=True)
class Parcel:
    changes: Changes
    files: list[File]
    left_out: list[str]
    """The files and folders whose changes are too large to carry."""


async def survey(session: TaskSession, tests: HiddenTests, scope: Scope) -> bytes:
    """Lists the files. The listing is kept unread through an episode, as that takes far less memory."""
    names = [pattern for pattern in ignored_by(tests) if "/" not in pattern]
    folder = "/" if all(map(posixpath.isabs, scope.starts)) else session.folder
    path = posixpath.join(session.scratch, ".grpo-listing")
    await chore(session.plain, listing_command(folder, scope.starts, names, scope.skipped, path))
    data = await session.read(path)
    await on_paths(session, 'rm -f "$@"', [path])
    return data


async def _read_files(session: TaskSession, added: Listing, most_bytes: int) -> list[File] | None:
    """Passes over a file that is too large to move. Gives None if the rest have more than `most_bytes`."""
    files, total = [], 0
    for path in (path for path, entry in added.items() if entry.kind == "file"):
        try:
            content = await session.read(path)
        except OSError as error:
            if error.errno != errno.EFBIG:
                raise
            continue
        if (total := total + len(content)) > most_bytes:
            return None
        files.append(File(path, content, added[path].is_executable))
    return files


async def collect(session: TaskSession, tests: HiddenTests, scope: Scope, before: bytes | None) -> Parcel:
    """Reads what has changed since a survey, or with none all that there is.

    What passes a limit is left out. It is most often the output of a build, and must not spoil a good fix.
    """
    after, starts = await survey(session, tests, scope), scope.starts

    def compare() -> list[tuple[str, Changes]]:
        earlier = read_listing(before, starts) if before else {}
        return in_parts(changes_between(earlier, read_listing(after, starts), tests, scope))

    parcel, bytes_left = Parcel(Changes({}, {}), [], []), MAX_TOTAL_BYTES
    for name, part in await asyncio.to_thread(compare):
        has_room = len(parcel.changes.added) + len(part.added) <= MAX_FILES
        files = await _read_files(session, part.added, bytes_left) if has_room else None
        if files is None:
            parcel.left_out.append(name)
            continue
        read = {file.path for file in files}
        parcel.left_out.extend(p for p, entry in part.added.items() if entry.kind == "file" and p not in read)
        parcel.changes.removed.update(part.removed)
        parcel.changes.added.update(part.added)
        parcel.files.extend(files)
        bytes_left -= sum(len(file.content) for file in files)
    return parcel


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
    # The files have lost their times, so make could take a stale build for newer than its fixed source.
    binaries = (file.path for file in parcel.files if b"\0" in file.content)
    await on_paths(session, 'touch -t 199901010000 "$@" || true', binaries)
    await link(session, ((path, each.mark) for path, each in added.items() if each.kind == "link"))
