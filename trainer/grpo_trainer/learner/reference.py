"""The model that a KL term keeps the policy near."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl.models.utils import prepare_deepspeed

from grpo_trainer.learner.loss_config import LossConfig
from grpo_trainer.learner.network import Network
from grpo_trainer.learner.reference_weights import restore_reference, save_reference
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.shards import own_part


class Reference:
    """With no `model` of its own, it is the policy with its adapters off. Every rank makes each call."""

    def __init__(
        self, network: Network, model: Any | None, config: LossConfig, checkpoint: Checkpoint | None
    ) -> None:
        self._network, self._model, self._config = network, model, config
        if model is None:
            return
        accelerator = network.accelerator
        if network.fsdp:
            # Only one that is moved in small steps needs float32.
            network.fsdp.shard(model, stored_as=None if config.sync_ref_model else network.fsdp.dtype)
            self._wrapped = model
        elif network.uses_deepspeed:
            self._wrapped = prepare_deepspeed(model, accelerator)
        else:
            self._wrapped = accelerator.prepare_model(model, evaluation_mode=True)
        if config.sync_ref_model and checkpoint:
            restore_reference(model, checkpoint, network.ranks.rank)
            network.ranks.wait()  # as after the policy's files

    @contextmanager
    def in_use(self) -> Iterator[Any]:
        """Gives the model for passes to go through."""
        if self._model is not None:
            yield self._wrapped
        else:
            with self._network.model.disable_adapter():
                yield self._network.wrapped

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """Moves it towards the policy, if `sync_ref_model` asks for that after this step."""
        if not self._config.sync_ref_model or step % self._config.ref_model_sync_steps:
            return
        assert self._model is not None
        share = self._config.ref_model_mixup_alpha
        for pair in zip(self._model.parameters(), self._network.model.parameters(), strict=True):
            if hasattr(pair[0], "ds_id"):
                import deepspeed

                with deepspeed.zero.GatheredParameters(list(pair), modifier_rank=0):
                    pair[0].data.lerp_(pair[1].data, share)
            else:
                own_part(pair[0]).lerp_(own_part(pair[1]), share)

    def save(self, save: Save) -> None:
        if self._config.sync_ref_model:
            save_reference(self._model, save, self._network.ranks.rank)
