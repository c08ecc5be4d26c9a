"""Sets up the trainer of a GRPORun: its prompts or tasks, its grader and its engine."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts, load_prompts
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.orchestrator.tasks import tasks_of
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.sampling.sidecar import SidecarEngine
from grpo_trainer.trl_adapter.episode_trainer import EpisodeTrainer
from grpo_trainer.trl_adapter.policy import PolicyTrainer
from grpo_trainer.trl_adapter.steps import MakeTrainer, Parts
from grpo_trainer.trl_adapter.trainer import RunTrainer

logger = logging.getLogger(__name__)

_MATHS_WORKERS_PER_GPU = 2


def _prompts(spec: GRPORunSpec, reporter: Reporter, tokenizer: Any) -> Prompts:
    prompts = load_prompts(spec, tokenizer)
    reporter.loaded(len(prompts.kept), prompts.dropped)
    logger.info(
        "%d prompts; %d dropped as too long, %d as empty", len(prompts.kept), prompts.too_long, prompts.empty
    )
    if prompts.bad.count:
        logger.warning("%d rows dropped, as they cannot be read. %s", prompts.bad.count, prompts.bad)
    return prompts


@contextmanager
def set_up(pod: Pod, spec: GRPORunSpec, reporter: Reporter, tokenizer: Any) -> Iterator[MakeTrainer]:
    prompts = _prompts(spec, reporter, tokenizer) if spec.dataset else None
    context = GradingContext(
        max_completion_tokens=spec.rollout.max_completion_tokens,
        sandbox_url=pod.sandbox_url,
        sandbox_token=pod.sandbox_token,
        workers=_MATHS_WORKERS_PER_GPU if spec.workers.gpus else 1,
        on_wait=reporter.waiting,
        on_progress=reporter.beat,
    )
    make: Callable[..., PolicyTrainer]

    def make_trainer(model_dir: Path, config: Any, parts: Parts) -> PolicyTrainer:
        trainer = make(model_dir, tokenizer, config, spec, parts)
        if pod.sidecar_port is not None:
            engine = SidecarEngine(
                spec,
                model=trainer.model,
                stop_token_ids=trainer.eos_token_ids,
                port=pod.sidecar_port,
                weights_dir=pod.weights_dir if pod.local_rank == 0 else None,
                ranks=parts.ranks,
                on_progress=parts.stopper.on_token,
            )
            trainer.sample_with(engine)
        return trainer

    with ExitStack() as stack:
        if spec.has_episodes:
            chat = Chat(tokenizer, spec.model.chat_template_args)
            tasks = stack.enter_context(tasks_of(spec, prompts, chat, context))
            make = partial(EpisodeTrainer, tasks=tasks, chat=chat)
        else:
            assert prompts
            make = partial(
                RunTrainer, prompts=prompts, grader=stack.enter_context(Grader(spec.rewards, context))
            )
        yield make_trainer
