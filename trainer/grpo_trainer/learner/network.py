"""The model on its devices, under DDP, DeepSpeed or FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin, TorchDynamoPlugin
from transformers.integrations.deepspeed import set_hf_deepspeed_config, unset_hf_deepspeed_config
from transformers.utils import is_flash_attn_2_available
from trl.models.utils import add_hooks, remove_hooks

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner.config import LearnerConfig
from grpo_trainer.learner.fsdp import Fsdp
from grpo_trainer.learner.models import is_zero3
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.storage.shards import gathered


def has_flash_attention() -> bool:
    """Transformers checks only that it is installed. Its kernels refuse a GPU older than Ampere."""
    return is_flash_attn_2_available() and torch.cuda.get_device_capability() >= (8, 0)


def join_ranks(config: LearnerConfig) -> Any:
    """Makes Transformers' TrainingArguments, which joins the other ranks and sets up DeepSpeed."""
    kind = transformers.TrainingArguments
    if config.kind == "Supervised":
        from trl import SFTConfig

        kind = SFTConfig
    try:
        arguments = kind(**config.arguments)
    except (TypeError, ValueError) as error:
        raise RunFailure("InvalidSpec", f"Transformers refuses the settings: {error}") from error
    transformers.logging.set_verbosity(arguments.get_process_log_level())
    return arguments


@contextmanager
def without_sharding(arguments: Any) -> Iterator[None]:
    """Once the arguments exist, ZeRO-3 would also shard a model that a user's workflow loads for itself."""
    unset_hf_deepspeed_config()
    yield
    if arguments.deepspeed:
        set_hf_deepspeed_config(arguments.hf_deepspeed_config)


def make_accelerator(arguments: Any) -> Any:
    ddp = {
        "find_unused_parameters": arguments.ddp_find_unused_parameters,
        "bucket_cap_mb": arguments.ddp_bucket_cap_mb,
        "broadcast_buffers": arguments.ddp_broadcast_buffers,
        "static_graph": arguments.ddp_static_graph,
    }
    chosen = {name: value for name, value in ddp.items() if value is not None}
    return Accelerator(
        cpu=arguments.use_cpu and not arguments.deepspeed,
        mixed_precision=arguments.mixed_precision,
        deepspeed_plugin=arguments.deepspeed_plugin,
        kwargs_handlers=[DistributedDataParallelKwargs(**chosen)],
        dynamo_plugin=TorchDynamoPlugin(arguments.torch_compile_backend, arguments.torch_compile_mode),
        # The loss's weights have done all the dividing.
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),
    )


@dataclass(frozen=True)
class Network:
    model: Any
    """Transformers' model, or PEFT's around it."""
    wrapped: Any
    """The same within DDP or DeepSpeed's engine. Passes go through this. FSDP2 needs no wrapper."""
    accelerator: Any
    arguments: Any
    ranks: Ranks
    on_pass: Callable[[], None]
    """The learner's heartbeat."""
    fsdp: Fsdp | None = None

    @property
    def uses_deepspeed(self) -> bool:
        return bool(self.arguments.deepspeed)

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[Any]:
        """Surrounds a micro-batch's forward and backward pass."""
        # DeepSpeed clips and steps within the backward pass that is marked as the last.
        self.accelerator.sync_gradients = is_last
        if self.fsdp:
            self.fsdp.prepare_pass(self.model, is_last=is_last)
        if is_last or self.uses_deepspeed or self.fsdp:
            return nullcontext()
        waiting: AbstractContextManager[Any] = self.accelerator.no_sync(self.wrapped)
        return waiting

    def clip_gradients(self) -> float | None:
        """Returns their norm before, if it is known."""
        limit = self.arguments.max_grad_norm or float("inf")
        if self.fsdp:
            return self.fsdp.clip_gradients(self.model, limit, self.ranks)
        norm = self.accelerator.clip_grad_norm_(self.wrapped.parameters(), limit)
        return None if norm is None else float(norm)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """For passes that only read the weights. They have no gradient and, as in vLLM, no dropout."""
        self.wrapped.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.wrapped.train()

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """Gives the model as a sampler in this process needs it. For sharded weights that is collective."""
        is_partitioned = is_zero3(self.arguments)
        with (
            gathered(list(self.model.parameters())) if is_partitioned else nullcontext(),
            self.fsdp.unsharded(self.model) if self.fsdp else nullcontext(),
            self.evaluating(),
            self.accelerator.autocast(),
        ):
            if is_partitioned:  # they would partition each layer again after its pass
                remove_hooks(self.wrapped)
            try:
                yield self.model
            finally:
                if is_partitioned:
                    add_hooks(self.wrapped)
