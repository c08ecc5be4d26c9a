"""Tries everything that a run will ask of its store, on one small object."""

import contextlib
import uuid

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.storage.objects.bucket import Bucket
from grpo_trainer.storage.objects.errors import Conflict


def probe(bucket: Bucket) -> None:
    """Raises RunFailure unless the store lists, writes, reads and deletes, and holds writes to conditions."""
    bucket.sizes()  # first, as a write to a missing bucket may only be called forbidden
    name = f"probe-{uuid.uuid4().hex}"
    try:
        for data in (b"1", b"2"):
            stale = bucket.version(name)
            with contextlib.suppress(Conflict):  # the write may have been sent twice
                bucket.write(name, data, replaces=stale)
        for condition in (None, stale):
            with contextlib.suppress(Conflict):
                bucket.write(name, b"3", replaces=condition)
        found = bucket.read(name)
    finally:
        bucket.delete([name])
    if not found or found[0] != b"2":
        raise RunFailure(
            "StorageUnsupported",
            f"{bucket.url}: the store does not honour conditional writes (If-Match and If-None-Match), so an "
            "old attempt could overwrite a newer one's work. Use a store, or a release of it, that does.",
        )
