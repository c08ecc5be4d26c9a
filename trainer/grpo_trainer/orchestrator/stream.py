"""Supplies batches from groups that are played all the time, also while the learner updates."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from grpo_trainer.core.rollout import seed_of
from grpo_trainer.core.staleness import Window
from grpo_trainer.orchestrator import metrics
from grpo_trainer.orchestrator.group_player import Finished, GroupPlayer, Launch
from grpo_trainer.orchestrator.source import Assignment
from grpo_trainer.orchestrator.supply import Member, PlayedGroup, Supplied, Supply, remember, stop_if_asked
from grpo_trainer.orchestrator.task_order import Task

# A rank that has no news joins the others' exchange after this long.
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class _Played:
    group: PlayedGroup
    finished: Finished
    is_useless: bool
    """Without dynamic sampling no group is."""


@dataclass
class _Slot:
    """A place in some batch. Dynamic sampling hands it from a useless group on to a spare."""

    task: Task
    replaced: Sequence[_Played] = ()
    played: _Played | None = None


@dataclass
class Stream(Supply):
    """Every rank makes each call, and keeps the same window. One rank plays a whole group."""

    batches_until: Callable[[int], int]
    """How many batches a run of so many steps has."""
    resumes_within_batch: bool
    """The first tasks are those of a batch that has been trained on in part, so they must stay together."""
    _slots: dict[int, _Slot] = field(default_factory=dict)
    """By the serial number of their group."""
    _player: GroupPlayer | None = None
    _busy_seconds: float | None = None
    """The player's, when the last batch was taken."""

    def __post_init__(self) -> None:
        self._window = Window(self.order.per_batch, self.spec.max_staleness)

    def take(self, batch: int, trainer_state: Any, *, may_stop: bool) -> Supplied:
        player = self._player = self._player or self._start_player(trainer_state)
        version, dynamic = trainer_state.global_step, self.spec.algorithm.dynamic_sampling
        spares_left = dynamic.max_rounds * self.order.per_batch if dynamic else 0
        late_seconds = 0.0
        with self.reporter.doing("generating"):
            self._exchange(player)
            spares_left -= self._replace_useless(batch, version, spares_left)
            self._launch_wanted(batch, version, self.batches_until(trainer_state.max_steps) - batch)
            while (serials := self._window.take(batch)) is None:
                started, is_late = time.monotonic(), self._window.has_finished_a_batch
                player.wait(_POLL_SECONDS)
                stop_if_asked(self.stopper, may_stop=may_stop)
                self._exchange(player)
                spares_left -= self._replace_useless(batch, version, spares_left)
                if is_late:
                    late_seconds += time.monotonic() - started
        found = {
            "sampling/late_wait_seconds": late_seconds,
            "sampling/overlapped_seconds": self._take_busy_seconds(player),
        }
        return self._supplied([self._slots.pop(serial) for serial in serials], version, found)

    def close(self) -> None:
        if self._player:
            self._player.close()

    def _start_player(self, trainer_state: Any) -> GroupPlayer:
        return GroupPlayer(
            self.spec,
            self.sources,
            self.engine,
            trainer_state,
            groups_per_batch=math.ceil(self.order.per_batch / self.ranks.size),
            on_wait=self.reporter.waiting,
        )

    def _launch_wanted(self, batch: int, version: int, batches_left: int) -> None:
        due_at_once = self.order.per_batch if self.resumes_within_batch else 0
        self.resumes_within_batch = False
        for at, task in enumerate(self.order.draw(batch, self._window.wanted(batches_left))):
            serial = self._window.launch(batch, is_due_at_once=at < due_at_once)
            self._launch(serial, _Slot(task), batch, version)

    def _launch(self, serial: int, slot: _Slot, batch: int, version: int) -> None:
        assert self._player
        self._slots[serial] = slot
        if serial % self.ranks.size != self.ranks.rank:
            return
        # Serial numbers start again in each attempt, whose batch or version no trained group has had.
        seeds = [
            seed_of(self.spec.training.seed, batch, version, serial, member)
            for member in range(self.spec.algorithm.generations)
        ]
        assignments = [Assignment(slot.task.index, serial, seed) for seed in seeds]
        self._player.launch(Launch(serial, slot.task.source, assignments, version))

    def _exchange(self, player: GroupPlayer) -> None:
        """Tells every rank the outlines of the groups that have finished on any."""
        own = {each.serial: each for each in player.collect()}
        outlines = [
            replace(each, members=[Member(member.outline) for member in each.members])
            for each in own.values()
        ]
        is_dynamic = self.spec.algorithm.dynamic_sampling is not None
        for finished in self.ranks.gather(outlines):
            slot = self._slots[finished.serial]
            group = PlayedGroup(slot.task, own.get(finished.serial, finished).members)
            is_useless = is_dynamic and self.sources[slot.task.source].is_useless(group.outlines)
            slot.played = _Played(group, finished, is_useless)
            self._window.finish(finished.serial)

    def _replace_useless(self, batch: int, version: int, most: int) -> int:
        """Launches spares for the oldest useless groups, and returns how many."""
        if not most:
            return 0
        useless = [
            (serial, slot.played)
            for serial, slot in self._slots.items()
            if slot.played and slot.played.is_useless
        ][:most]
        for serial, played in useless:
            remember(self.order, [(played.group, True)])
            slot, spare = self._slots.pop(serial), self._window.replace(serial, batch)
            task = self.order.spare_for(slot.task, batch, spare)
            self._launch(spare, _Slot(task, [*slot.replaced, played]), batch, version)
        return len(useless)

    def _take_busy_seconds(self, player: GroupPlayer) -> float:
        """For how long the busiest rank has sampled since the last batch. Nothing overlaps the first."""
        before, self._busy_seconds = self._busy_seconds, player.busy_seconds
        return max(self.ranks.gather([0.0 if before is None else self._busy_seconds - before]))

    def _supplied(self, slots: Sequence[_Slot], version: int, found: dict[str, float]) -> Supplied:
        used = [slot.played for slot in slots if slot.played]
        sampled = [*used, *(played for slot in slots for played in slot.replaced)]
        if self.spec.algorithm.dynamic_sampling:
            remember(self.order, [(played.group, played.is_useless) for played in used])
            found["sampling/extra_rounds"] = len(sampled) / len(used) - 1
            found["sampling/equal_groups"] = fmean(played.is_useless for played in sampled)
        counts = Counter[str]()
        for played in sampled:
            counts.update(played.finished.counts)
        groups = [played.group for played in used]
        after = self.order.bookmark([slot.task for slot in self._slots.values()])
        return Supplied(
            sampled=[played.group for played in sampled],
            used=groups,
            counts=counts,
            logged=[pair for played in sampled for pair in played.finished.logged],
            metrics=found | metrics.of_staleness(groups, version),
            before=replace(after, backlog=[*(group.task for group in groups), *after.backlog]),
            after=after,
        )
