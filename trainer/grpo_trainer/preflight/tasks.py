"""Plays a few tasks of the reward `end_state`: once untouched, and once with the reference solution."""

import asyncio
from dataclasses import dataclass

from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import EndState
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.data.tasks import Script, TaskRow, read_task
from grpo_trainer.preflight.data import sample
from grpo_trainer.preflight.verdicts import Level, passed, verdict, warning
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.sessions import BadImage
from grpo_trainer.workflows.end_state.chores import ending_of
from grpo_trainer.workflows.end_state.workspace import BrokenTask, Workspace

_TASKS_TRIED = 4


@dataclass(frozen=True)
class _Fault:
    reason: str
    message: str


async def _played(task: TaskRow, solution: Script | None, context: GradingContext) -> tuple[EndState, str]:
    """Returns the tests' verdict, and a sentence on the solution if that has failed."""
    workspace, remark = Workspace(task, context), ""
    if solution is None:
        async with workspace.open():
            pass
    elif (result := await workspace.play_solution(solution)) and result.exit_code != 0:
        remark = f"Its command failed: {ending_of(result.output):.150}. "
    assert workspace.end_state
    return workspace.end_state, remark


def _evidence(state: EndState) -> str:
    return f"{state.summary} The tests' output ends: {state.output.strip()[-200:]!r}."


async def _fault(task: TaskRow, context: GradingContext, *, has_network: bool) -> _Fault | None:
    try:
        untouched, _ = await _played(task, None, context)
        if untouched.reward >= 1:
            fix = "Give it tests that fail until the work is done."
            return _Fault("AlreadySolved", f"It passes before anything is done. {fix}")
        if task.solution is None:
            fix = "Fix them, or add a solution that shows that they can pass."
            message = f"Its tests give no verdict. {_evidence(untouched)} {fix}"
            return _Fault("NoVerdict", message) if untouched.value is None else None
        solved, remark = await _played(task, task.solution, context)
    except (BrokenTask, BadImage) as error:
        return _Fault("TaskBroken", f"{str(error).rstrip('.')}. Fix the task, or remove it.")
    if solved.reward >= 1:
        return None
    fix = "Fix the solution or the tests."
    if task.tests.session == "New":
        fix += " The tests get no guarded file, and nothing from outside the working folder."
    if not has_network:
        fix += " If either downloads anything, it needs pods with spec.sandbox.pods.network: Internet."
    return _Fault("SolutionFails", f"Its solution earns {solved.reward:g}. {remark}{_evidence(solved)} {fix}")


def check_tasks(
    spec: GRPORunSpec, prompts: Prompts, context: GradingContext, *, has_pods: bool
) -> tuple[list[Check], int | None]:
    """Returns the checks, and the position of a task that could be set up, if there is one."""
    assert spec.end_state
    tasks = {at: read_task(prompts.rows[at], spec.end_state) for at in sample(prompts.kept, _TASKS_TRIED)}
    has_default_image = spec.sandbox.pods is not None and spec.sandbox.pods.image is not None
    if not has_pods and (has_default_image or any(task.images for task in tasks.values())):
        message = "No task was played, since they need pods. The run's preflight on the cluster plays some."
        return [warning("tasks", "NotChecked", message)], None

    has_network = spec.sandbox.pods is not None and spec.sandbox.pods.network != "Loopback"

    async def play_all() -> list[_Fault | None]:
        return await asyncio.gather(
            *(_fault(task, context, has_network=has_network) for task in tasks.values())
        )

    found = dict(zip(tasks, asyncio.run(play_all()), strict=True))
    faults = {at: fault for at, fault in found.items() if fault}
    playable = next((at for at, fault in found.items() if not fault or fault.reason != "TaskBroken"), None)
    if not faults:
        solved = sum(task.solution is not None for task in tasks.values())
        message = f"{len(tasks)} tasks were played. None passes untouched, and {solved} pass with a solution."
        return [passed("tasks", message)], playable
    # Tests may hang, or write nothing, on code that is not yet fixed.
    is_hopeless = len(faults) == len(tasks) and all(each.reason != "NoVerdict" for each in faults.values())
    level: Level = "Error" if is_hopeless else "Warning"
    checks = [
        verdict("tasks", level, fault.reason, f"{prompts.rows.place(at)}: {fault.message}")
        for at, fault in sorted(faults.items())
    ]
    return checks, playable
