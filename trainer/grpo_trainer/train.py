"""Trains one rank of a run, from its spec to its last checkpoint."""

import logging
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer import backend, grpo_setup, model_files, sft_setup
from grpo_trainer.exports import Exporter
from grpo_trainer.journal import Journal
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.ranks import Ranks
from grpo_trainer.run_folder import RunFolder
from grpo_trainer.saving import Saver
from grpo_trainer.stopping import Stopper
from grpo_trainer.trl_adapter.config import trl_config
from grpo_trainer.trl_adapter.steps import MakeTrainer, Parts

logger = logging.getLogger(__name__)


def _set_up(pod: Pod, reporter: Reporter, tokenizer: Any) -> AbstractContextManager[MakeTrainer]:
    spec = pod.run.spec
    if isinstance(spec, SFTRunSpec):
        return sft_setup.set_up(pod, spec, reporter, tokenizer)
    assert isinstance(spec, GRPORunSpec)
    return grpo_setup.set_up(pod, spec, reporter, tokenizer)


def train(pod: Pod, reporter: Reporter) -> None:
    spec = pod.run.spec
    # The data comes before the weights, so that a wrong column is found in seconds.
    model_dir = model_files.fetch_description(spec.model)
    tokenizer = model_files.load_tokenizer(spec.model, model_dir)
    with _set_up(pod, reporter, tokenizer) as make_trainer:
        backend.prepare(spec, pod.world_size)
        config = trl_config(spec, pod.run.metadata.name, pod.run_dir)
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
            parts = Parts(spec, saver, reporter, ranks, Stopper(ranks, reporter), journal)
            trainer = make_trainer(model_dir, config, parts)
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
            finally:  # whatever has ended training, a save that is under way is worth finishing
                saver.wait()
    reporter.now("done")
    saver.record()
    ranks.wait()
    if dist.is_initialized():
        dist.destroy_process_group()
