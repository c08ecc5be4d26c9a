"""Reads runs whose folders are in object storage, for the commands that take a run's folder."""

import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.envelope import Storage
from grpo_api.errors import InputError, Outage
from grpo_api.object_storage import URL_PATTERN, is_url, variable_of

if TYPE_CHECKING:
    from grpo_trainer.storage.objects.access import Access
    from grpo_trainer.storage.objects.run_store import RunStore

_WAIT_SECONDS = 3
_WHAT_TO_GIVE = "Give the run's status.storage.url, such as s3://bucket/runs/NAME-UID."


def is_history(name: str) -> bool:
    """Whether the diagnosis or the report reads the record."""
    return "/" not in name or name.startswith("pins/") or name.endswith("/summary.json")


def access_of(storage: Storage | None = None, companions: Sequence[Json] = ()) -> "Access":
    """That of a run's pods on this machine: by the manifest's Secret, or else by the shell's variables."""
    from grpo_operator.local.node import files_of
    from grpo_trainer.storage.objects.access import Access

    env = dict(os.environ)
    if storage and storage.service_account_name:
        env[Env.STORAGE_ACCOUNT] = storage.service_account_name
    for obj in companions:
        if storage and (obj["kind"], obj["metadata"]["name"]) == ("Secret", storage.secret_name):
            env[Env.STORAGE_SECRET] = obj["metadata"]["name"]
            env |= {variable_of(key): value.decode(errors="replace") for key, value in files_of(obj).items()}
    return Access.from_environment(env, _WAIT_SECONDS)


def open_run(url: str, folder: Path, access: "Access | None" = None) -> "RunStore":
    from grpo_trainer.storage.objects.run_store import RunStore

    if not re.fullmatch(URL_PATTERN, url):
        raise InputError(f"This is no URL of a folder in S3 or GCS. {_WHAT_TO_GIVE}")
    store = RunStore(url, folder, access or access_of())
    if not store.index().attempt:
        raise InputError(f"{url}: no run has started there. {_WHAT_TO_GIVE}")
    return store


def _pull_history(store: "RunStore") -> None:
    store.records.pull(is_history)


@contextmanager
def readable(place: str | Path, pull: Callable[["RunStore"], None] = _pull_history) -> Iterator[Path]:
    """The path itself, or for a URL a passing copy of the records that `pull` fetches."""
    if isinstance(place, Path) or not is_url(place):
        yield Path(place)
        return
    with tempfile.TemporaryDirectory(prefix="grpo-") as scratch:
        store = open_run(place, Path(scratch, place.rstrip("/").rpartition("/")[2]))
        pull(store)
        store.note(store.index())
        try:
            yield store.root
        except InputError as error:
            raise InputError(str(error).replace(str(store.root), store.bucket.url)) from None


def copy_records(run_dir: Path, companions: Sequence[Json]) -> None:
    """Brings the records of a run of `grpo run`, or of a sweep's runs, from their store to their folders."""
    from grpo_operator.local.folders import RUN_FILE, load_run
    from grpo_trainer.health.folder import part_of

    def is_copied(name: str) -> bool:
        return name != RUN_FILE and (is_history(name) or name.startswith("traces/"))

    for file in (*run_dir.glob(RUN_FILE), *run_dir.glob(f"*/{RUN_FILE}")):
        stored = part_of(file, "status")
        if not (stored.get("startTime") and (url := stored.get("storage", {}).get("url"))):
            continue
        try:
            store = open_run(url, file.parent, access_of(load_run(file.parent).spec.storage, companions))
            store.records.pull(is_copied)
        except (InputError, Outage) as error:
            print(f"{file.parent} lacks the newest records. {error}", file=sys.stderr)
