"""Works out a worker's command and environment, and what it is told to load."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from grpo_api.episodes import TASKSET_SPLIT, VERIFIERS_PYTHON, Taskset
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.runtime.pod import code_path
from grpo_trainer.workflows.task_sets.protocol import Selection

_START = Path(__file__).parent / "worker/start.py"
_HARMLESS = re.compile(
    "HOME|USER|TMPDIR|TZ|LANG|LC_.*|LD_LIBRARY_PATH|XDG_CACHE_HOME|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
    "|HF_(HOME|ENDPOINT|.*_CACHE|.*_OFFLINE|HUB_.*_TIMEOUT|HUB_DISABLE_XET)|(?i:(https?|no)_proxy)"
)
_FIXED = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONHASHSEED": "0",  # every rank must list the same tasks, also if they come from a set
    "PYTHONUNBUFFERED": "1",
}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]


def selection_of(split: str | None, field: str) -> Selection:
    if (match := re.fullmatch(TASKSET_SPLIT, split or "")) is None:
        raise RunFailure(
            "InvalidSpec",
            f"{field}: {split!r} names no tasks of a task set. Write a split, positions or both, as in "
            "test, [:100] or train[100:].",
        )
    name, _, start, stop = match.groups()
    return Selection(name or None, int(start or 0), int(stop) if stop else None)


def _python(taskset: Taskset, trainers: Mapping[str, str]) -> Path:
    named = taskset.python or trainers.get(VERIFIERS_PYTHON)
    if found := named and shutil.which(named, path=trainers.get("PATH")):
        return Path(found).absolute()  # not resolved, since a link is what makes it a virtual environment's
    cause = f"there is no program {named}" if named else f"neither this nor {VERIFIERS_PYTHON} is set"
    raise RunFailure(
        "InvalidSpec",
        f"spec.workflow.taskset.python: {cause}. Install images/verifiers-requirements.txt and the task set "
        "in a virtual environment, and give the path of its Python.",
    )


def launch_of(taskset: Taskset, trainers: Mapping[str, str]) -> Launch:
    """Of the trainer's variables, the worker gets those in `passEnv`, and a few that hold no secret."""
    python = _python(taskset, trainers)
    if missing := [name for name in taskset.pass_env if name not in trainers]:
        raise RunFailure(
            "InvalidSpec",
            f"spec.workflow.taskset.passEnv: {missing[0]} is not set. Add it to spec.workers.env.",
        )
    # An address may have a password in it.
    env = {name: value for name, value in trainers.items() if _HARMLESS.fullmatch(name) and "@" not in value}
    env |= _FIXED | {"PATH": os.pathsep.join([str(python.parent), trainers.get("PATH", os.defpath)])}
    if "HF_TOKEN" not in taskset.pass_env:
        env["HF_HUB_DISABLE_IMPLICIT_TOKEN"] = "1"  # that of a login on this machine
    env |= {name: trainers[name] for name in taskset.pass_env}
    direct = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1")))
    # Tool servers start in other folders.
    folders = [str(Path(each).absolute()) for each in code_path(trainers)]
    path = os.pathsep.join(filter(None, (*folders, env.get("PYTHONPATH"))))
    env |= {"no_proxy": direct, "NO_PROXY": direct, "PYTHONPATH": path}
    return Launch([str(python), "-P", str(_START)], env)
