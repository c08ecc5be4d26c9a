"""What a pod of a run with `storage.url` reaches: its own folder, and those of the runs that it builds on."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from grpo_api.contract import Env, step_folder
from grpo_api.object_storage import export_in
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.run_store import RunStore, is_pinning, is_summary

logger = logging.getLogger(__name__)

JOB_WAIT_SECONDS = 30
"""A Job then ends, so that the run's status shows the outage, and no GPU idles through it."""
_RESULTS_WAIT_SECONDS = 900
_ROUND_SECONDS = 10


def in_rounds(work: Callable[[], None]) -> Callable[[], None]:
    """Repeats the work beside the main thread. What it returns ends that, and waits for the last round."""
    is_over = threading.Event()

    def repeat() -> None:
        while not is_over.wait(_ROUND_SECONDS):
            try:
                work()
            except Exception as error:  # the next save or the end meets it too, and raises it
                logger.warning("The records are not up to date in the store: %s", error)

    def stop() -> None:
        is_over.set()
        thread.join()

    (thread := threading.Thread(target=repeat, name="records", daemon=True)).start()
    return stop


class PodStores:
    def __init__(self, env: Mapping[str, str], wait_seconds: float | None) -> None:
        self.access = Access.from_environment(env, wait_seconds)
        self.own = RunStore(env[Env.STORAGE_URL], Path(env[Env.RUN_DIR]), self.access)
        self.resumed: RunStore | None = None
        if Env.RESUME_URL in env:
            self.resumed = RunStore(env[Env.RESUME_URL], Path(env[Env.RESUME_DIR]), self.access)
        self._model = (env[Env.MODEL_URL], Path(env[Env.MODEL_DIR])) if Env.MODEL_URL in env else None

    @classmethod
    def of(cls, env: Mapping[str, str], wait_seconds: float | None = JOB_WAIT_SECONDS) -> Self | None:
        """None for a run on a volume."""
        return cls(env, wait_seconds) if Env.STORAGE_URL in env else None

    def fetch_model(self, *, with_weights: bool = True) -> None:
        """Fetches the export that spec.model.fromRun stands for, if that is in a store."""
        if self._model:
            url, folder = self._model
            run_url, step = export_in(url)
            RunStore(run_url, folder, self.access).fetch_export(step, folder, with_weights=with_weights)

    def outline_resumed(self) -> None:
        if self.resumed:
            self.resumed.pull_for_choosing()

    @contextmanager
    def benchmarking(self, label: str, step: int) -> Iterator[None]:
        """Within it the local folder has what the Job reads, and what the Job writes goes to the store."""
        records = self.own.records

        def is_read(name: str) -> bool:
            match name.split("/"):
                case ["benchmarks", benchmark, folder, _]:
                    # Benchmarks of one step share their work, and a gain is measured against step 0.
                    return folder == step_folder(step) or (benchmark, folder) == (label, step_folder(0))
                case ["benchmarks", benchmark, _]:
                    return benchmark == label
            return False

        def send(*, is_urgent: bool) -> None:
            records.push(is_not_held_back, may_replace, is_urgent=is_urgent)

        def is_not_held_back(name: str) -> bool:
            return not (is_summary(name) and (self.own.root / name).exists())

        def may_replace(name: str) -> bool:
            return not name.startswith("pins/")  # the trainer's stand

        records.pull(lambda name: is_pinning(name) or is_read(name))
        if step in self.own.pull_outline().exports:
            self.own.fetch_export(step)
        elif not step:
            self.fetch_model()
        self.access.wait_seconds = _RESULTS_WAIT_SECONDS
        stop_rounds = in_rounds(lambda: send(is_urgent=False))  # so that the next try goes on from there
        try:
            yield
        finally:
            stop_rounds()
            send(is_urgent=True)
        records.push(is_summary, may_replace)  # last, as it says that the other files are whole
