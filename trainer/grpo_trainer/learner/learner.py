"""Takes steps of the optimiser. What is minimised is an objective's business: a policy's loss, or SFT's."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, Protocol

import torch
import transformers
from accelerate.utils.memory import clear_device_cache

from grpo_trainer.core.batch import Batch, Inputs, MicroBatch, Update
from grpo_trainer.learner import checkpoints, models
from grpo_trainer.learner.config import LearnerConfig
from grpo_trainer.learner.network import Network, make_accelerator
from grpo_trainer.learner.optimizer import adopt_learning_rate, make_optimizer, make_scheduler
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.safe_loading import data_only


class Objective(Protocol[Inputs]):
    """Every rank makes each call."""

    def adapt(self, model: Any, router_loss_weight: float) -> None:
        """Gives the model what the loss needs of it, before it is wrapped or sharded."""

    def start(self, network: Network, checkpoint: Checkpoint | None) -> None: ...

    def score(self, batch: Batch[Inputs]) -> dict[str, float]:
        """Notes what the loss needs of the weights as they are now. Returns metrics."""

    def passes_of(self, update: Update[Inputs]) -> Sequence[MicroBatch[Inputs]]:
        """Begins a step, and returns this rank's micro-batches. It may make passes without a gradient."""

    def around_pass(self) -> AbstractContextManager[Any]: ...

    def loss(self, micro_batch: MicroBatch[Inputs]) -> torch.Tensor:
        """This rank's part of the update's loss, which is the sum over all ranks and micro-batches."""

    def finish_step(self, step: int) -> dict[str, float]:
        """Comes after the weights have moved. Returns the metrics of the step's micro-batches."""

    def save(self, save: Save) -> None: ...


def _seed(arguments: Any, offset: int = 0) -> None:
    seed = transformers.enable_full_determinism if arguments.full_determinism else transformers.set_seed
    seed(arguments.seed + offset)


def _distribute(
    model: Any, config: LearnerConfig, arguments: Any, accelerator: Any, total_steps: int
) -> tuple[Any, Any]:
    """Returns what passes go through, and the optimiser."""
    if config.fsdp:
        config.fsdp.shard(model)
        if arguments.torch_compile:
            config.fsdp.compile(model, arguments.torch_compile_backend, arguments.torch_compile_mode)
        return model, accelerator.prepare(make_optimizer(model, arguments))
    if arguments.deepspeed:
        arguments.hf_deepspeed_config.trainer_config_finalize(arguments, model, total_steps)
    elif not getattr(model, "is_quantized", False):  # its loader has placed it
        model.to(accelerator.device)
    wrapped, optimizer = accelerator.prepare(model, make_optimizer(model, arguments))
    return wrapped, optimizer


class Learner(Generic[Inputs]):
    """Every rank makes each call."""

    def __init__(
        self,
        config: LearnerConfig,
        arguments: Any,
        objective: Objective[Inputs],
        *,
        model_dir: Path,
        checkpoint: Checkpoint | None,
        total_steps: int,
        ranks: Ranks,
        on_pass: Callable[[], None],
    ) -> None:
        """`arguments` are those that `join_ranks` has made of the config."""
        self._objective, self._arguments = objective, arguments
        self._steps, saved = (checkpoint.step, checkpoint.path) if checkpoint else (0, None)
        _seed(arguments)  # every rank draws the same adapters
        with data_only(saved) if saved else nullcontext():
            model = models.load_policy(config, arguments, model_dir, checkpoints.whole_weights(checkpoint))
        models.prepare_for_training(model, config, arguments)
        objective.adapt(model, models.router_loss_weight(model, config))

        if model.config.get_text_config() is not model.config:  # text gives a vision tower no gradient
            arguments.ddp_find_unused_parameters = True
        accelerator = make_accelerator(arguments)
        wrapped, self._optimizer = _distribute(model, config, arguments, accelerator, total_steps)
        self._scheduler = make_scheduler(self._optimizer, arguments, total_steps)
        self.network = Network(model, wrapped, accelerator, arguments, ranks, on_pass, config.fsdp)
        wrapped.train()

        with data_only(saved, is_sharded=self.network.uses_deepspeed) if saved else nullcontext():
            _seed(arguments, offset=ranks.rank if config.kind == "Policy" else 0)
            if checkpoint:
                checkpoints.restore(self.network, self._optimizer, self._scheduler, checkpoint)
        with torch.random.fork_rng(devices=[]):  # loading a reference model can draw numbers
            objective.start(self.network, checkpoint)
        if checkpoint and checkpoint.is_foreign:
            adopt_learning_rate(self._scheduler, arguments.learning_rate)

    def score(self, batch: Batch[Inputs]) -> dict[str, float]:
        return self._objective.score(batch)

    def step(
        self, update: Update[Inputs], before_moving: Callable[[], None] = lambda: None
    ) -> dict[str, float]:
        """Returns the step's metrics, which are the same on every rank.

        Neither the weights nor the optimiser's state change until `before_moving` has returned.
        """
        if self._arguments.deepspeed:  # it steps within a backward pass
            before_moving()
        network, accelerator = self.network, self.network.accelerator
        micro_batches = self._objective.passes_of(update)
        rate, last = float(self._optimizer.param_groups[0]["lr"]), len(micro_batches) - 1
        losses = [self._accumulate(each, is_last=at == last) for at, each in enumerate(micro_batches)]
        norm = network.clip_gradients()
        before_moving()
        self._optimizer.step()
        if not accelerator.optimizer_step_was_skipped:  # as when float16 has overflowed
            self._scheduler.step()
        network.wrapped.zero_grad()
        self._steps += 1
        if (every := self._arguments.torch_empty_cache_steps) and self._steps % every == 0:
            clear_device_cache()
        return {
            "loss": sum(network.ranks.gather([float(torch.stack(losses).sum())])),
            **({} if norm is None else {"grad_norm": norm}),
            "learning_rate": rate,
            **update.metrics,
            **self._objective.finish_step(self._steps),
        }

    def _accumulate(self, micro_batch: MicroBatch[Inputs], *, is_last: bool) -> torch.Tensor:
        network, accelerator = self.network, self.network.accelerator
        with network.accumulating(is_last=is_last), self._objective.around_pass():
            loss = self._objective.loss(micro_batch)
            options = {"scale_wrt_gas": False} if network.uses_deepspeed else {}
            accelerator.backward(loss * network.ranks.size, **options)  # the ranks' gradients are averaged
        network.on_pass()
        return loss.detach()

    def save(self, save: Save) -> None:
        checkpoints.add_to(save, self.network, self._optimizer, self._scheduler)
        self._objective.save(save)
