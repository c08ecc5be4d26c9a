"""Trains one rank of a RetrieverRun, from its spec to its last checkpoint."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import torch
import torch.distributed as dist

from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.hub.downloads import downloading_together
from grpo_trainer.retriever import feedback
from grpo_trainer.retriever.learner import Experience, Learner, read_state, scoring_of
from grpo_trainer.retriever.model import Retriever
from grpo_trainer.retriever.questions import Questions
from grpo_trainer.retriever.reader import EVENTS, ReaderClient
from grpo_trainer.retriever.streams import Streams
from grpo_trainer.retriever.survey import survey, training_questions
from grpo_trainer.runtime import devices
from grpo_trainer.runtime.attempt import Attempt, pinned_spec
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.saving import Due
from grpo_trainer.runtime.stopping import Abandoned

logger = logging.getLogger(__name__)

_SAMPLES = 3
# Ranks wait for each other while they read the data. A real hang is a stall, and is ended as one.
_PATIENCE = timedelta(days=7)


class _Exporter:
    def write(self, model: Retriever, folder: Path, ranks: Ranks) -> None:
        if ranks.rank == 0:
            model.save(folder)


def _join(pod: Pod, spec: RetrieverRunSpec) -> str:
    """Returns this rank's device."""
    devices.prepare(spec, pod.world_size)
    if spec.workers.gpus:
        torch.cuda.set_device(pod.local_rank)
    if pod.world_size > 1:
        dist.init_process_group("nccl" if spec.workers.gpus else "gloo", timeout=_PATIENCE)
    return f"cuda:{pod.local_rank}" if spec.workers.gpus else "cpu"


class _Training:
    def __init__(
        self, pod: Pod, attempt: Attempt[RetrieverRunSpec], questions: Questions, device: str
    ) -> None:
        self._attempt, self._spec = attempt, attempt.spec
        spec, self._reader, pay = attempt.spec, None, feedback.from_gold(attempt.spec.feedback)
        if spec.reader and spec.trains_with_reader:
            self._reader = ReaderClient(
                spec.reader, sidecar_port=pod.sidecar_port, key=pod.reader_key, on_wait=self._on_wait
            )
            pay = self._noting_the_time(feedback.from_reader(spec, self._reader))
        checkpoint = attempt.saver.resume_from
        state = checkpoint and read_state(checkpoint.path)
        scoring = scoring_of(state) if state else None
        retriever = Retriever.of(spec.model, spec.retrieval, device=device, dtype=spec.dtype, scoring=scoring)
        streams = Streams(spec, questions, pay, pod.rank)
        self.learner = Learner(spec, retriever, streams, rank=pod.rank, on_batch=self._on_work)
        if checkpoint and state:
            self.learner.restore(state, is_foreign=checkpoint.is_foreign)
        self.learner.calibrate()

    def _on_work(self) -> None:
        self._attempt.reporter.beat()
        self._attempt.stopper.check()

    def _on_wait(self, outage: str | None) -> None:
        self._attempt.reporter.waiting(outage)
        self._on_work()

    def _noting_the_time(self, pay: feedback.Pay) -> feedback.Pay:
        def timed(picked: feedback.Picked) -> list[float]:
            with self._attempt.reporter.doing("grading"):
                return pay(picked)

        return timed

    def _explore(self) -> Experience | None:
        """None if any rank has been asked to stop."""
        stopper, reporter, experience = self._attempt.stopper, self._attempt.reporter, None
        reporter.now("generating")
        stopper.may_abandon = True
        with suppress(Abandoned):
            experience = self.learner.explore()
        stopper.may_abandon = False
        reporter.waiting(None)
        return None if stopper.is_agreed() else experience

    def _save(self, *, with_export: bool) -> None:
        saver, ranks, learner = self._attempt.saver, self._attempt.ranks, self.learner
        with saver.saving(learner.step) as save:
            cursors = ranks.gather([learner.cursors])
            if ranks.rank == 0:
                learner.save(save, cursors)
            total = self._spec.training.max_steps
            saver.finish(save, learner.online if with_export else None, learner.step, total)

    def _over_all_ranks(self, own: dict[str, float], experience: Experience) -> dict[str, float]:
        counts = {"num_tokens": self.learner.tokens}
        if self._reader:
            counts |= {f"grading/{event}": self._reader.events.pop(event, 0) for event in EVENTS}
        own_episodes = [(last.earned, len(last.state.chosen) + 1) for last in experience.endings]
        shares = self._attempt.ranks.gather([(own, counts, own_episodes)])
        logs = {name: fmean(means[name] for means, _, _ in shares) for name in own}
        logs |= {name: sum(sums[name] for _, sums, _ in shares) for name in counts}
        if ended := [episode for _, _, episodes in shares for episode in episodes]:
            logs |= dict(zip(("reward", "picks"), map(fmean, zip(*ended, strict=True)), strict=True))
        return logs

    def _keep_samples(self, experience: Experience) -> None:
        spec, ended = self._spec, experience.endings[:_SAMPLES]
        if journal := self._attempt.journal:
            states = [(last.state.after(last.pick), last.earned) for last in ended]
            label = spec.feedback.source.lower()
            shown = [
                (s.question, "\n\n".join(s.evidence(spec.retrieval)), {label: earned}) for s, earned in states
            ]
            journal.sample(self.learner.step, spec.training.max_steps, shown)

    def run(self) -> None:
        attempt, learner, total = self._attempt, self.learner, self._spec.training.max_steps
        with attempt.training(learner.step, total):
            self._take_steps()

    def _take_steps(self) -> None:
        attempt, learner, total = self._attempt, self.learner, self._spec.training.max_steps
        while learner.step < total:
            started = time.monotonic()
            if (experience := self._explore()) is None:
                if not attempt.saver.has(learner.step):
                    self._save(with_export=False)
                attempt.stop(learner.step)
            attempt.saver.before_weights_move()
            attempt.reporter.now("updating")
            logs = self._over_all_ranks(learner.update(experience), experience)
            seconds = time.monotonic() - started
            logs |= {"step_time": seconds, "transitions_per_second": self._spec.step_size / seconds}
            attempt.saver.check()
            due = attempt.saver.due(learner.step, total, cycle_steps=1, is_between_batches=True)
            is_due = due is not Due.NOTHING
            self._keep_samples(experience)
            attempt.note_step(learner.step, total, logs, learner.online.weights, will_save=is_due)
            if is_due:
                self._save(with_export=due is Due.CHECKPOINT_AND_EXPORT)


def train(
    pod: Pod, reporter: Reporter, joining: Callable[[], AbstractContextManager[None]] = nullcontext
) -> None:
    """The ranks join each other within `joining`."""
    spec = pod.run.spec
    assert isinstance(spec, RetrieverRunSpec)
    with joining():
        device = _join(pod, spec)
    ranks = Ranks()
    spec = pinned_spec(pod, spec, ranks)
    reporter.pinned(spec.model.revision)
    # The data comes before the weights, so that a bad row is found in seconds.
    with downloading_together(ranks):
        questions = training_questions(spec)
    found = survey(spec, questions, reporter.beat)
    for note in filter(None, [found.dropped, found.warning(spec)]):
        logger.warning(note)
    reporter.loaded(len(questions), found.bad.count)
    attempt = Attempt.take_over(pod, spec, reporter, _Exporter())
    if attempt.has_steps_left:
        with downloading_together(ranks):
            training = _Training(pod, attempt, questions, device)
        training.run()
    attempt.end()
