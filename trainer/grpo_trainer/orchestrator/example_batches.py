"""Makes the batches of an SFTRun, in the order that Transformers' Trainer would. Each is one step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.utils.data import DataLoader
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from grpo_trainer.core.batch import NO_LABEL, Batch, Labelled, MicroBatch, Update, is_padding_free
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.runtime.attempt import Attempt
from grpo_trainer.runtime.stopping import RandomState, StopAgreed
from grpo_trainer.storage.resuming import spec_of

_LAYOUT_FILE = "first_layout.json"


@dataclass(frozen=True)
class Layout:
    """The layout in which a run began its data. It sets how each epoch ends, also after a resize."""

    ranks: int
    micro_batch: int

    def epoch_length(self, examples: int, *, drops_last: bool) -> int:
        """As in Accelerate, several ranks fill their last micro-batches from the epoch's start."""
        each_pass = self.ranks * self.micro_batch
        if drops_last:
            return examples - examples % each_pass
        return examples if self.ranks == 1 else math.ceil(examples / each_pass) * each_pass


_LAYOUT = TypeAdapter(Layout)


def _first_layout(config: Any, attempt: Attempt[Any]) -> Layout:
    checkpoint = attempt.saver.resume_from
    if checkpoint is None or checkpoint.step == checkpoint.data_start_step:
        return Layout(config.world_size, config.per_device_train_batch_size)
    if (checkpoint.path / _LAYOUT_FILE).exists():
        return _LAYOUT.validate_json((checkpoint.path / _LAYOUT_FILE).read_bytes())
    saved = spec_of(checkpoint, attempt.spec)  # before format 3 no run was resized
    return Layout(saved.workers.world_size, saved.training.per_device_batch_size)


class Order:
    """This rank's micro-batches of an epoch, from the one that it is to start at.

    After a resize, an epoch's last pass may leave a rank with none.
    """

    def __init__(self, count: int, config: Any, first: Layout) -> None:
        self._count, self._config = count, config
        self._length = first.epoch_length(count, drops_last=config.dataloader_drop_last)
        self._each_pass: int = config.world_size * config.per_device_train_batch_size
        self.passes = math.ceil(self._length / self._each_pass)
        self.epoch = self.start = 0

    def __iter__(self) -> Iterator[list[int]]:
        config, size = self._config, self._config.per_device_train_batch_size
        seed = (config.seed if config.data_seed is None else config.data_seed) + self.epoch
        shuffled = torch.randperm(self._count, generator=torch.Generator().manual_seed(seed)).tolist()
        order = list(islice(cycle(shuffled), self._length))
        first = self.start * self._each_pass + config.process_index * size
        return (order[at : at + size] for at in range(first, self._length, self._each_pass))


def _tokens(tensors: dict[str, Any]) -> int:
    return int(
        tensors["attention_mask"].sum() if "attention_mask" in tensors else tensors["input_ids"].numel()
    )


class ExampleBatches:
    """`config` is TRL's SFTConfig. The place in the data follows from the step."""

    def __init__(self, examples: Any, pad_token_id: int, config: Any, attempt: Attempt[Any]) -> None:
        self._config, self._attempt, self._layout = config, attempt, _first_layout(config, attempt)
        self._examples, self._order = examples, Order(len(examples), config, self._layout)
        if not self._order.passes:
            raise RunFailure(
                "EmptyDataset",
                f"The {len(examples)} examples fill no micro-batch on every rank. Lower "
                "spec.training.perDeviceBatchSize, or remove trainerArgs.dataloader_drop_last.",
            )
        self.schedule = Schedule(self._order.passes, slices_per_step=config.gradient_accumulation_steps)
        self._loader = DataLoader(
            examples,
            batch_sampler=self._order,
            collate_fn=DataCollatorForLanguageModeling(
                pad_token_id,
                padding_free=is_padding_free(config),
                pad_to_multiple_of=config.pad_to_multiple_of,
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
        labelled = sum(int((tensors["labels"][:, 1:] != NO_LABEL).sum()) for tensors in own)
        counts = labelled, sum(map(_tokens, own)), sum(tensors["input_ids"].numel() for tensors in own)
        all_labelled, tokens, with_padding = map(sum, zip(*ranks.gather([counts]), strict=True))
        divisor = all_labelled if self._config.average_tokens_across_devices else labelled * ranks.size
        micro_batches = [
            MicroBatch(Labelled(each, 1 / max(divisor, 1)), 1 / (size * ranks.size)) for each in own
        ]
        micro_batches += [self._filler() for _ in range(size - len(own))]
        so_far = state.log_history[-1].get("num_tokens", 0) if state.log_history else 0
        metrics = {"num_tokens": so_far + tokens}
        if self._config.include_num_input_tokens_seen != "no":
            state.num_input_tokens_seen += with_padding
            metrics["num_input_tokens_seen"] = state.num_input_tokens_seen
        return Batch([Update(micro_batches, self._next / self.schedule.batches_per_epoch)], metrics)

    def _filler(self) -> MicroBatch[Labelled]:
        """Teaches nothing, and keeps this rank in step with those that have a pass to make."""
        tensors = self._loader.collate_fn([self._examples[0]])
        tensors["labels"] = torch.full_like(tensors["labels"], NO_LABEL)
        return MicroBatch(Labelled(tensors, 0), 0)

    def save(self, checkpoint: Path, *, is_batch_used_up: bool) -> None:
        if self._attempt.ranks.rank == 0:
            (checkpoint / _LAYOUT_FILE).write_bytes(_LAYOUT.dump_json(self._layout))

    def close(self) -> None:
        """It works on no later batch."""
