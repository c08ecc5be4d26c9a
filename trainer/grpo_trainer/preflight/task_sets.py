"""Loads a run's task set as training will, and plays one of its tasks."""

from typing import Any

from grpo_api.benchmarks import Benchmark
from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.script import ANSWER, play_scripted
from grpo_trainer.preflight.verdicts import error, passed, warning
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.workflows.task_sets.playing import task_set_player


def _verdict(episode: Episode, found: str) -> Check:
    if episode.blame == "service":
        return error("episodes", "Outage", f"{found} A service that it needs is down: {episode.error}")
    if episode.ending == "PromptTooLong" and not episode.steps:
        return warning("episodes", "PromptTooLong", f"{found} {episode.task}: {episode.error} Raise that.")
    if episode.blame == "task":
        return error("episodes", "TaskFailed", f"{found} {episode.task} cannot be played: {episode.error}")
    if episode.error:
        said = f"With the reply {ANSWER!r}, {episode.task} failed: {episode.error}"
        return warning("episodes", "RewardFailed", f"{found} {said} Such an episode counts as wrong.")
    turns = f"{len(episode.steps)} turn{'' if len(episode.steps) == 1 else 's'}"
    return passed("episodes", f"{found} A scripted episode of {turns} earned {episode.reward:g}.")


def check_task_set(spec: GRPORunSpec, tokenizer: Any, context: GradingContext) -> tuple[int, Check]:
    """Also gives the number of its tasks."""
    assert spec.taskset
    chat = Chat(tokenizer, spec.model.chat_template_args)
    with task_set_player(spec, chat, context) as player:
        count = len(player.loaded.tasks)
        found = f"The task set {spec.taskset.id} has {count:,} tasks."
        if spec.uses_sessions and not context.sandbox_url:
            return count, warning(
                "episodes", "NotChecked", f"{found} None was played, as no sandbox is here."
            )
        return count, _verdict(play_scripted(player.job(0), (), tokenizer, chat), found)


def check_held_out_tasks(benchmark: Benchmark, spec: GRPORunSpec, tokenizer: Any) -> Check:
    with task_set_player(spec, Chat(tokenizer, None), GradingContext(1), benchmark) as player:
        tasks, of_training = player.loaded.tasks[: benchmark.limit], player.loaded.compared_digests or ()
    if seen := sum(task.digest in of_training for task in tasks):
        fix = "Its score is then not that of unseen tasks. Give it and spec.workflow.taskset separate splits."
        found = f"{seen:,} of its {len(tasks):,} tasks are in training"
        return warning("benchmarks", "ProblemsInTraining", f"{benchmark.label}: {found}. {fix}")
    return passed("benchmarks", f"{benchmark.label}: {len(tasks):,} tasks can be used.")
