"""Makes the batches of a GRPORun: it chooses tasks, has them played, judges the episodes and packs them.

Every rank runs this, and reaches the same decisions from the same outlines of episodes. Playing and grading
are spread over the ranks.
"""

import math
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.advantages import Credit
from grpo_trainer.core.batch import Batch, Sequences, TokenSequence
from grpo_trainer.core.packing import Packing
from grpo_trainer.core.rollout import Engine
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.core.sequences import Cutting, joined, sequences_of
from grpo_trainer.orchestrator import metrics, saved_places
from grpo_trainer.orchestrator.batching import Batcher, Key
from grpo_trainer.orchestrator.records import Records
from grpo_trainer.orchestrator.rounds import Rounds
from grpo_trainer.orchestrator.source import Source, naming_errors
from grpo_trainer.orchestrator.stream import Stream
from grpo_trainer.orchestrator.supply import Member, PlayedGroup, Supply, stop_if_asked
from grpo_trainer.orchestrator.task_order import Stock, TaskOrder
from grpo_trainer.runtime.attempt import Attempt

_PROBES = 16
_LONGEST_EPOCH_OF_PUZZLES = 10_000


def schedule_of(spec: GRPORunSpec, sources: Sequence[Source]) -> Schedule:
    """An epoch has as many prompts as all the data sets together."""
    prompts, iterations = sum(source.size or 0 for source in sources), spec.algorithm.iterations
    batches = prompts * spec.algorithm.generations // spec.batch_size
    return Schedule(
        batches_per_epoch=max(batches, 1) if prompts else min(spec.batches, _LONGEST_EPOCH_OF_PUZZLES),
        slices_per_batch=spec.passes_per_batch // iterations,
        iterations=iterations,
        slices_per_step=spec.training.gradient_accumulation_steps,
    )


class Orchestrator:
    def __init__(
        self,
        spec: GRPORunSpec,
        sources: Sequence[Source],
        engine: Engine,
        packing: Packing | None,
        attempt: Attempt[Any],
        run_dir: Path,
    ) -> None:
        self._spec, self._sources, self._ranks = spec, sources, attempt.ranks
        self.schedule = schedule_of(spec, sources)
        self._engine, self._reporter, self._stopper = engine, attempt.reporter, attempt.stopper
        self._synced_version: int | None = None
        self._batcher = Batcher(spec, self.schedule, packing, attempt.ranks)
        self._records = Records(spec, run_dir, attempt.ranks, attempt.journal)
        groups, dynamic = spec.batch_size // spec.algorithm.generations, spec.algorithm.dynamic_sampling
        self._order = TaskOrder(
            stocks=[Stock(source.size, source.settings.weight) for source in sources],
            per_batch=groups,
            seed=spec.training.seed,
            is_shuffled=spec.trainer_args.shuffle_dataset is not False,
            memory=dynamic.memory if dynamic else None,
            spare_puzzles_from=spec.batches * groups,
        )
        checkpoint = attempt.saver.resume_from
        steps_on_this_data = checkpoint.step - checkpoint.data_start_step if checkpoint else 0
        self._number, self._uses_done = self.schedule.start_after(steps_on_this_data)
        if checkpoint and steps_on_this_data:
            saved_places.restore(self._order, checkpoint.path, batches=self._number)
        self._before = self._after = self._order.bookmark()
        self._supply = self._open_supply(checkpoint.data_start_step if checkpoint else 0)

    def _open_supply(self, data_start_step: int) -> Supply:
        parts = (
            self._spec,
            self._sources,
            self._order,
            self._engine,
            self._ranks,
            self._reporter,
            self._stopper,
        )
        if not self._spec.max_staleness:
            return Rounds(*parts)
        return Stream(
            *parts,
            batches_until=lambda step: self.schedule.batches_for(step - data_start_step),
            resumes_within_batch=self._uses_done > 0,
        )

    def next_batch(self, state: Any) -> Batch[Sequences]:
        """`state` is Transformers' TrainerState. Raises StopAgreed only where a checkpoint is exact."""
        number, version, may_stop = self._number, state.global_step, not self._batcher.is_within_step
        stop_if_asked(self._stopper, may_stop=may_stop)
        self._sync(version)
        supplied = self._supply.take(number, state, may_stop=may_stop)
        sampled, groups, found = supplied.sampled, supplied.used, dict(supplied.metrics)
        credits, judged = self._judge(sampled, groups)

        parts = self.schedule.parts(number, self._uses_done)
        self._number, self._uses_done = number + 1, 0
        self._before, self._after = supplied.before, supplied.after
        packed = self._batcher.pack(number, parts, self._own_sequences(groups, credits))
        self._keep(state, sampled, groups, credits)
        if self._order.memory:
            found["sampling/prompts_set_aside"] = self._order.set_aside
        if self._spec.has_episodes:
            found["episodes/sequences"] = packed.sequences
        else:
            turns = (turn for group in groups for episode in group.outlines for turn in episode.steps)
            state.num_input_tokens_seen += sum(len(t.prompt_ids) + len(t.completion_ids) for t in turns)
            found["num_tokens"] = state.num_input_tokens_seen
        for name, value in metrics.of_grading(supplied).items():
            judged[name] = value + judged.get(name, 0) if name.startswith("grading/") else value
        found |= self._engine.take_metrics()
        return Batch(packed.updates, judged | found, packed.new_micro_batches, _probes(sampled, version))

    def save(self, checkpoint: Path, *, is_batch_used_up: bool) -> None:
        """A resumed run draws every task that has not been trained on, whatever has been sampled since."""
        if self._ranks.rank == 0:
            saved_places.save(self._after if is_batch_used_up else self._before, checkpoint)

    def close(self) -> None:
        self._supply.close()

    def _sync(self, version: int) -> None:
        if version != self._synced_version:
            with self._reporter.doing("syncing"):
                self._engine.sync(version)
            self._synced_version = version

    def _judge(
        self, sampled: Sequence[PlayedGroup], used: Sequence[PlayedGroup]
    ) -> tuple[list[Credit | None], dict[str, float]]:
        """Returns the advantages of each episode in use, and the metrics. Sources are never compared."""
        credits, by_source = {}, {}
        for number, source in enumerate(self._sources):
            own_sampled, own_used = (
                [episode for group in groups if group.task.source == number for episode in group.outlines]
                for groups in (sampled, used)
            )
            if own_used:
                tallies = self._ranks.gather(source.take_tallies())
                with naming_errors(source.settings):
                    judgement = source.judge(own_sampled, own_used, tallies)
                credits[number] = iter(judgement.credits)
                by_source[source.settings.name] = judgement.metrics, len(own_used)
        in_order = [next(credits[group.task.source]) for group in used for _ in group.members]
        return in_order, metrics.of_sources(by_source)

    def _own_sequences(
        self, groups: Sequence[PlayedGroup], credits: Sequence[Credit | None]
    ) -> dict[Key, TokenSequence]:
        cuttings = [Cutting.of(source.settings.spec) for source in self._sources]
        members = [(member, cuttings[group.task.source]) for group in groups for member in group.members]
        return {
            (position, number): sequence
            for position, ((member, cutting), credit) in enumerate(zip(members, credits, strict=True))
            if member.whole and credit is not None
            for number, sequence in enumerate(sequences_of(member.whole, credit, cutting))
        }

    def _keep(
        self,
        state: Any,
        sampled: Sequence[PlayedGroup],
        used: Sequence[PlayedGroup],
        credits: Sequence[Credit | None],
    ) -> None:
        step, members = state.global_step + 1, _members(used)
        # An episode of several turns or roles has no one advantage.
        advantages = [each[0][0] if each and len(each) == len(each[0]) == 1 else math.nan for each in credits]
        sources = [self._sources[group.task.source].settings.name for group in used]
        names = [name for name, group in zip(sources, used, strict=True) for _ in group.members]
        self._records.keep_samples(step, state.max_steps, used, sources, credits)
        self._records.keep_table(step, members, names, advantages)
        self._records.keep_traces(step, _members(sampled))


def _members(groups: Sequence[PlayedGroup]) -> list[Member]:
    return [member for group in groups for member in group.members]


def _probes(groups: Sequence[PlayedGroup], version: int) -> list[TokenSequence]:
    """Some last turns of this rank's, trained on or not: nonsense earns equal rewards, and gets no pass."""
    trajectories = [
        trajectory
        for member in _members(groups)
        if member.whole
        for trajectory in member.whole.trajectories
        if trajectory.steps and trajectory.steps[-1].completion_ids
        if trajectory.steps[-1].policy_version == version
    ]
    chosen = trajectories[:: math.ceil(len(trajectories) / _PROBES) or 1]
    return [joined(deque(each.prompts(), maxlen=1)[0], each.steps[-1:], [0.0]) for each in chosen]
