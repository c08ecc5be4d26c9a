"""Takes two steps on fixed sequences, in any layout. As a script, it is a rank of torchrun."""

import gc
import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoTokenizer

from grpo_api.validation import parse_run
from grpo_trainer.core.batch import Batch, MicroBatch, Update
from grpo_trainer.learner.config import learner_config
from grpo_trainer.learner.learner import Learner
from grpo_trainer.learner.logprobs import unweighted
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.learner.models import load_model
from grpo_trainer.learner.network import join_ranks
from grpo_trainer.learner.policy import PolicyObjective
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.storage.exports import Exporter
from grpo_trainer.storage.shards import own_part
from support.in_process import train_manifest
from support.runs import merged, tiny_manifest

DESCENT = {"training": {"learningRate": 0.3, "maxGradNorm": 0}, "trainerArgs": {"optim": "sgd"}}


def _micro_batches(step, ranks):
    """Five sequences in two passes for each rank, so that some passes are empty. One has a single token."""
    random, sequences = np.random.default_rng(step), []
    for length in (1, 9, 20, 5, 14):
        blank = unweighted(random.integers(3, 100, 1 + length // 2), random.integers(3, 100, length))
        weights, advantage = np.full(length, 0.02, np.float32), random.normal(size=1).astype(np.float32)
        sequences.append(replace(blank, loss_weights_C=weights, advantages=advantage))
    own = sequences[ranks.rank :: max(ranks.size - 1, 1)] if ranks.rank < max(ranks.size - 1, 1) else []
    return [MicroBatch(own[:1]), MicroBatch(own[1:])]


def make_learner(folder, model_dir, changes):
    spec = parse_run(tiny_manifest(model_dir, **merged(DESCENT, changes)), "test").spec
    config = learner_config(spec, folder, has_flash_attention=False)
    arguments, ranks = join_ranks(config), Ranks()
    objective = PolicyObjective(loss_config(spec), partial(load_model, config, model_dir))
    rest = {"checkpoint": None, "total_steps": 4, "ranks": ranks, "on_pass": lambda: None}
    return spec, Learner(config, arguments, objective, model_dir=model_dir, **rest)


def take_steps(folder, model_dir, changes):
    """Leaves an export in `folder`, and the steps' metrics with the shares of the model that a rank has.

    The export must be the same when one rank has no memory for copies.
    """
    spec, learner = make_learner(folder, model_dir, changes)
    network, steps = learner.network, []
    for step in range(2):
        update = Update(_micro_batches(step, network.ranks), epoch=0)
        learner.score(Batch([update], new_micro_batches=update.micro_batches))
        steps.append(learner.step(update))
    exporter = Exporter(spec, model_dir, AutoTokenizer.from_pretrained(model_dir))
    written = exporter.write(network.model, folder / "export", network.ranks)(network.ranks)
    sizes = network.ranks.gather([sum((folder / "export" / name).stat().st_size for name in written)])
    with pytest.MonkeyPatch.context() as patch:
        if network.ranks.rank == network.ranks.size - 1:
            patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=0))
        assert exporter.write(network.model, folder / "no-copies", network.ranks)(network.ranks) == written
    for name in written:
        assert (folder / "no-copies" / name).read_bytes() == (folder / "export" / name).read_bytes(), name
    held, total = (
        sum(part(p).numel() for p in network.model.parameters()) for part in (own_part, lambda p: p)
    )
    if network.ranks.rank == 0:
        found = {"steps": steps, "held": held / total, "written": max(sizes) / sum(sizes)}
        (folder / "found.json").write_text(json.dumps(found))


def main(folder, cases):
    """A case is a whole manifest to run, or a model's folder and changes to the spec."""
    torch.distributed.destroy_process_group = lambda: None  # the next case needs it
    gc.freeze()  # Accelerate collects garbage for each learner
    workers = {"workers": {"nodes": int(os.environ["WORLD_SIZE"])}}
    for number, case in enumerate(json.loads(Path(cases).read_text())):
        print(f"Case {case}", file=sys.stderr)
        if isinstance(case, dict):
            train_manifest(Path(folder, str(number)), merged(case, {"spec": workers}))
        else:
            take_steps(Path(folder, str(number)), Path(case[0]), merged(case[1], workers))


if __name__ == "__main__":
    main(*sys.argv[1:])
