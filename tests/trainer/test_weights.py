import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from grpo_trainer.weights import on_device, write_weights
from support.local import distance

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


def test_vllm_gets_merged_weights_and_those_of_16_bits_stay_unrounded(tiny_model):
    base = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.bfloat16)
    names = [name for name, _ in base.named_parameters()]
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    given = dict(on_device(model, torch.bfloat16))
    assert (list(given), distance(before, model.state_dict())) == (names, 0)
    assert distance(given, dict(model.float().merge_and_unload().bfloat16().named_parameters())) == 0
