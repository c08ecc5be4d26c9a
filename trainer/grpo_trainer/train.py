"""Trains one rank of a run, from its spec to its last checkpoint."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer import grpo_setup, sft_setup
from grpo_trainer.hub.downloads import downloading_together
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.runtime import devices
from grpo_trainer.runtime.attempt import pinned_spec
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.storage import model_files
from grpo_trainer.storage.exports import Exporter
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
    devices.prepare(spec, pod.world_size)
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
