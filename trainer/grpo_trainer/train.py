"""Trains one rank of a run, from its spec to its last checkpoint."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer import backend, grpo_setup, model_files, sft_setup
from grpo_trainer.attempt import pinned_spec
from grpo_trainer.exports import Exporter
from grpo_trainer.hub_downloads import downloading_together
from grpo_trainer.hub_outages import hub_outages
from grpo_trainer.pod import Pod
from grpo_trainer.progress import Reporter
from grpo_trainer.ranks import Ranks
from grpo_trainer.trl_adapter.config import trl_config
from grpo_trainer.trl_adapter.steps import MakeTrainer, Parts


def _set_up(
    pod: Pod, spec: LanguageRunSpec, reporter: Reporter, tokenizer: Any
) -> AbstractContextManager[MakeTrainer]:
    if isinstance(spec, SFTRunSpec):
        return sft_setup.set_up(pod, spec, reporter, tokenizer)
    assert isinstance(spec, GRPORunSpec)
    return grpo_setup.set_up(pod, spec, reporter, tokenizer)


@contextmanager
def _without_sharding(config: Any) -> Iterator[None]:
    """Once TRL's config exists, ZeRO-3 would also shard a model that a user's workflow loads for itself."""
    unset_hf_deepspeed_config()
    yield
    if config.deepspeed:
        set_hf_deepspeed_config(config.hf_deepspeed_config)


def train(pod: Pod, reporter: Reporter) -> None:
    spec = pod.run.spec
    assert isinstance(spec, LanguageRunSpec)
    backend.prepare(spec, pod.world_size)
    config = trl_config(spec, pod.run.metadata.name, pod.run_dir)
    ranks, subject = Ranks(), f"the model {spec.model.label}"
    spec = pinned_spec(pod, spec, ranks)
    reporter.pinned(spec.model.revision)
    with ExitStack() as stack:
        # The data comes before the weights, so that a wrong column is found in seconds.
        with downloading_together(ranks), _without_sharding(config):
            with hub_outages(subject):
                model_dir = model_files.fetch_description(spec.model)
            tokenizer = model_files.load_tokenizer(spec.model, model_dir)
            make_trainer = stack.enter_context(_set_up(pod, spec, reporter, tokenizer))
        parts = Parts.take_over(pod, spec, reporter, Exporter(spec, model_dir, tokenizer))
        if parts.has_steps_left:
            with downloading_together(ranks), hub_outages(subject):
                model_files.fetch_weights(spec.model, model_dir)
            parts.ranks.wait()
            trainer, checkpoint = make_trainer(model_dir, config, parts), parts.saver.resume_from
            try:
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint.path))
            finally:  # whatever has ended training, a save that is under way is worth finishing
                parts.saver.wait()
    parts.end()
