"""One source of a mixture, and the rules that it shares with a run that has only one."""

from typing import Any, ClassVar, Protocol

from pydantic import Field

from grpo_api.base import ApiModel, Rule
from grpo_api.environments import Environment
from grpo_api.episodes import Taskset, Workflow
from grpo_api.rewards import Reward
from grpo_api.tools import MAX_TOOLS, SESSION_TOOLS, Tool
from grpo_api.training import Dataset

MAX_SOURCES = 8
_GRADED_WORKFLOWS = ("single_turn", "multi_turn")
HAS_TASKSET = "(has({0}.workflow) && has({0}.workflow.taskset))"


class Tasks(Protocol):
    """The fields that say what is played and how it is graded. A GRPORun's spec has them, as has a source."""

    @property
    def dataset(self) -> Dataset | None: ...
    @property
    def rewards(self) -> list[Reward]: ...
    @property
    def environment(self) -> Environment | None: ...
    @property
    def workflow(self) -> Workflow | None: ...
    @property
    def tools(self) -> list[Tool] | None: ...


def taskset_of(tasks: Tasks) -> Taskset | None:
    return tasks.workflow.taskset if tasks.workflow else None


def _cel_label(reward: str) -> str:
    """The CEL for `Reward.label`, given the name of a variable that holds a reward."""
    function = f"{reward}.__function__"
    return (
        f"(has({reward}.alias) ? {reward}.alias"
        f" : has({function}) ? {function}.find('[A-Za-z0-9_]+$') : {reward}.name)"
    )


def _can_grade_end_state(tasks: Tasks) -> bool:
    """Whether it has the reward once, and something that works in a session."""
    is_own = tasks.workflow is not None and tasks.workflow.name == "custom"
    has_session = is_own or any(tool.name in SESSION_TOOLS for tool in tasks.tools or ())
    return has_session and sum(reward.name == "end_state" for reward in tasks.rewards) == 1


TASK_RULES: tuple[Rule[Any], ...] = (
    Rule[Tasks](
        cel=f"self.rewards.all(a, self.rewards.exists_one(b, {_cel_label('a')} == {_cel_label('b')}))",
        is_broken=lambda tasks: len({reward.label for reward in tasks.rewards}) < len(tasks.rewards),
        message="two rewards have the same name; tell them apart with alias",
        field="rewards",
    ),
    Rule[Tasks](
        cel=f"has(self.dataset) || has(self.environment) || {HAS_TASKSET.format('self')}",
        is_broken=lambda tasks: not (tasks.dataset or tasks.environment or taskset_of(tasks)),
        message="is required, unless the run plays an environment or a task set: a Hub id in name, or a file "
        "in path",
        field="dataset",
    ),
    Rule[Tasks](
        cel=f"!{HAS_TASKSET.format('self')} || !(has(self.dataset) || size(self.rewards) > 0)",
        is_broken=lambda tasks: bool(taskset_of(tasks) and (tasks.dataset or tasks.rewards)),
        message="a task set brings its own tasks and rewards; remove dataset and rewards",
        field="workflow",
    ),
    Rule[Tasks](
        cel="!has(self.environment) || !(has(self.dataset) || has(self.workflow) || size(self.rewards) > 0)",
        is_broken=lambda tasks: bool(
            tasks.environment and (tasks.dataset or tasks.workflow or tasks.rewards)
        ),
        message="an environment makes its own puzzles and rewards; remove dataset, rewards and workflow",
        field="environment",
    ),
    Rule[Tasks](
        cel=f"size(self.rewards) > 0 || has(self.environment)"
        f" || (has(self.workflow) && !(self.workflow.name in {list(_GRADED_WORKFLOWS)}))",
        is_broken=lambda tasks: (
            not (tasks.rewards or tasks.environment)
            and (tasks.workflow is None or tasks.workflow.name in _GRADED_WORKFLOWS)
        ),
        message="at least 1 is required, such as {name: accuracy}",
        field="rewards",
    ),
    Rule[Tasks](
        cel="size(self.rewards) == 0 || !has(self.workflow) || self.workflow.name != 'solver_judge'",
        is_broken=lambda tasks: bool(
            tasks.rewards and tasks.workflow and tasks.workflow.name == "solver_judge"
        ),
        message="solver_judge has the countdown reward built in; remove these",
        field="rewards",
    ),
    Rule[Tasks](
        cel="!has(self.tools) || !(has(self.workflow) || has(self.environment))",
        is_broken=lambda tasks: bool(tasks.tools and (tasks.workflow or tasks.environment)),
        message="a workflow or an environment brings its own tools, and can open a sandbox session; remove "
        "tools, or remove that",
        field="tools",
    ),
    Rule[Tasks](
        cel="!(has(self.workflow) || has(self.tools)) || self.rewards.all(r, r.name != 'length')",
        is_broken=lambda tasks: (
            bool(tasks.workflow or tasks.tools) and any(reward.name == "length" for reward in tasks.rewards)
        ),
        message="length compares the completions of a group, and an episode is graded alone; use cosine",
        field="rewards",
    ),
    Rule[Tasks](
        cel="self.rewards.all(r, r.name != 'end_state') || (self.rewards.exists_one(r, r.name == 'end_state')"
        f" && ((has(self.tools) && self.tools.exists(t, t.name in {list(SESSION_TOOLS)}))"
        " || (has(self.workflow) && self.workflow.name == 'custom')))",
        is_broken=lambda tasks: (
            any(reward.name == "end_state" for reward in tasks.rewards) and not _can_grade_end_state(tasks)
        ),
        message="end_state grades what an episode leaves in its session; name it once, with the tool shell "
        "or python, or with a workflow of your own",
        field="rewards",
    ),
)


class MixtureSource(ApiModel):
    """A data set with its rewards and tools, a workflow with its data set, or an environment."""

    name: str = Field(
        max_length=32,
        pattern=r"^[a-z0-9][a-z0-9_-]*$",
        examples=["maths", "code-2"],
        description="Its name in metrics, samples, findings and checks.",
    )
    weight: float = Field(
        1.0, gt=0, le=10**6, description="Its share of the prompts is this, over the sum of all weights."
    )
    dataset: Dataset | None = Field(None, description="The prompts, and the columns that rewards read.")
    rewards: list[Reward] = Field([], max_length=16, description="Rewards, summed by weight.")
    environment: Environment | None = Field(
        None, description="Instead of `dataset` and `rewards`: text environments to play, turn by turn."
    )
    workflow: Workflow | None = Field(None, description="What works on each row, in place of one completion.")
    tools: list[Tool] | None = Field(
        None,
        min_length=1,
        max_length=MAX_TOOLS,
        description="What the model may call while it works on a row. Its last reply is graded.",
    )
    max_completion_tokens: int | None = Field(
        None,
        ge=1,
        le=2**20,
        description="Its longest completion. The default and the most is rollout.maxCompletionTokens.",
    )

    rules: ClassVar = TASK_RULES
