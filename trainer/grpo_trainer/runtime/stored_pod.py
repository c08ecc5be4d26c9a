"""A rank's part in keeping a run in object storage, apart from its saves."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Protocol

from grpo_api.contract import FETCHED_FILE
from grpo_api.run_spec import RunSpec
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.progress_token import ensure_token, keep_token
from grpo_trainer.storage.objects.pod_stores import PodStores, in_rounds
from grpo_trainer.storage.objects.run_store import is_pinning
from grpo_trainer.storage.objects.stored_folder import StoredFolder

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 10


class Peers(Protocol):
    rank: int
    size: int

    def wait(self) -> None: ...

    def gather(self, share: list[str]) -> list[str]: ...


class StoredPod:
    def __init__(self, stores: PodStores, spec: RunSpec, attempt: int, *, is_first_in_pod: bool) -> None:
        self._stores, self._spec, self._is_first_in_pod = stores, spec, is_first_in_pod
        self.folder = StoredFolder(stores.own, attempt, spec, stores.resumed)
        self._owns_records = False
        self._stop_rounds: Callable[[], None] = lambda: None

    def tell_waits(self, on_wait: Callable[[str | None], None]) -> None:
        self._stores.access.on_wait = on_wait

    def arrive(self, ranks: Peers) -> None:
        """Every rank calls this before it reads the run's folder. It fills each pod's own."""
        stores, root = self._stores, self.folder.root
        if ranks.size > 1:
            (token,) = ranks.gather([ensure_token(root)] if ranks.rank == 0 else [])
            if self._is_first_in_pod:
                keep_token(root, token)
        if ranks.rank == 0:
            self.folder.claim()
            stores.outline_resumed()
            self._owns_records = True
        elif self._is_first_in_pod and self._spec.has_sidecar:
            stores.own.records.pull(is_pinning)
            stores.own.pull_outline()
        if self._is_first_in_pod:
            stores.fetch_model()
            root.mkdir(parents=True, exist_ok=True)
            (root / FETCHED_FILE).touch()
            self._stop_rounds = in_rounds(partial(self._send, is_urgent=False))
        ranks.wait()
        stores.own.bucket.is_proven = True

    def _send(self, *, is_urgent: bool) -> None:
        if self._owns_records:
            self.folder.exchange_records(is_urgent=is_urgent)
        else:
            records = self._stores.own.records
            records.push(lambda name: name.startswith("logs/"), lambda _: True, is_urgent=is_urgent)

    def _send_last(self) -> None:
        self._stop_rounds()
        self._send(is_urgent=True)

    def leave(self) -> None:
        """Ends an attempt that went well. Rank 0 waits for the store, which must have the last records."""
        if self._owns_records:
            self._send_last()
        elif self._is_first_in_pod:
            self.leave_in_haste()

    def leave_in_haste(self) -> None:
        """Sends what it can in a few seconds. The log of an attempt that failed says why it did."""
        self._stores.access.wait_seconds = 0
        try:
            in_background("records", self._send_last).result(_LAST_WORDS_SECONDS)
        except Exception as error:
            logger.warning(
                "The last records have not reached the store: %s", str(error) or "it did not answer"
            )
