"""Trains one rank of a run, from its spec to its last checkpoint."""

from contextlib import AbstractContextManager
from typing import Any

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer import backend, grpo_setup, model_files, sft_setup
from grpo_trainer.exports import Exporter
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.trl_adapter.config import trl_config
from grpo_trainer.trl_adapter.steps import MakeTrainer, Parts


def _set_up(pod: Pod, reporter: Reporter, tokenizer: Any) -> AbstractContextManager[MakeTrainer]:
    spec = pod.run.spec
    if isinstance(spec, SFTRunSpec):
        return sft_setup.set_up(pod, spec, reporter, tokenizer)
    assert isinstance(spec, GRPORunSpec)
    return grpo_setup.set_up(pod, spec, reporter, tokenizer)


def train(pod: Pod, reporter: Reporter) -> None:
    spec = pod.run.spec
    assert isinstance(spec, LanguageRunSpec)
    # The data comes before the weights, so that a wrong column is found in seconds.
    model_dir = model_files.fetch_description(spec.model)
    tokenizer = model_files.load_tokenizer(spec.model, model_dir)
    with _set_up(pod, reporter, tokenizer) as make_trainer:
        backend.prepare(spec, pod.world_size)
        config = trl_config(spec, pod.run.metadata.name, pod.run_dir)
        parts = Parts.take_over(pod, spec, reporter, Exporter(spec, model_dir, tokenizer))
        if parts.has_steps_left:
            model_files.fetch_weights(spec.model, model_dir)
            parts.ranks.wait()
            trainer, checkpoint = make_trainer(model_dir, config, parts), parts.saver.resume_from
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
            finally:  # whatever has ended training, a save that is under way is worth finishing
                parts.saver.wait()
    parts.end()
