"""The commands of our own that put files into a task's session. They need no Python there."""

import posixpath
import shlex
from collections.abc import Iterable, Iterator, Sequence

from grpo_trainer.data.tasks import File
from grpo_trainer.sessions import Session
from grpo_trainer.workflows.end_state.task_session import TaskSession

_CHORE_SECONDS = 300
_BATCH_BYTES = 48 * 1024
_SHOWN_CHARS = 300


class ChoreFailed(Exception):
    """A step in a session has failed. Whose fault that is depends on whether the model has acted in it."""


def ending_of(output: str) -> str:
    return output.strip()[-_SHOWN_CHARS:] or "it printed nothing"


async def chore(session: Session | TaskSession, command: str) -> str:
    """Runs a command that must succeed, and returns its output."""
    result = await session.run(command, _CHORE_SECONDS)
    if result.exit_code != 0:
        raise ChoreFailed(ending_of(result.output))
    return result.output


def _batches(pieces: Iterable[str]) -> Iterator[list[str]]:
    """Groups the pieces so that no command passes a session's limit."""
    batch, size = list[str](), 0
    for piece in pieces:
        if batch and size + len(piece.encode()) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += len(piece.encode()) + 1
    if batch:
        yield batch


async def on_paths(session: TaskSession, command: str, paths: Iterable[str]) -> None:
    """Runs a command that finds the paths, all absolute, in "$@"."""
    for batch in _batches(shlex.quote(session.path(path)) for path in paths):
        await chore(session.plain, f"set -- {' '.join(batch)}; {command}")


async def link(session: TaskSession, links: Iterable[tuple[str, str]]) -> None:
    """Makes symbolic links, each given as its path and its target."""
    lines = (shlex.join(["ln", "-s", "--", target, session.path(path)]) for path, target in links)
    for batch in _batches(lines):
        await chore(session.plain, "\n".join(["set -e", *batch]))


def parents_of(path: str) -> Iterator[str]:
    """Yields the folders above a path, innermost first, without the one that it starts from."""
    while (path := posixpath.dirname(path)).strip("/"):
        yield path


async def write_files(session: TaskSession, files: Sequence[File]) -> None:
    for file in files:
        await session.write(file.path, file.content)
    await on_paths(session, 'chmod +x "$@"', (file.path for file in files if file.is_executable))


async def overwrite(session: TaskSession, files: Sequence[File], cleared: Sequence[str] = ()) -> None:
    """Removes `cleared` and writes the files, whatever is there. It follows no link in the folder."""
    paths = [*cleared, *(file.path for file in files)]
    inner = sorted({parent for path in paths if not posixpath.isabs(path) for parent in parents_of(path)})
    await on_paths(session, 'for p do [ -d "$p" ] && [ ! -L "$p" ] || rm -f "$p" || exit; done', inner)
    await on_paths(session, 'rm -rf "$@"', paths)
    await write_files(session, files)
