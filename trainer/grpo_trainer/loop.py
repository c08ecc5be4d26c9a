"""The training loop of a GRPORun and of an SFTRun. Every rank runs it on its main thread."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Any, Generic, Protocol

from transformers import TrainerState

from grpo_trainer.core.batch import Batch, Inputs, Update
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.learner.learner import Learner
from grpo_trainer.runtime.attempt import Attempt
from grpo_trainer.runtime.saving import Due
from grpo_trainer.runtime.stopping import RandomState, StopAgreed

_STATE_FILE = "trainer_state.json"
_AMOUNTS = (
    "samplers/seconds",
    "samplers/idle_seconds",
    "samplers/lost",
    "weights/sent_bytes",
    "sampling/late_wait_seconds",
    "sampling/overlapped_seconds",
)


class Batches(Protocol[Inputs]):
    """A GRPORun's orchestrator, or an SFTRun's examples. Every rank makes each call."""

    schedule: Schedule

    def next_batch(self, state: Any) -> Batch[Inputs]:
        """Raises StopAgreed in its place, if a rank has been asked to stop and no step is half done."""

    def save(self, checkpoint: Path, *, is_batch_used_up: bool) -> None: ...

    def close(self) -> None:
        """Ends any work on later batches."""


class Loop(Generic[Inputs]):
    def __init__(
        self,
        attempt: Attempt[Any],
        batches: Batches[Inputs],
        learner: Learner[Inputs],
        *,
        total_steps: int,
        cycle_steps: int = 1,
    ) -> None:
        """`cycle_steps` is the distance between the steps that end with their batch used up."""
        self._attempt, self._batches, self._learner, self._cycle_steps = (
            attempt,
            batches,
            learner,
            cycle_steps,
        )
        checkpoint = attempt.saver.resume_from
        # Users' rewards are given this, and `grpo doctor` reads it from a checkpoint.
        self._state = (
            TrainerState.load_from_json(checkpoint.path / _STATE_FILE) if checkpoint else TrainerState()
        )
        self._state.max_steps, self._state.logging_steps = total_steps, 1
        first_step, per_epoch = attempt.saver.data_start_step, batches.schedule.steps_per_epoch
        self._state.num_train_epochs = math.ceil((total_steps - first_step) / per_epoch)
        self._state.epoch = (self._state.global_step - first_step) / per_epoch
        self._state.train_batch_size = attempt.spec.training.per_device_batch_size
        self._state.is_world_process_zero = attempt.ranks.rank == 0
        self._noted: defaultdict[str, list[float]] = defaultdict(list)
        self._step_started = 0.0

    def run(self) -> None:
        state, learner, before_moving = self._state, self._learner, self._attempt.saver.before_weights_move
        with self._attempt.training(state.global_step, state.max_steps), closing(self._batches):
            self._step_started = time.monotonic()
            while state.global_step < state.max_steps:
                batch = self._next_batch()  # sync weights, sample, grade, work out advantages, pack
                self._note(batch.metrics)
                self._note(learner.score(batch))  # old and reference log-probabilities, importance weights
                for update in batch.updates[: state.max_steps - state.global_step]:
                    self._note(learner.step(update, before_moving))  # forward, backward, optimiser
                    self._finish_step(update)  # metrics, diagnosis, checkpoint

    def _next_batch(self) -> Batch[Inputs]:
        before = RandomState.capture()
        try:
            return self._batches.next_batch(self._state)
        except StopAgreed:
            # A batch that is given up has changed nothing else that a checkpoint holds.
            before.restore()
            if not self._attempt.saver.has(self._state.global_step):
                self._save(with_export=False, is_batch_used_up=True)
            self._attempt.stop(self._state.global_step)

    def _note(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._noted[name].append(value)

    def _take_metrics(self) -> dict[str, float]:
        """A step that spans several batches has their means, or their sums. Counts of tokens only grow."""
        noted, self._noted = self._noted, defaultdict(list)
        metrics = {}
        for name, values in noted.items():
            known = [value for value in values if not math.isnan(value)]
            if name == "num_tokens" or len(values) == 1:
                metrics[name] = values[-1]
            elif name in _AMOUNTS:
                metrics[name] = sum(known)
            elif name == "sampling/staleness":
                metrics[name] = max(known)
            else:
                metrics[name] = fmean(known) if known else math.nan
        return metrics

    def _finish_step(self, update: Update[Inputs]) -> None:
        state, attempt = self._state, self._attempt
        state.global_step, state.epoch = state.global_step + 1, update.epoch
        seconds = time.monotonic() - self._step_started
        metrics = self._take_metrics() | {"step_time": seconds, "epoch": update.epoch}
        state.log_history.append(metrics | {"step": state.global_step})
        attempt.saver.check()
        due = attempt.saver.due(
            state.global_step,
            state.max_steps,
            cycle_steps=self._cycle_steps,
            is_between_batches=update.ends_batch,
        )
        model, will_save = self._learner.network.model, due is not Due.NOTHING
        attempt.note_step(state.global_step, state.max_steps, metrics, model, will_save=will_save)
        if will_save:
            self._save(with_export=due is Due.CHECKPOINT_AND_EXPORT, is_batch_used_up=update.ends_batch)
        self._step_started = time.monotonic()

    def _save(self, *, with_export: bool, is_batch_used_up: bool) -> None:
        state, saver = self._state, self._attempt.saver
        with saver.saving(state.global_step) as save:
            self._learner.save(save)
            self._batches.save(save.folder, is_batch_used_up=is_batch_used_up)
            if self._attempt.ranks.rank == 0:
                state.save_to_json(save.folder / _STATE_FILE)
            exported = self._learner.network.model if with_export else None
            saver.finish(save, exported, state.global_step, state.max_steps)
