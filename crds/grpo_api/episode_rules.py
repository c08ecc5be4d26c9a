"""The rules that tie a GRPORun's data, rewards, environment and workflow to the rest of its spec."""

from typing import TYPE_CHECKING

from grpo_api.base import Rule
from grpo_api.episodes import NOT_FOR_EPISODES

if TYPE_CHECKING:
    from grpo_api.spec import GRPORunSpec

PLAYS = "(has(self.environment) || has(self.workflow))"
_GRADED = ("single_turn", "multi_turn")

RULES = (
    Rule(
        "has(self.dataset) || has(self.environment)",
        "is required, unless the run plays an environment: a Hub id in name, or a file in path",
        ".dataset",
    ),
    Rule(
        "!has(self.environment) || !(has(self.dataset) || has(self.workflow) || size(self.rewards) > 0)",
        "an environment makes its own puzzles and rewards; remove dataset, rewards and workflow",
        ".environment",
    ),
    Rule(
        f"size(self.rewards) > 0 || has(self.environment)"
        f" || (has(self.workflow) && !(self.workflow.name in {list(_GRADED)}))",
        "at least 1 is required, such as {name: accuracy}",
        ".rewards",
    ),
    Rule(
        "size(self.rewards) == 0 || !has(self.workflow) || self.workflow.name != 'solver_judge'",
        "solver_judge has the countdown reward built in; remove these",
        ".rewards",
    ),
    Rule(
        "!has(self.workflow) || self.rewards.all(r, r.name != 'length')",
        "length compares the completions of a group, and an episode is graded alone; use cosine",
        ".rewards",
    ),
    Rule(
        "!has(self.environment) || has(self.training.maxSteps)",
        "an environment never runs out of puzzles, so the run needs this to end",
        ".training.maxSteps",
    ),
    Rule(
        f"{PLAYS} || !has(self.algorithm.dynamicSampling)"
        " || self.algorithm.dynamicSampling.needs == 'UnequalRewards'",
        "only the episodes of an environment or a workflow succeed or fail; remove needs",
        ".algorithm.dynamicSampling",
    ),
    Rule(
        f"!{PLAYS} || self.training.gradientAccumulationSteps == 1",
        "an update takes all its sequences, however many; size it with episodes.groups and episodes.updates",
        ".training.gradientAccumulationSteps",
    ),
    Rule(
        f"!{PLAYS} || self.algorithm.scaleRewards == 'group'",
        "episodes are scaled as episodes.advantages says; remove this",
        ".algorithm.scaleRewards",
    ),
    Rule(
        f"!{PLAYS} || !({' || '.join(f'has(self.trainerArgs.{name})' for name in NOT_FOR_EPISODES)})",
        f"episodes take none of {', '.join(NOT_FOR_EPISODES)}; remove them",
        ".trainerArgs",
    ),
    Rule(
        f"!{PLAYS} || !has(self.rollout.engine) || self.rollout.engine != 'Colocated'"
        " || self.rollout.tensorParallel == 1",
        "ranks that share a Colocated vLLM cannot play episodes at their own pace; use the Sidecar engine",
        ".rollout.tensorParallel",
    ),
    Rule(
        "self.benchmarks.all(b, b.name != 'environment' || has(b.environment) || has(self.environment))",
        "the run has no environment, so the benchmark needs one of its own",
        ".benchmarks",
    ),
    Rule(
        "self.benchmarks.all(b, b.name != 'workflow'"
        " || (has(self.workflow) && (!has(b.split) || (has(self.dataset) && has(self.dataset.name)))))",
        "the benchmark workflow needs spec.workflow, and its split needs a data set on the Hub",
        ".benchmarks",
    ),
)


def verdicts(spec: "GRPORunSpec") -> tuple[bool, ...]:
    """One for each of RULES; true if it is broken."""
    environment, workflow, plays = spec.environment, spec.workflow, spec.has_episodes
    flow, dynamic = workflow and workflow.name, spec.algorithm.dynamic_sampling
    is_on_hub = bool(spec.dataset and spec.dataset.name)
    return (
        not (spec.dataset or environment),
        bool(environment and (spec.dataset or workflow or spec.rewards)),
        not (spec.rewards or environment) and flow in (None, *_GRADED),
        bool(spec.rewards) and flow == "solver_judge",
        bool(workflow) and any(reward.name == "length" for reward in spec.rewards),
        bool(environment) and spec.training.max_steps is None,
        not plays and dynamic is not None and dynamic.needs != "UnequalRewards",
        plays and spec.training.gradient_accumulation_steps != 1,
        plays and spec.algorithm.scale_rewards != "group",
        plays and any(getattr(spec.trainer_args, name) is not None for name in NOT_FOR_EPISODES),
        plays and spec.engine == "Colocated" and spec.rollout.tensor_parallel > 1,
        any(b.name == "environment" and not (b.environment or environment) for b in spec.benchmarks),
        any(b.name == "workflow" and not (workflow and (is_on_hub or not b.split)) for b in spec.benchmarks),
    )
