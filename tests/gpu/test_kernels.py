"""Our own uses of attention in bfloat16, against a plain float32 pass on the CPU."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from gpu.devices import DEVICE, need_flash_attention
from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.rollout import Request
from grpo_trainer.learner import attention
from grpo_trainer.learner.layout import lay_out
from grpo_trainer.sampling.model_steps import ModelSteps
from support.architectures import write_architecture

pytestmark = pytest.mark.gpu


def loaded(folder, **options):
    """A random model attends to all tokens alike. Sharpened, it shows which ones it was given."""
    model = AutoModelForCausalLM.from_pretrained(folder, **options).eval()
    for name, weight in model.named_parameters():
        if "self_attn" in name:
            weight.data *= 4
    return model


@pytest.fixture(params=["sdpa", "flash_attention_2"])
def implementation(request):
    if request.param != "sdpa":
        need_flash_attention()
    return request.param


@pytest.fixture(params=["float32", "bfloat16"], ids=["weights of DDP", "weights of ZeRO"])
def policy(request, model, implementation):
    return loaded(model, dtype=request.param, attn_implementation=implementation).to(DEVICE)


def logprobs_of(model, prompt, completion):
    logits = model(torch.tensor([[*prompt, *completion]])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(completion)), completion]


def gradient_of(model):
    return torch.cat([weight.grad.flatten().float().cpu() for weight in model.parameters()])


def test_completions_that_join_at_any_token_are_the_models_own(model, policy):
    steps = ModelSteps(policy, Sampling(max_completion_tokens=9), range(10), str, 0)
    chance, ended, asked = random.Random(0), [], 0
    with torch.autocast(DEVICE, torch.bfloat16):
        while len(ended) < 20:
            for _ in range(2):
                start = chance.choice([[], *([*each.prompt_ids, *each.completion_ids] for each in ended)])
                prompt = start + chance.choices(range(10, 100), k=chance.randrange(1, 6))
                steps.add(str(asked := asked + 1), Request(prompt, 0, asked))
            ended += [rollout for _, rollout in steps.step()]
    plain = loaded(model)
    for each in ended:
        expected = logprobs_of(plain, each.prompt_ids, each.completion_ids).tolist()
        assert each.logprobs == pytest.approx(expected, abs=0.03)


def test_packed_pass_has_the_gradient_of_plain_ones(model, policy):
    assert_packed_as_plain(model, policy)


@pytest.mark.parametrize("name", ["sliding", "alternating", "hybrid", "mixtral"])
def test_packed_pass_of_each_family(tmp_path, name, implementation):
    # Each token goes to every expert, since rounding would change a choice among them.
    every = {"num_experts_per_tok": 4} if name == "mixtral" else {}
    model = write_architecture(tmp_path, name, initializer_range=0.04, head_dim=64, **every)
    assert_packed_as_plain(
        model, loaded(model, dtype="bfloat16", attn_implementation=implementation).to(DEVICE)
    )


def assert_packed_as_plain(model, policy):
    long, short = list(range(10, 60)), [7, 8]
    pairs = [(long, [5]), (long, list(range(60, 80))), (short, [*range(20, 90)] * 5), ([9], [7, 7])]
    plain, layout = loaded(model), lay_out(pairs, torch.device(DEVICE))
    expected = torch.cat([logprobs_of(plain, *pair) for pair in pairs])
    attention.prepare(policy)
    with torch.autocast(DEVICE, torch.bfloat16):
        logits = policy(**attention.inputs_of(layout), use_cache=False).logits[0]
    found = logits.float().log_softmax(-1).gather(1, layout.labels_C[:, None])[:, 0]
    for logprobs in (found, expected):
        logprobs.sum().backward()
    assert found.tolist() == pytest.approx(expected.tolist(), abs=0.03)
    assert (gradient_of(policy) - gradient_of(plain)).norm() < 0.05 * gradient_of(plain).norm()
