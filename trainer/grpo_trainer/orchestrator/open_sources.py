"""Reads the data of a run's sources, and starts their graders, environments and workflows."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from grpo_api.sources import SourceSpec, sources_of
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.prompts import Prompts, load_prompts
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.services import Services
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.orchestrator.answer_source import AnswerSource
from grpo_trainer.orchestrator.episode_source import EpisodeSource
from grpo_trainer.orchestrator.source import Source, naming_errors
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks

logger = logging.getLogger(__name__)

_MATHS_WORKERS_PER_GPU = 2


def _read_prompts(source: SourceSpec, tokenizer: Any) -> Prompts:
    prompts, prefix = load_prompts(source.spec, tokenizer), f"{source.name}: " if source.name else ""
    counts = len(prompts.kept), prompts.too_long, prompts.empty
    logger.info("%s%d prompts; %d dropped as too long, %d as empty", prefix, *counts)
    if prompts.bad.count:
        logger.warning(
            "%s%d rows dropped, as they cannot be read. %s", prefix, prompts.bad.count, prompts.bad
        )
    return prompts


def _environment(source: SourceSpec, chat: Chat, services: Services) -> Source:
    environment, limit = source.spec.environment, source.spec.rollout.max_completion_tokens
    assert environment
    try_out(environment, chat, "spec.environment", services)
    return EpisodeSource(source, None, lambda puzzle: puzzle_job(environment, puzzle, chat, limit, services))


def _workflow(
    source: SourceSpec, prompts: Prompts, chat: Chat, context: GradingContext, stack: ExitStack
) -> Source:
    from grpo_trainer.workflows.playing import player_of  # OpenAI's client takes a second to import

    player = stack.enter_context(player_of(source.spec, chat, context, source.spec.data.system_prompt))
    return EpisodeSource(
        source,
        len(prompts.kept),
        lambda task: player.job(prompts, prompts.kept[task]),
        player.services.take_tallies,
    )


def _task_set(
    source: SourceSpec, chat: Chat, context: GradingContext, ranks: Ranks, stack: ExitStack
) -> Source:
    from grpo_trainer.workflows.task_sets.playing import OTHER_TASKS, prompts_digest, task_set_player

    player = stack.enter_context(task_set_player(source.spec, chat, context))
    if len(set(ranks.gather([prompts_digest(player.loaded)]))) > 1:
        raise RunFailure("InvalidSpec", f"spec.workflow.taskset.id: the task set {OTHER_TASKS}")
    logger.info("%s%d tasks", f"{source.name}: " if source.name else "", len(player.loaded.tasks))
    return EpisodeSource(source, len(player.loaded.tasks), player.job)


def open_sources(
    pod: Pod, spec: GRPORunSpec, tokenizer: Any, reporter: Reporter, ranks: Ranks, stack: ExitStack
) -> list[Source]:
    """They stay open as long as `stack`."""
    shared = GradingContext(
        max_completion_tokens=spec.rollout.max_completion_tokens,
        sandbox_url=pod.sandbox_url,
        sandbox_token=pod.sandbox_token,
        workers=_MATHS_WORKERS_PER_GPU if spec.workers.gpus else 1,
        on_wait=lambda reason: reporter.waiting(reason, lacks="Grader"),
        on_progress=reporter.heartbeat("rewards"),
        service_keys=pod.service_keys,
    )
    services = stack.enter_context(Services(shared))
    all_kept = all_dropped = 0

    def note_loaded(kept: int, dropped: int) -> None:
        nonlocal all_kept, all_dropped
        all_kept, all_dropped = all_kept + kept, all_dropped + dropped
        reporter.loaded(all_kept, all_dropped)

    def opened(source: SourceSpec) -> Source:
        own = source.spec
        if own.environment:
            return _environment(source, Chat(tokenizer, own.model.chat_template_args), services)
        context = replace(shared, max_completion_tokens=own.rollout.max_completion_tokens)
        if own.taskset:
            tasks = _task_set(source, Chat(tokenizer, own.model.chat_template_args), context, ranks, stack)
            note_loaded(tasks.size or 0, 0)
            return tasks
        prompts = _read_prompts(source, tokenizer)
        note_loaded(len(prompts.kept), prompts.dropped)
        if own.plays_rows:
            return _workflow(source, prompts, Chat(tokenizer, own.model.chat_template_args), context, stack)
        grader = stack.enter_context(Grader(own.rewards, context))
        return AnswerSource(source, prompts, tokenizer, grader, ranks)

    sources = []
    for source in sources_of(spec):
        with naming_errors(source):
            sources.append(opened(source))
    return sources
