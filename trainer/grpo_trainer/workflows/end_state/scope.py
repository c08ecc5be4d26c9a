"""Where a session's files are compared, and which of them are its tool chain."""

import glob
import posixpath
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from grpo_api.session_pods import KIT_PATH
from grpo_trainer.data.tasks import HiddenTests
from grpo_trainer.workflows.end_state.chores import chore, parents_of
from grpo_trainer.workflows.end_state.task_session import TaskSession, exports

_SYSTEM = (
    *("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/usr", "/opt", "/nix", "/snap"),
    *("/etc", "/var/lib", "/var/cache", "/boot", "/dev", "/proc", "/run", "/sys", KIT_PATH),
)
# Only a pod has the kit. In any other session, what lies outside the working folder is not the task's.
_LOOK = f"""[ -d {KIT_PATH} ] && echo pod || echo jail
(cd ~ && pwd -P) 2>/dev/null || echo ~
set -f; IFS=:
for each in $PATH $LD_LIBRARY_PATH; do echo "$each"; (cd -- "$each" && pwd -P) 2>/dev/null; done; true"""


@dataclass(frozen=True)
class Scope:
    folder: str
    """The working folder, from which relative paths start."""
    starts: tuple[str, ...] = (".",)
    tool_chain: frozenset[str] = frozenset()
    """Absolute paths that are left out. A working folder within one is still compared."""
    home: str | None = None
    """Its dot files are left out."""

    def has(self, path: str) -> bool:
        """Whether a listing may have the path. One that the model has forged can have any."""
        absolute = posixpath.join(self.folder, path)
        for each in (absolute, *parents_of(absolute)):
            parent, name = posixpath.split(each)
            if each in self.tool_chain or (parent == self.home and name.startswith(".")):
                return False
            if each == self.folder:  # with the start "/", its files would have two names
                return not (posixpath.isabs(path) and "/" in self.starts)
        return True

    def leads_to_tool_chain(self, path: str) -> bool:
        """A link in that place would put other files at the tool chain's paths."""
        above = posixpath.join(self.folder, path, "")
        return any(f"{each}/".startswith(above) for each in (*self.tool_chain, self.home or ""))

    @property
    def skipped(self) -> list[str]:
        """Patterns for `find -path` that spare it what `has` refuses."""
        inside = glob.escape(posixpath.join(self.folder, ""))
        patterns = sorted(map(glob.escape, self.tool_chain))
        patterns += [posixpath.join(glob.escape(self.home), ".*")] if self.home else []
        relative = [f"./{each.removeprefix(inside)}" for each in patterns if each.startswith(inside)]
        return [*relative, *patterns, glob.escape(self.folder)] if "/" in self.starts else relative


def _installations(searched: Iterable[str], own: set[str]) -> Iterator[str]:
    """Yields each folder of programs or libraries, with what was installed beside it.

    `own` are the working folder, the home and those above them, which hold the model's work as well.
    """
    for folder in {posixpath.normpath(each) for each in searched if posixpath.isabs(each)} - own:
        prefix, name = posixpath.split(folder)
        yield folder
        if name == "bin":
            yield posixpath.join(prefix, "lib") if prefix in own else prefix


def container_scope(folder: str, home: str, searched: Iterable[str], *, is_pod: bool) -> Scope:
    """`searched` are the folders in which programs and libraries are looked for."""
    own = {"/", "/tmp", *(each for path in (folder, home) for each in (path, *parents_of(path)))}
    starts = (".", "/") if is_pod and folder != "/" else (".",)
    return Scope(folder, starts, frozenset([*_SYSTEM, *_installations(searched, own)]), home)


async def scope_of(session: TaskSession, tests: HiddenTests) -> Scope:
    """Comes before the model has acted."""
    if tests.artifacts or tests.session != "Both":
        return Scope(session.folder, tests.artifacts or (".",))
    kind, home, *searched = (await chore(session, exports(tests.env) + _LOOK)).splitlines()
    return container_scope(session.folder, home, searched, is_pod=kind == "pod")
