"""The order of the check, and whom it blames."""

import json
import logging
import math
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn, Self

import torch

from grpo_api.contract import Env
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import NodeCheckFailed, RunFailure
from grpo_trainer.runtime import devices
from grpo_trainer.runtime.background import in_background
from grpo_trainer.runtime.failures import is_out_of_memory
from grpo_trainer.runtime.node_check import exercises
from grpo_trainer.runtime.node_check.board import Board, Notes, wait_until
from grpo_trainer.runtime.node_check.pairs import Group, at_fault, rounds_of_pairs
from grpo_trainer.runtime.pod import Pod

logger = logging.getLogger(__name__)

_DEFAULT_SECONDS = 120.0
# A node that reads its image on demand can be far behind the others with its imports.
_ARRIVAL_FACTOR = 5
_NO_GPU = "torch sees no GPU."
_SILENT = "it does not answer."
_NO_NODE = (
    "No one node is at fault, so look at what they share: the image and its driver, NetworkPolicies, and "
    "NCCL's variables in spec.workers.env."
)


def _text(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


@dataclass(frozen=True)
class NodeCheck:
    """Here a node is the ranks of one pod. Only the operator knows its name."""

    spec: RunSpec
    rank: int
    address: tuple[str, int]
    """Of torchrun's store."""
    seconds: float
    """For each part. With 0 nothing is checked."""
    fail: Callable[[Exception], NoReturn]
    """Ends the process, whose main thread may hang in a collective."""

    @classmethod
    def of(cls, pod: Pod, env: Mapping[str, str], fail: Callable[[Exception], NoReturn]) -> Self:
        given = env.get(Env.NODE_CHECK_SECONDS, "")
        try:
            seconds = float(given or _DEFAULT_SECONDS)
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds <= 86400:
            raise RunFailure(
                "InvalidSpec",
                f"spec.workers.env: {Env.NODE_CHECK_SECONDS} is {given!r:.40}. Give it seconds, up to a day, "
                "or 0 for no check.",
            )
        devices.check_processes(pod.run.spec, pod.world_size)
        return cls(
            pod.run.spec, pod.rank, (env["MASTER_ADDR"], int(env.get("MASTER_PORT", 0))), seconds, fail
        )

    @property
    def _per_node(self) -> int:
        return self.spec.workers.processes_per_node

    @property
    def _size(self) -> int:
        return self.spec.workers.world_size

    @property
    def _device(self) -> torch.device:
        return (
            torch.device("cuda", self.rank % self._per_node)
            if self.spec.workers.gpus
            else torch.device("cpu")
        )

    @contextmanager
    def around_joining(self) -> Iterator[None]:
        """Every rank joins the others within this.

        The collective is the first of training's own group, so its connections are made only once.
        """
        if not self.seconds:
            yield
            return
        started = time.monotonic()
        if self._size == 1:
            self._judge_devices({0: self._try_device()})
            yield
        else:
            board = Board(self.address, self.rank, self._size)
            self._judge_devices(board.exchange("devices", self._try_device(), _ARRIVAL_FACTOR * self.seconds))
            with self._watched(board):
                yield
                exercises.try_sum(self._device)
        logger.info("Checked the devices and joined the ranks in %.2f s", time.monotonic() - started)

    def _try_device(self) -> str:
        def work() -> str:
            wanted = self.spec.workers.gpus
            if wanted and (found := torch.cuda.device_count()) < wanted:
                return f"torch sees {found} of its {wanted} GPUs." if found else _NO_GPU
            if wanted:
                torch.cuda.set_device(self._device)  # or this thread would make a context on the first GPU
            exercises.try_device(self._device, getattr(torch, self.spec.dtype))
            if wanted:
                torch.cuda.empty_cache()
            return ""

        try:
            return in_background("device check", work).result(self.seconds)
        except TimeoutError:
            return f"{self._device} has not answered in {self.seconds:g} s."
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return _text(error)

    def _faults(self, notes: Notes) -> dict[int, str]:
        """By node."""
        faults = {rank: notes.get(rank, _SILENT) for rank in reversed(range(self._size))}
        return {rank // self._per_node: f"at rank {rank}, {fault}" for rank, fault in faults.items() if fault}

    def _blaming(self, what: str, faults: Mapping[int, str]) -> NodeCheckFailed:
        """What fails on every one of several nodes is none's fault."""
        nodes = sorted(faults)
        if len(nodes) == self.spec.workers.nodes > 1:
            return NodeCheckFailed(f"{what} has failed on every pod: {faults[0]} {_NO_NODE}")
        found = " ".join(f"Pod {node}: {faults[node]}" for node in nodes[:3])
        return NodeCheckFailed(f"{what} has failed. {found}", [node * self._per_node for node in nodes])

    def _judge_devices(self, notes: Notes) -> None:
        if set(notes.values()) == {_NO_GPU}:
            devices.check_gpus(self.spec)
        if faults := self._faults(notes):
            raise self._blaming("The check of the devices", faults)

    @contextmanager
    def _watched(self, board: Board) -> Iterator[None]:
        """No rank leaves this until all have the right sum."""
        is_over = threading.Event()

        def watch() -> None:
            try:
                if error := self._diagnose(Board(self.address, self.rank, self._size), is_over):
                    self.fail(error)
            except Exception as error:
                if not is_over.is_set():
                    self.fail(error)

        threading.Thread(target=watch, name="node check", daemon=True).start()
        try:
            try:
                yield
            except (RuntimeError, NodeCheckFailed) as error:
                if is_out_of_memory(error):
                    raise
                logger.warning("The first collective has failed", exc_info=True)
                board.post("sum", _text(error))
            else:
                board.post("sum", "")
            # Otherwise the other thread ends the process.
            wait_until(lambda: board.is_passed("sum"), math.inf)
        finally:
            is_over.set()

    def _diagnose(self, board: Board, is_over: threading.Event) -> Exception | None:
        """None once all have the right sum, however long they took."""

        def has_ended() -> bool:
            return is_over.is_set() or board.has_fault("sum")

        def is_well() -> bool:
            return is_over.is_set() or board.is_passed("sum")

        wait_until(has_ended, self.seconds)
        if is_well():
            return None
        errors = [f"At rank {rank}: {note}" for rank, note in board.read("sum").items() if note]
        symptom = errors[0] if errors else f"It has not ended in {self.seconds:g} s."
        logger.warning("Trying the collective in small groups. %s", symptom)
        faults, has_any_failed = self._try_groups(board, is_well)
        if not (faults or has_any_failed):  # it may be only slow, and a hang ends as a stall
            wait_until(has_ended, math.inf)
        if is_well():
            return None
        if faults:
            return self._blaming("The check of a collective", faults)
        errors = [f"At rank {rank}: {note}" for rank, note in board.read("sum").items() if note]
        advice = _NO_NODE
        if has_any_failed and self.spec.workers.nodes == 2:
            advice = (
                "Each of the two pods works alone, so it is either of their nodes, or the network between."
            )
        return NodeCheckFailed(
            f"The check of a collective has failed. {errors[0] if errors else symptom} {advice}"
        )

    def _try_groups(self, board: Board, is_well: Callable[[], bool]) -> tuple[dict[int, str], bool]:
        """Returns the faults by node, and whether any group has failed."""

        def faults_of(number: int, groups: Sequence[Group]) -> dict[int, str]:
            own = next((group for group in groups if self.rank // self._per_node in group), None)
            note = self._try_group(own, number) if own else ""
            return self._faults(board.exchange(f"round-{number}", note, 2 * self.seconds))

        nodes = range(self.spec.workers.nodes)
        if faults := self._faults(board.exchange("present", "", self.seconds)):
            return faults, True
        if faults := faults_of(0, [(node,) for node in nodes]):
            return faults, True
        passed: dict[Group, bool] = {}
        last: dict[int, str] = {}
        for number, pairs in enumerate(rounds_of_pairs(nodes), 1):
            if is_well():
                break
            last |= (faults := faults_of(number, pairs))
            passed |= {pair: not faults.keys() & set(pair) for pair in pairs}
        found = {
            node: f"it fails with pods that pass with others: {last.get(node, 'their sums are wrong.')}"
            for node in at_fault(passed)
        }
        return found, not all(passed.values())

    def _try_group(self, group: Group, number: int) -> str:
        """In a process of its own, which can be ended, and which no hung kernel of this one holds up."""
        node, local_rank = divmod(self.rank, self._per_node)
        order = {
            "address": self.address,
            "name": f"node-check-{number}-{group[0]}",
            "rank": group.index(node) * self._per_node + local_rank,
            "size": len(group) * self._per_node,
            "device": str(self._device),
            "seconds": 2 * self.seconds,
        }
        command = [sys.executable, "-P", exercises.__file__, json.dumps(order)]
        child = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, errors="replace"
        )
        try:
            log = child.communicate(timeout=self.seconds)[1]
        except subprocess.TimeoutExpired:
            child.kill()  # with no wait, since a driver that hangs does not let it go
            return f"the sum has not ended in {self.seconds:g} s."
        if child.returncode == 0:
            return ""
        logger.warning("The sum over pods %s has failed:\n%s", group, log)
        causes = [line for line in log.splitlines() if "Error" in line or "Failed" in line]
        return causes[-1].split(": ", 2)[-1] if causes else f"its process ended with {child.returncode}."
