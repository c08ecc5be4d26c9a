import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo_api.contract import ADAPTERS_FILE
from grpo_trainer.engines.vllm_worker import merged
from grpo_trainer.storage.weights import as_stored, on_device, write_adapters, write_weights
from support.adapters import exported_share, kept_share
from support.in_process import train_here
from support.local import distance, weights_of
from support.tiny_model import write_tiny_experts

TOKENS = torch.arange(3, 20)[None]


@pytest.mark.parametrize("shard_bytes", [2**30, 2**16])
def test_adapters_are_merged_into_a_copy_that_gives_the_same_logits(tmp_path, tiny_model, shard_bytes):
    base = AutoModelForCausalLM.from_pretrained(tiny_model)
    plain = base(TOKENS).logits
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    write_weights(model, torch.float32, tmp_path, shard_bytes)
    shutil.copy(tiny_model / "config.json", tmp_path)
    written = AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits
    torch.testing.assert_close(written, model(TOKENS).logits)
    assert not torch.allclose(written, plain, atol=1e-3)
    assert distance(before, model.state_dict()) == 0
    assert (len(list(tmp_path.glob("*.safetensors"))) > 1) == (shard_bytes < 2**30)


def slightly_trained(model_dir, dtype, size):
    """Adam's steps move each number of a factor by about the learning rate."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(model_dir, dtype=dtype)
    start = {name: tensor.clone() for name, tensor in base.named_parameters()}
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, factor in model.named_parameters():
        if "lora_B" in name:
            factor.data = size * torch.randn_like(factor).sign()
    return model, start


@pytest.mark.parametrize("has_16_bit_factors", [False, True], ids=["DDP", "DeepSpeed"])
@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e-5), (torch.float16, 1e-6)])
def test_small_update_reaches_each_copy_and_leaves_the_model_as_it_was(
    tmp_path, tiny_model, dtype, size, has_16_bit_factors
):
    model, start = slightly_trained(tiny_model, dtype, size)
    model = model.to(dtype) if has_16_bit_factors else model
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (export := tmp_path / "export").mkdir()
    write_weights(model, dtype, export)
    write_weights(model, dtype, tmp_path, with_adapters=False)
    write_adapters(model, tmp_path / ADAPTERS_FILE)
    copies = {
        "export": load_file(export / "model.safetensors"),
        "Colocated": dict(on_device(model, dtype)),
        "Sidecar": dict(merged(tmp_path, torch.device("cpu"))),
    }
    after = model.state_dict()
    assert all(
        tensor.equal(after[name]) and tensor.dtype == after[name].dtype for name, tensor in before.items()
    )
    exact = dict(model.float().merge_and_unload().named_parameters())
    shares = {name: kept_share(copy, exact, start) for name, copy in copies.items()}
    assert shares == dict.fromkeys(copies, pytest.approx(1, abs=0.1))
    for copy in copies.values():
        unequal = torch.cat([(copy[name] != copies["export"][name]).flatten() for name in start])
        assert (unequal.float().mean() < 1e-4, {tensor.dtype for tensor in copy.values()}) == (True, {dtype})


@pytest.mark.slow
def test_export_of_a_run_at_a_learning_rate_of_a_millionth_holds_its_update(tmp_path, tiny_model):
    training = {"learningRate": 1e-6, "lora": {"rank": 16}, "maxSteps": 8}
    train_here(tmp_path, tiny_model, model={"dtype": "bfloat16"}, training=training)
    assert exported_share(max(tmp_path.glob("exports/step-*")), tiny_model) == pytest.approx(1, abs=0.2)


@pytest.mark.slow
def test_adapter_on_a_tied_embedding_stays_out_of_the_exported_head(tmp_path, tiny_model):
    train_here(tmp_path, tiny_model, training={"lora": {"targetModules": ["embed_tokens", "v_proj"]}})
    export = max(tmp_path.glob("exports/step-*"))
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), export / "adapter")
    found = AutoModelForCausalLM.from_pretrained(export)(TOKENS).logits
    torch.testing.assert_close(found, policy(TOKENS).logits, atol=1e-4, rtol=0)
    assert distance(weights_of(export), weights_of(tiny_model)) > 1e-3


def test_vllm_gets_experts_as_a_checkpoint_holds_them(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_tiny_experts(tmp_path))
    given = dict(as_stored(model, on_device(model, torch.float32)))
    assert given.keys() != model.state_dict().keys()
    assert distance(given, load_file(tmp_path / "model.safetensors")) == 0
