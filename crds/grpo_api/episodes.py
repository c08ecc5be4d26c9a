"""Workflows, and how the episodes of a workflow or an environment are played and become advantages."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from grpo_api.base import IDENTIFIER, ApiModel, Importable, Json, ObjectName, PathText, Rule
from grpo_api.modes import Mode

RewardedEnding = Literal["Done", "MaxTurns", "MaxActions", "PromptTooLong", "ReplyTooLong"]
Ending = Literal[RewardedEnding, "TimedOut", "Error"]

# Keys of `trainerArgs` that work only on the batches or the generation of single answers.
NOT_FOR_EPISODES = (
    "generation_kwargs",
    "multi_objective_aggregation",
    "pad_to_multiple_of",
    "steps_per_generation",
    "top_entropy_quantile",
    "use_adaptive_entropy",
    "vllm_structured_outputs_regex",
)


VERIFIERS_PYTHON = "GRPO_VERIFIERS_PYTHON"
TASKSET_SPLIT = r"([A-Za-z0-9_.-]*)(\[([0-9]{0,9}):([0-9]{0,9})\])?"


class Taskset(ApiModel):
    """A task set of the `verifiers` library (v1), which brings its own tasks, tools and rewards."""

    id: str = Field(
        max_length=128,
        pattern=r"^[A-Za-z0-9_][A-Za-z0-9_./@-]*$",
        examples=["gsm8k", "my-tasks"],
        description="Its package, or a module in the workflow's ConfigMap.",
    )
    split: str | None = Field(
        None,
        min_length=1,
        max_length=256,
        pattern=f"^{TASKSET_SPLIT}$",
        examples=["train", "[100:]", "train[:1000]"],
        description="The tasks to train on: a value for its setting `split`, a range of positions, or both.",
    )
    max_prompt_tokens: int = Field(
        4096, ge=1, le=2**20, description="Longest prompt of any turn. A conversation ends there."
    )
    python: PathText | None = Field(
        None, description=f"The Python that has it and `verifiers`. Default: that in {VERIFIERS_PYTHON}."
    )
    pass_env: list[Annotated[str, Field(max_length=256, pattern=f"^{IDENTIFIER}$")]] = Field(
        [], max_length=32, description="Variables of the trainer that it gets too, such as a judge's key."
    )
    unconfined: bool = Field(
        False,
        description="Run its commands, the model's among them, in the trainer's pod and not in a sandbox "
        "session. They can then read the run's secrets and change its files.",
    )


class Workflow(ApiModel):
    """A function that works on each row of the data set, and calls the model as often as it likes."""

    name: Literal["single_turn", "multi_turn", "solver_judge", "custom", "verifiers"] = Field(
        description="single_turn: one graded answer. multi_turn: further tries after a wrong one. "
        "solver_judge: answers to a countdown problem, and a choice among them. custom: your own. "
        "verifiers: a task set of that library, in place of the data set."
    )
    max_turns: int | None = Field(None, ge=1, le=1000, description="multi_turn: tries. Default 3.")
    feedback: str | None = Field(
        None, min_length=1, max_length=16384, description="multi_turn: the message after a wrong answer."
    )
    solvers: int | None = Field(None, ge=1, le=64, description="solver_judge: answers to judge. Default 2.")
    success_reward: float = Field(
        1.0, description="An episode is a success if its last trajectory earns this much or more."
    )
    function: Importable | None = Field(None, description="custom: an async function, as `module:attribute`.")
    taskset: Taskset | None = Field(None, description="verifiers: the task set.")
    options: Json | None = Field(
        None,
        description="custom: keywords for that function. verifiers: that library's settings under `env`, "
        "such as `{agent: {max_turns: 4}}`.",
    )
    config_map: ObjectName | None = Field(
        None, description="custom, verifiers: a ConfigMap whose files are put on the Python path."
    )
    concurrency: Literal["Threads", "SharedLoop"] | None = Field(
        None,
        description="Threads: each episode has a thread, and may block. SharedLoop: the episodes of a rank "
        "share an event loop, which takes less memory, and must not block. Default: Threads for a custom "
        "workflow, and SharedLoop for the others.",
    )

    rules: ClassVar = (
        Rule["Workflow"](
            cel="self.name == 'multi_turn' || !(has(self.maxTurns) || has(self.feedback))",
            is_broken=lambda workflow: (
                workflow.name != "multi_turn" and bool(workflow.max_turns or workflow.feedback)
            ),
            message="maxTurns and feedback belong to multi_turn; remove them",
            field="name",
        ),
        Rule["Workflow"](
            cel="self.name == 'solver_judge' || !has(self.solvers)",
            is_broken=lambda workflow: workflow.name != "solver_judge" and workflow.solvers is not None,
            message="solvers belongs to solver_judge; remove it",
            field="solvers",
        ),
        Rule["Workflow"](
            cel="self.name == 'custom' || (!has(self.__function__)"
            " && (self.name == 'verifiers' || !(has(self.options) || has(self.configMap))))",
            is_broken=lambda workflow: (
                workflow.function is not None
                if workflow.name == "verifiers"
                else workflow.name != "custom"
                and (workflow.function, workflow.options, workflow.config_map) != (None, None, None)
            ),
            message="function, options and configMap belong to a custom workflow, and the last two also to "
            "verifiers; remove them, or set name to custom",
            field="name",
        ),
        Rule["Workflow"](
            cel="self.name != 'custom' || has(self.__function__)",
            is_broken=lambda workflow: workflow.name == "custom" and workflow.function is None,
            message="a custom workflow needs function, as module:attribute",
            field="function",
        ),
        Rule["Workflow"](
            cel="(self.name == 'verifiers') == has(self.taskset)",
            is_broken=lambda workflow: (workflow.name == "verifiers") != (workflow.taskset is not None),
            message="the workflow verifiers needs this, as in {id: gsm8k}, and no other takes it",
            field="taskset",
        ),
    )


class Advantages(ApiModel):
    """How rewards become advantages."""

    credit: Literal["Trajectory", "PerStep", "Broadcast"] = Field(
        "Trajectory",
        description="Trajectory: the sum of its rewards is compared, and its steps are one sequence. "
        "PerStep: each step's return is compared with those of the same step. Broadcast: as Trajectory, "
        "but each step is a sequence of its own.",
    )
    over: Literal["Group", "Tag", "Batch"] = Field(
        "Group",
        description="Whose rewards are compared: those of one task, of one environment, or all. Roles are "
        "never compared with each other.",
    )
    method: Literal["MeanStd", "Mean", "AsymClip", "Identity"] = Field(
        "MeanStd",
        description="Mean subtracts the mean. MeanStd then divides by the standard deviation, and AsymClip "
        "then clamps to between -1 and 3. Identity takes the rewards as they are.",
    )
    discount: float = Field(
        0.0, ge=0, le=1, description="PerStep: each later reward counts, times this for each step between."
    )
    bonus: float = Field(
        0.0, ge=0, le=1000, description="PerStep: this much of the rise from the step before is added."
    )
    divide_by_steps: bool = Field(False, description="Broadcast: divide by the trajectory's steps.")

    rules: ClassVar = (
        Rule["Advantages"](
            cel="self.credit == 'PerStep' || (self.discount == 0.0 && self.bonus == 0.0)",
            is_broken=lambda advantages: (
                advantages.credit != "PerStep" and bool(advantages.discount or advantages.bonus)
            ),
            message="discount and bonus change the rewards of steps; set credit to PerStep, or remove them",
            field="credit",
        ),
        Rule["Advantages"](
            cel="self.credit == 'Broadcast' || !self.divideBySteps",
            is_broken=lambda advantages: advantages.credit != "Broadcast" and advantages.divide_by_steps,
            message="belongs to Broadcast; set credit to Broadcast, or remove this",
            field="divideBySteps",
        ),
    )
    modes: ClassVar = (
        Mode(
            "over",
            "a method that compares rewards",
            "self.method != 'Identity'",
            lambda advantages: advantages.method != "Identity",
        ),
    )


class GroupFilter(ApiModel):
    """Trains on only some groups of each batch."""

    share: float = Field(0.25, gt=0, le=1, description="Share of the groups that is kept; at least one is.")
    by: Literal["RewardStd", "RewardMean", "EntropyStd", "EntropyMean"] = Field(
        "RewardStd", description="What ranks a group. Rewards are the raw ones."
    )
    keep: Literal["Largest", "Smallest"] = Field("Largest", description="Which end of the ranking is kept.")


class Episodes(ApiModel):
    """The batches of an environment or a workflow."""

    groups: int = Field(
        8, ge=1, le=65536, description="Tasks in a batch. Each is played algorithm.generations times."
    )
    updates: int = Field(
        1, ge=1, le=1024, description="Optimiser steps that share out a batch's sequences, in each iteration."
    )
    advantages: Advantages = Field(Advantages(), description="How rewards become advantages.")
    filter: GroupFilter | None = Field(None, description="Train on only some groups of each batch.")
    mask_endings: list[RewardedEnding] = Field(
        [], max_length=5, description="Episodes that end so count in their group, but are not trained on."
    )
    max_concurrent: int = Field(128, ge=1, le=8192, description="Episodes that each rank plays at once.")
    timeout_seconds: int = Field(3600, ge=1, le=86400, description="Longest time for one try of an episode.")
    tries: int = Field(
        3,
        ge=1,
        le=16,
        description="Tries of an episode that raises or meets an outage, each with the same replies.",
    )
    keep_traces: int = Field(
        100, ge=0, le=10**6, description="Newest batches whose episodes stay on the volume."
    )
