"""Trains one rank of a GRPORun, from its spec to its last checkpoint."""

import logging
from pathlib import Path
from typing import Any

import torch.distributed as dist

from grpo_trainer import backend, model_files
from grpo_trainer.engines.sidecar import SidecarEngine
from grpo_trainer.exports import Exporter
from grpo_trainer.grading import StepGrader
from grpo_trainer.journal import Journal
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.prompts import select_prompts
from grpo_trainer.ranks import Ranks
from grpo_trainer.rewards.grader import Grader, GradingContext
from grpo_trainer.rows import load_rows
from grpo_trainer.run_folder import RunFolder
from grpo_trainer.saving import Saver
from grpo_trainer.stopping import Stopper
from grpo_trainer.trl_adapter.config import grpo_config
from grpo_trainer.trl_adapter.steps import Parts
from grpo_trainer.trl_adapter.trainer import RunTrainer

logger = logging.getLogger(__name__)

_MATHS_WORKERS_PER_GPU = 2


def train(pod: Pod, reporter: Reporter) -> None:
    spec = pod.run.spec
    # The data comes before the weights, so that a wrong column is found in seconds.
    model_dir = model_files.fetch_description(spec.model)
    tokenizer = model_files.load_tokenizer(spec.model, model_dir)
    prompts = select_prompts(load_rows(spec.dataset), spec, tokenizer)
    reporter.loaded(len(prompts.kept), prompts.too_long + prompts.empty)
    logger.info(
        "%d prompts; %d dropped as too long, %d as empty", len(prompts.kept), prompts.too_long, prompts.empty
    )
    context = GradingContext(
        max_completion_tokens=spec.rollout.max_completion_tokens,
        sandbox_url=pod.sandbox_url,
        sandbox_token=pod.sandbox_token,
        workers=_MATHS_WORKERS_PER_GPU if spec.workers.gpus else 1,
        on_wait=reporter.waiting,
        on_progress=reporter.beat,
    )
    with Grader(spec.rewards, context) as grader:
        backend.prepare(spec, pod.world_size)
        config = grpo_config(spec, pod.run.metadata.name, pod.run_dir)
        ranks = Ranks()
        folder, exporter = RunFolder(pod.run_dir, pod.attempt, spec), Exporter(spec, model_dir, tokenizer)
        saver = Saver(pod, folder, exporter, reporter, ranks)
        checkpoint = saver.resume_from
        step = checkpoint.step if checkpoint else 0
        journal = Journal(pod.run, folder, reporter, resumed_step=step) if ranks.rank == 0 else None
        if checkpoint:
            logger.info("Resuming after step %d", step)
            reporter.started(step, checkpoint.total_steps)
        if checkpoint is None or checkpoint.is_foreign or step < checkpoint.total_steps:
            model_files.fetch_weights(spec.model, model_dir)
            ranks.wait()
            step_grader = StepGrader(grader, prompts, tokenizer, ranks)
            parts = Parts(
                spec, prompts, step_grader, saver, reporter, ranks, Stopper(ranks, reporter), journal
            )
            trainer = _trainer(pod, model_dir, tokenizer, config, parts)
            trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
    reporter.now("done")
    saver.record()
    ranks.wait()
    if dist.is_initialized():
        dist.destroy_process_group()


def _trainer(pod: Pod, model_dir: Path, tokenizer: Any, config: Any, parts: Parts) -> RunTrainer:
    trainer = RunTrainer(model_dir, tokenizer, config, parts)
    if pod.sidecar_port is not None:
        engine = SidecarEngine(
            parts.spec,
            model=trainer.model,
            stop_token_ids=trainer.eos_token_ids,
            port=pod.sidecar_port,
            weights_dir=pod.weights_dir if pod.local_rank == 0 else None,
            ranks=parts.ranks,
            on_progress=parts.stopper.on_token,
        )
        trainer.sample_with(engine)
    return trainer
