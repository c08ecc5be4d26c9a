"""Packed passes of each family of models, in one process."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from grpo_trainer import compat
from grpo_trainer.core.batch import MicroBatch, Update
from grpo_trainer.learner import attention
from grpo_trainer.learner.layout import lay_out
from grpo_trainer.learner.logprobs import unweighted
from grpo_trainer.learner.packable import WINDOW_ONLY_IN_MASK
from learner.plain_gradients import (
    EVERYTHING,
    learner_of,
    our_steps,
    plain_steps,
    relative_difference,
    spec_of,
)
from support.architectures import TEXT, WITH_IMAGES, model_of, write_architecture
from support.in_process import train_manifest
from support.local import metrics_of, weights_of
from support.runs import sft_manifest

LIMIT = 1e-4
PADDED = ("convolutions", "masked window")


def mostly_slow(names, quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]


def check(folder, name, changes):
    spec = spec_of(write_architecture(folder / "model", name), 1, changes)
    start, ours, metrics, packing = our_steps(spec, folder)
    plain, losses = plain_steps(spec, start)
    assert relative_difference(start, ours, plain) < LIMIT
    assert [row["loss"] for row in metrics] == pytest.approx(losses, abs=1e-5)
    return metrics, packing


@pytest.mark.parametrize("name", mostly_slow([*TEXT, *WITH_IMAGES], ["sliding", "hybrid"]))
def test_gradient_is_that_of_plain_passes(tmp_path, name):
    assert check(tmp_path, name, {})[1].shares_prompts == (name not in PADDED)


def test_routers_loss_does_not_depend_on_the_passes(tmp_path):
    (many, _), (one, _) = (
        check(tmp_path, "experts", EVERYTHING | {"update": {"maxTokens": tokens}}) for tokens in (24, 999)
    )
    assert (many[0]["update/passes"] > 3, one[0]["update/passes"]) == (True, 1)
    assert [row["aux_loss"] for row in many] == pytest.approx([row["aux_loss"] for row in one], rel=1e-5)
    assert 2 <= one[0]["aux_loss"] < 4  # even routing would give the experts that a token chooses


@pytest.mark.parametrize("name", mostly_slow(["experts", "hybrid experts with images"], ["experts"]))
def test_routers_loss_has_its_gradient_under_reentrant_checkpointing(tmp_path, name):
    check(tmp_path, name, {"trainerArgs": {"gradient_checkpointing_kwargs": {"use_reentrant": True}}})


def test_scoring_spares_the_pass_that_counts_choices(tmp_path):
    spec, passes = spec_of(write_architecture(tmp_path / "model", "experts"), 1, {}), []

    def count(module, inputs):
        if isinstance(module, torch.nn.Embedding) and not module.training and inputs[0].shape[-1] > 0:
            passes.append(1)

    our_steps(spec, tmp_path)  # the plain model makes its passes once
    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        each = our_steps(spec, tmp_path)[2][0]["update/passes"]
    assert len(passes) == 2 + 2 * each  # the trial of the layout, the scoring, and the second step's count


@pytest.mark.parametrize("name", mostly_slow(["hybrid", "hybrid experts", "qwen3 next"], ["hybrid"]))
def test_nothing_leaks_between_sequences(name):
    model = model_of(name)
    attention.prepare(model)
    layout = lay_out([([3] * 5, [4] * 6), ([3] * 5, [5] * 6), ([6] * 5, [7] * 6)], torch.device("cpu"))
    inputs = attention.inputs_of(layout)
    embedded = model.get_input_embeddings()(inputs.pop("input_ids"))
    logits = model(inputs_embeds=embedded, **inputs, use_cache=False).logits[0]
    # The segments are two prompts and then three completions.
    for own, expected in zip(logits.split(6), ([0, 2], [0, 3], [1, 4]), strict=True):
        (gradient,) = torch.autograd.grad(own.square().sum(), embedded, retain_graph=True)
        segments = gradient[0].split(layout.query_lengths)
        assert [at for at, each in enumerate(segments) if each.any()] == expected


def test_models_that_hide_their_window_from_attention_are_known():
    sources = {
        file.parent.name: file.read_text()
        for file in Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    }
    masked = {name for name, text in sources.items() if "create_sliding_window_causal_mask" in text}
    assert {name for name in masked if "sliding_window=" not in sources[name]} == set(WINDOW_ONLY_IN_MASK)


@pytest.mark.parametrize(
    "name", mostly_slow(["hybrid", "convolutions", "sliding", "experts", "hybrid with images"], ["hybrid"])
)
def test_packed_examples_train_as_they_do_apart(tmp_path, caplog, name):
    model_dir = write_architecture(tmp_path / "model", name)
    rows = [{"prompt": "Count" + " up" * (n % 4), "solution": str(7**n)} for n in range(8)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def trained(packing):
        spec = {
            "dataset": {"path": str(tmp_path / "rows.jsonl")},
            "sequences": {"maxTokens": 128, "packing": packing},
            "training": {"maxSteps": 1, "learningRate": 0.1, "maxGradNorm": 0},
            "trainerArgs": {"optim": "sgd"},
        }
        return train_manifest(tmp_path / str(packing), sft_manifest(model_dir, **spec))

    assert relative_difference(weights_of(model_dir), trained(True), trained(False)) < LIMIT
    assert ("gets a padded row" in caplog.text) == (name == "convolutions")
    packed, apart = (metrics_of(tmp_path / name)[0] for name in ("True", "False"))
    assert packed["loss"] == pytest.approx(apart["loss"], rel=1e-5)


class Largest(TorchDispatchMode):
    """Notes the most numbers that any result has had memory for."""

    numbers = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            self.numbers = max(self.numbers, each.untyped_storage().nbytes() // each.element_size())
        return result


def test_mask_for_a_gpus_kernel_takes_no_memory_and_ends_at_the_last_key():
    with Largest() as largest:
        compat.causal_lower_right(130_000, 131_000)
    query, key = torch.zeros(1, 1, 2, 5), torch.zeros(1, 1, 5, 5)
    mask, value = compat.causal_lower_right(2, 5), torch.eye(5)[None, None]
    weights = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)
    assert (largest.numbers, (weights[0, 0] > 0).sum(1).tolist()) == (0, [4, 5])


TOKENS, WORDS = 2048, 4096


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "sliding", "hybrid", "experts"])
def test_no_tensor_holds_whole_logits_or_a_whole_mask(tmp_path, name):
    model_dir = write_architecture(tmp_path / "model", name, vocab_size=WORDS)
    learner, _ = learner_of(spec_of(model_dir, 1, {}), tmp_path)
    sequences = [unweighted([5] * prompt, [6] * TOKENS) for prompt in (9, TOKENS + 9)]
    with Largest() as largest:
        learner.step(Update([MicroBatch([each]) for each in sequences], 1))
    assert TOKENS * 32 < largest.numbers < TOKENS * TOKENS / 3


@pytest.mark.slow
@pytest.mark.parametrize("packing", [False, True])
def test_label_smoothing_holds_no_whole_logits(tmp_path, packing):
    model_dir = write_architecture(tmp_path / "model", "dense", vocab_size=WORDS)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Go", "solution": "ab" * TOKENS}))
    spec = {
        "dataset": {"path": str(tmp_path / "rows.jsonl")},
        "sequences": {"maxTokens": TOKENS, "packing": packing},
        "training": {"maxSteps": 1},
        "trainerArgs": {"label_smoothing_factor": 0.1},
    }
    with Largest() as largest:
        train_manifest(tmp_path / "run", sft_manifest(model_dir, **spec))
    assert TOKENS * 32 < largest.numbers < TOKENS * TOKENS / 3
