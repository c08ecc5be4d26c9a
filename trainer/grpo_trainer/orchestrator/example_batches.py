"""Makes the batches of an SFTRun, in the order that Transformers' Trainer would. Each is one step."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard
from torch.utils.data import BatchSampler, DataLoader
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from grpo_trainer.core.batch import Batch, Labelled, MicroBatch, Update
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.runtime.attempt import Attempt
from grpo_trainer.runtime.stopping import RandomState, StopAgreed

_NO_LABEL = -100


class _Order:
    """This rank's micro-batches of an epoch, from the one that it is to start at."""

    def __init__(self, count: int, config: Any) -> None:
        self._count, self._config = count, config
        self.epoch = self.start = 0

    def _micro_batches(self) -> Any:
        config = self._config
        seed = (config.seed if config.data_seed is None else config.data_seed) + self.epoch
        order = torch.randperm(self._count, generator=torch.Generator().manual_seed(seed)).tolist()
        whole = BatchSampler(order, config.per_device_train_batch_size, config.dataloader_drop_last)
        ranks = config.world_size
        return whole if ranks == 1 else BatchSamplerShard(whole, ranks, config.process_index)

    def __len__(self) -> int:
        return len(self._micro_batches())

    def __iter__(self) -> Iterator[list[int]]:
        return islice(self._micro_batches(), self.start, None)


def _tokens(tensors: dict[str, Any]) -> int:
    return int(
        tensors["attention_mask"].sum() if "attention_mask" in tensors else tensors["input_ids"].numel()
    )


class ExampleBatches:
    """`config` is TRL's SFTConfig. The place in the data follows from the step."""

    def __init__(self, examples: Any, pad_token_id: int, config: Any, attempt: Attempt[Any]) -> None:
        self._config, self._attempt, self._order = config, attempt, _Order(len(examples), config)
        if not len(self._order):
            raise RunFailure(
                "EmptyDataset",
                f"The {len(examples)} examples fill no micro-batch on every rank. Lower "
                "spec.training.perDeviceBatchSize, or remove trainerArgs.dataloader_drop_last.",
            )
        self.schedule = Schedule(len(self._order), slices_per_step=config.gradient_accumulation_steps)
        is_padding_free = config.padding_free or (config.packing and config.packing_strategy != "wrapped")
        self._loader = DataLoader(
            examples,
            batch_sampler=self._order,
            collate_fn=DataCollatorForLanguageModeling(
                pad_token_id, padding_free=is_padding_free, pad_to_multiple_of=config.pad_to_multiple_of
            ),
            num_workers=config.dataloader_num_workers,
            pin_memory=config.dataloader_pin_memory,
            persistent_workers=config.dataloader_persistent_workers,
            multiprocessing_context=config.dataloader_multiprocessing_context,
            prefetch_factor=config.dataloader_prefetch_factor,
            in_order=config.dataloader_in_order,
        )
        checkpoint = attempt.saver.resume_from
        self._next, _ = self.schedule.start_after(
            checkpoint.step - checkpoint.data_start_step if checkpoint else 0
        )
        self._epoch: Iterator[dict[str, Any]] | None = None

    def _open_epoch(self) -> Iterator[dict[str, Any]]:
        self._order.epoch, self._order.start = divmod(self._next, self.schedule.batches_per_epoch)
        before, micro_batches = RandomState.capture(), iter(self._loader)
        if self._order.start:  # opening takes a random number, which the attempt before has already taken
            before.restore()
        return micro_batches

    def next_batch(self, state: Any) -> Batch[Labelled]:
        """`state` is Transformers' TrainerState."""
        if self._attempt.stopper.is_agreed():
            raise StopAgreed
        if self._epoch is None or self._next % self.schedule.batches_per_epoch == 0:
            self._epoch = self._open_epoch()
        size = self.schedule.parts(self._next)[0].step_size
        own, ranks = list(islice(self._epoch, size)), self._attempt.ranks
        self._next += size
        labelled = sum(int((tensors["labels"][:, 1:] != _NO_LABEL).sum()) for tensors in own)
        counts = labelled, sum(map(_tokens, own)), sum(tensors["input_ids"].numel() for tensors in own)
        all_labelled, tokens, with_padding = map(sum, zip(*ranks.gather([counts]), strict=True))
        divisor = all_labelled if self._config.average_tokens_across_devices else labelled * ranks.size
        micro_batches = [
            MicroBatch(Labelled(each, 1 / max(divisor, 1)), 1 / (size * ranks.size)) for each in own
        ]
        so_far = state.log_history[-1].get("num_tokens", 0) if state.log_history else 0
        metrics = {"num_tokens": so_far + tokens}
        if self._config.include_num_input_tokens_seen != "no":
            state.num_input_tokens_seen += with_padding
            metrics["num_input_tokens_seen"] = state.num_input_tokens_seen
        return Batch([Update(micro_batches, self._next / self.schedule.batches_per_epoch)], metrics)

    def save(self, checkpoint: Path, *, is_batch_used_up: bool) -> None:
        """It has no state of its own."""

    def close(self) -> None:
        """It works on no later batch."""
