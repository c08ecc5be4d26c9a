"""A listing of a session's files: the command that makes one, and its reader.

The model can replace the programs that make it, so the reader trusts nothing.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from grpo_trainer.workflows.end_state.chores import ChoreFailed, parents_of

_END = b"end"
_ESCAPE = re.compile(rb"\\([r\\])")
_MAX_PATH_BYTES = 2048
_MAX_DEPTH = 64


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Literal["folder", "file", "link"]
    mark: str = ""
    """A file's checksum, or a link's target."""
    is_executable: bool = False


Listing = dict[str, Entry]
"""By path, which is normalised. No entry lies below a file or a link."""


def listing_command(
    folder: str, starts: Sequence[str], skipped_names: Sequence[str], skipped_paths: Sequence[str], file: str
) -> str:
    """The command that lists all below `starts` in `file`."""
    tops = shlex.join(start if start == "." else posixpath.join(".", start) for start in starts)
    # BusyBox prints a name as it is, so a name with a line end could pose as another entry.
    names = ("*\n*", posixpath.basename(file), *skipped_names)
    tests = (*(("-name", name) for name in names), *(("-path", path) for path in skipped_paths))
    skipped = " -o ".join(map(shlex.join, tests))
    return f"""cd {shlex.quote(folder)} || exit
for program in find md5sum readlink; do
  command -v $program >/dev/null || {{ echo "the image has no $program"; exit 1; }}
done
rm -rf {shlex.quote(file)}
walk() {{ find {tops} \\( {skipped} \\) -prune -o "$@" 2>/dev/null; }}
{{
  walk -type d -print; printf '\\0'
  walk -type f -perm -100 -print; printf '\\0'
  walk -type f -exec md5sum {{}} +; printf '\\0'
  walk -type l -exec sh -c 'for l do printf "%s\\0%s\\0" "$l" "$(readlink "$l")"; done' sh {{}} +
  printf {_END.decode()}
}} >{shlex.quote(file)}
"""


def _is_within(path: str, start: str) -> bool:
    return not posixpath.isabs(path) if start == "." else f"{path}/".startswith(posixpath.join(start, ""))


def _path(raw: bytes, starts: Sequence[str]) -> str | None:
    """None for one that is left out: the folder itself, or a name that a session's calls cannot take."""
    try:
        path = raw.decode().removeprefix("./")
    except UnicodeDecodeError:
        return None
    if path in (".", "/"):
        return None
    is_plain = "\n" not in path and not {"", ".", ".."} & set(path.removeprefix("/").split("/"))
    if not (is_plain and any(_is_within(path, start) for start in starts)):
        raise ChoreFailed(f"the list of files has {path!r:.80}, which was not asked for")
    if len(raw) > _MAX_PATH_BYTES or path.count("/") > _MAX_DEPTH:
        raise ChoreFailed(f"the path {path!r:.80} is too long")
    return path


def _entries(data: bytes) -> Iterator[tuple[bytes, Entry]]:
    parts = data.split(b"\0")
    if len(parts) < 4 or len(parts) % 2 or parts[-1] != _END:
        raise ChoreFailed("the list of files is incomplete")
    folders, executables, sums = (list(filter(None, part.split(b"\n"))) for part in parts[:3])
    yield from ((path, Entry("folder")) for path in folders)
    can_run = set(executables)
    for line in sums:
        mark, separator, path = line.partition(b"  ")
        if not separator:
            raise ChoreFailed("the list of files cannot be read")
        if mark.startswith(b"\\"):  # GNU's sign that it has escaped the name
            path = _ESCAPE.sub(lambda found: b"\r" if found[1] == b"r" else found[1], path)
        yield path, Entry("file", mark.decode(errors="replace"), path in can_run)
    for path, target in zip(parts[3:-1:2], parts[4:-1:2], strict=True):
        yield path, Entry("link", target[:_MAX_PATH_BYTES].decode(errors="replace"))


def read_listing(data: bytes, starts: Sequence[str]) -> Listing:
    """Reads what `listing_command` wrote. Raises ChoreFailed if no real folder could have given it."""
    listing = {path: entry for raw, entry in _entries(data) if (path := _path(raw, starts))}
    for folder in {posixpath.dirname(path) for path in listing}:
        for each in (folder, *parents_of(folder)):
            if each in listing and listing[each].kind != "folder":
                raise ChoreFailed(f"the list of files has entries below {each!r:.80}, which is no folder")
    return listing
