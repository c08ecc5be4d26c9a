"""Shares of tensors: who writes what, and what a reader refuses."""

import os
import pickle
from types import SimpleNamespace

import pytest
import torch
from accelerate.data_loader import BatchSamplerShard
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.checkpoint.metadata import BytesStorageMetadata
from torch.utils.data import BatchSampler

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.orchestrator.example_batches import Layout, Order
from grpo_trainer.storage import shares
from grpo_trainer.storage.run_folder import Checkpoint
from grpo_trainer.storage.shares import INDEX, Piece, Shares, own_pieces, write_index, write_pieces

QUICK = settings(derandomize=True, max_examples=40, deadline=None)
TENSORS = {
    "matrix": torch.arange(12.0).view(4, 3),
    "narrow": torch.arange(40).bfloat16()[5:10],
    "count": torch.tensor(7),
    "empty": torch.zeros(0, 2),
}


@QUICK
@given(st.lists(st.integers(0, 1000), max_size=30), st.integers(1, 9))
def test_each_replicated_tensor_has_one_writer_and_the_ranks_write_about_as_much(sizes, ranks):
    tensors = {str(at): torch.empty(size, device="meta") for at, size in enumerate(sizes)}
    by_rank = [own_pieces(tensors, rank, ranks) for rank in range(ranks)]
    assert sorted(piece.name for own in by_rank for piece in own) == sorted(tensors)
    loads = [sum(piece.values.numel() for piece in own) for own in by_rank]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setattr(shares, "FILE_BYTES", 16)
    written = [write_pieces(own_pieces(TENSORS, rank, 2), tmp_path, rank) for rank in (0, 1)]
    write_index([entry for own in written for entry in own], tmp_path)
    return tmp_path


def read(folder, tensors, download=None):
    blanks = {name: torch.full_like(tensor, -1) for name, tensor in tensors.items()}
    Shares(Checkpoint(folder, 1, 1, download=download)).read_into(blanks)
    return blanks


def test_tensors_come_back_and_only_the_files_that_hold_them_are_fetched(saved):
    assert all(tensor.equal(TENSORS[name]) for name, tensor in read(saved, TENSORS).items())
    read(saved, {"matrix": TENSORS["matrix"]}, (fetched := []).extend)
    assert (fetched, len(list(saved.glob("state/*.distcp")))) == (["state/__0_0_0.distcp"], 3)


@pytest.mark.parametrize("wanted", [{"other": torch.zeros(1)}, {"matrix": torch.zeros(3, 4)}])
def test_tensor_that_the_checkpoint_lacks_is_named(saved, wanted):
    with pytest.raises(RunFailure, match=f"does not hold {next(iter(wanted))} as this model has it"):
        read(saved, wanted)


def test_shares_with_a_gap_are_not_saved(tmp_path):
    entries = write_pieces([Piece("rows", [4], [0], torch.zeros(2))], tmp_path, 0)
    with pytest.raises(RuntimeError, match="shares of rows do not make up the tensor"):
        write_index(entries, tmp_path)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def _places(index):
    return index.storage_data.values()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda index, sign: setattr(index, "planner_data", MakesAFolder(sign)), r"would call \w+\.mkdir"),
        (lambda index, _: index.state_dict_metadata.update(count=BytesStorageMetadata()), "BytesStorage"),
        (lambda index, _: [setattr(p, "relative_path", "../x.distcp") for p in _places(index)], "damaged"),
        (lambda index, _: [setattr(p, "transform_descriptors", ["x/1"]) for p in _places(index)], "damaged"),
        (lambda index, _: setattr(index, "storage_data", None), "damaged"),
        (lambda index, _: index.state_dict_metadata["matrix"].chunks.clear(), "does not hold matrix"),
    ],
    ids=["code", "pickled value", "other folder", "transform", "no places", "gap"],
)
def test_index_with_more_or_less_than_the_tensors_is_refused(saved, spoil, message):
    spoil(index := pickle.loads((saved / INDEX).read_bytes()), sign := saved / "ran")
    (saved / INDEX).write_bytes(pickle.dumps(index))
    with pytest.raises(RunFailure, match=message):
        read(saved, TENSORS)
    assert not sign.exists()


def test_index_that_is_cut_short_is_refused(saved):
    whole = (saved / INDEX).read_bytes()
    for length in range(0, len(whole), 97):
        (saved / INDEX).write_bytes(whole[:length])
        with pytest.raises(RunFailure, match="damaged"):
            read(saved, TENSORS)


def test_piece_with_code_is_refused(saved):
    torch.save(MakesAFolder(sign := saved / "ran"), file := saved / "state/__0_0_0.distcp")
    index = pickle.loads((saved / INDEX).read_bytes())
    for place in _places(index):
        place.length = file.stat().st_size
    (saved / INDEX).write_bytes(pickle.dumps(index))
    with pytest.raises(RunFailure, match=r"would call \w+\.mkdir"):
        read(saved, {"matrix": TENSORS["matrix"]})
    assert not sign.exists()


def micro_batches(count, first, ranks, size, *, drops_last):
    """Of an SFTRun's epoch, by rank."""
    shared = {"seed": 0, "data_seed": None, "dataloader_drop_last": drops_last, "world_size": ranks}
    configs = (
        SimpleNamespace(**shared, per_device_train_batch_size=size, process_index=n) for n in range(ranks)
    )
    return [list(Order(count, config, first)) for config in configs]


LAYOUTS = st.sampled_from(
    [(ranks, size) for ranks in (1, 2, 3, 4, 12) for size in (1, 2, 3) if 12 % (ranks * size) == 0]
)


@QUICK
@given(st.integers(1, 60), LAYOUTS, st.booleans())
def test_examples_of_a_run_that_keeps_its_layout_are_dealt_as_accelerate_does(count, layout, drops_last):
    (ranks, size), order = layout, torch.randperm(count, generator=torch.Generator().manual_seed(0)).tolist()
    whole = BatchSampler(order, size, drops_last)
    expected = [list(whole if ranks == 1 else BatchSamplerShard(whole, ranks, n)) for n in range(ranks)]
    assert micro_batches(count, Layout(*layout), *layout, drops_last=drops_last) == expected


@QUICK
@given(st.integers(1, 60), LAYOUTS, LAYOUTS, st.booleans())
def test_each_step_has_the_same_examples_after_a_resize(count, first, later, drops_last):
    def steps(ranks, size):
        by_rank, passes = (
            micro_batches(count, Layout(*first), ranks, size, drops_last=drops_last),
            12 // (ranks * size),
        )
        return [
            sorted(example for own in by_rank for each in own[start : start + passes] for example in each)
            for start in range(0, len(by_rank[0]), passes)
        ]

    assert steps(*later) == steps(*first)
