"""Loads the tasks that a selection names."""

import hashlib
import itertools
import json
import logging
import random
from typing import Any

import verifiers.v1 as vf

from grpo_trainer.workflows.task_sets.protocol import Listed, Load, Selection
from grpo_trainer.workflows.task_sets.worker.settings import Unfit, declared_config

logger = logging.getLogger(__name__)


def _digest(data: Any) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:32]


def listed(task: Any) -> Listed:
    data = task.data.model_dump(mode="json", exclude={"idx", "id", "name"})
    return Listed(task.data.idx, _digest(data), _digest(data.get("prompt")))


def selected(taskset: Any, selection: Selection, load: Load) -> list[Any]:
    if selection.stop is None and not taskset.bounded:
        raise Unfit(
            f"{load.split_field}: {load.taskset} never runs out of tasks. Give an end, as in [:1000]."
        )
    random.seed(0)  # every rank must list the same tasks, also if `load` draws them
    tasks = list(itertools.islice(taskset, selection.start, selection.stop))
    if not tasks:
        raise Unfit(
            f"{load.split_field}: {load.taskset} has no task from position {selection.start} on. Start "
            "earlier, or check its settings in spec.workflow.options."
        )
    if load.is_unconfined and any(task.NEEDS_CONTAINER or task.data.image for task in tasks):
        raise Unfit(f"spec.workflow.taskset.unconfined: tasks of {load.taskset} need a container. Remove it.")
    return tasks


def compared_digests(load: Load) -> frozenset[str] | None:
    if (selection := load.compared_with) is None:
        return None
    try:
        taskset = vf.load_taskset(declared_config(load, selection.split).taskset)
        return frozenset(listed(task).digest for task in selected(taskset, selection, load))
    except Exception as error:  # a benchmark's pod need not have the training data
        logger.warning("The tasks could not be compared with training's: %s", error)
        return None
