"""What the watches have told: the runs and sweeps as they are stored, and views of their children."""

from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pydantic_core import from_json, to_json

from grpo_api.base import Json
from grpo_api.kinds import RESOURCES
from grpo_api.run import RUNS
from grpo_operator import naming, parsing
from grpo_operator.cleanup.plan import KIND_ANNOTATION
from grpo_operator.cluster import Key
from grpo_operator.views import Child

_Group = TypeVar("_Group", bound=Hashable)


class _Index(Generic[_Group]):
    """Views in groups. One whose labels change moves to its new group."""

    def __init__(self) -> None:
        self._groups: dict[_Group, dict[str, Child]] = {}
        self._group_of: dict[str, _Group] = {}

    def __getitem__(self, group: _Group) -> list[Child]:
        return list(self._groups.get(group, {}).values())

    def put(self, uid: str, view: Child, group: _Group | None) -> list[_Group]:
        """None takes it out. Returns the groups that have changed."""
        if (old := self._group_of.pop(uid, None)) is not None:
            del self._groups[old][uid]
            if not self._groups[old]:
                del self._groups[old]
        if group is not None:
            self._group_of[uid] = group
            self._groups.setdefault(group, {})[uid] = view
        return [each for each in dict.fromkeys((old, group)) if each is not None]


@dataclass(frozen=True)
class News:
    """What has changed, and the runs and sweeps that it bears on."""

    about: Child
    keys: list[Key] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Stored:
    uid: str
    version: int
    text: bytes
    """As dictionaries, a run takes several times the memory."""


class Cache:
    def __init__(self) -> None:
        self._views: dict[str, Child] = {}
        """Of everything, by uid."""
        self._stored: dict[Key, _Stored] = {}
        self._children = _Index[tuple[str, str]]()
        """By the place and uid of their run or sweep. Anyone can label objects in their own namespace."""
        self._cleanup_jobs = _Index[Key]()
        """By the name of their run, which they outlive."""

    def note(self, obj: Json, *, is_deleted: bool) -> News:
        """Takes an object from a watch."""
        view = parsing.view(obj)
        if is_deleted:
            return self._forget(view)
        self._views[view.uid] = view
        if view.kind in RESOURCES:
            self.keep_newer(obj)
        return self._file(view, exists=True)

    def _forget(self, view: Child) -> News:
        self._views.pop(view.uid, None)
        stored = self._stored.get(key := Key(view.namespace, view.name, view.kind))
        if stored and stored.uid == view.uid:
            del self._stored[key]
        return self._file(view, exists=False)

    def _file(self, view: Child, *, exists: bool) -> News:
        is_ours = view.kind in RESOURCES
        keys = [Key(view.namespace, view.name, view.kind)] * is_ours
        owner = view.labels.get(naming.SWEEP_UID_LABEL if is_ours else naming.UID_LABEL)
        for _, uid in self._children.put(
            view.uid, view, (view.namespace, owner) if owner and exists else None
        ):
            if found := self._views.get(uid):
                keys += [Key(found.namespace, found.name, found.kind)] * (found.kind in RESOURCES)
        run = Key(
            view.namespace, view.labels.get(naming.RUN_LABEL, ""), view.annotations.get(KIND_ANNOTATION, "")
        )
        cleans_up = exists and view.kind == "Job" and run.kind in RUNS
        return News(view, keys + self._cleanup_jobs.put(view.uid, view, run if cleans_up else None))

    def keep_newer(self, obj: Json) -> None:
        """The answer to a write can come before the watch has told of earlier ones, or after the deletion."""
        metadata = {key: value for key, value in obj["metadata"].items() if key != "managedFields"}
        known = self._stored.get(key := Key(metadata["namespace"], metadata["name"], obj["kind"]))
        uid, version = metadata["uid"], int(metadata["resourceVersion"])
        if uid in self._views and (known is None or known.version < version):
            self._stored[key] = _Stored(uid, version, to_json(obj | {"metadata": metadata}))

    def uids(self, kind: str) -> set[str]:
        return {uid for uid, view in self._views.items() if view.kind == kind}

    def forget(self, uids: Collection[str]) -> Iterator[News]:
        """For objects that were deleted while no watch was open."""
        return (self._forget(view) for uid in uids if (view := self._views.get(uid)))

    def stored(self, key: Key) -> Json | None:
        return from_json(found.text) if (found := self._stored.get(key)) else None

    def uid_of(self, key: Key) -> str | None:
        return found.uid if (found := self._stored.get(key)) else None

    def runs(self) -> dict[Key, bytes]:
        """As JSON. Each text is the same object for as long as its run does not change."""
        return {key: run.text for key, run in self._stored.items() if key.kind in RUNS}

    def children(self, namespace: str, uid: str) -> list[Child]:
        return self._children[namespace, uid]

    def cleanup_jobs(self, key: Key) -> list[Child]:
        return self._cleanup_jobs[key]
