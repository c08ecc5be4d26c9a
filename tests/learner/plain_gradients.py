"""Two steps of our learner on made-up completions, against plain Transformers in one process.

The plain side gives each sequence a pass of its own, with whole logits. It has no layout, packing or ranks.
"""

import functools
import random

import numpy as np
import torch
from peft import get_peft_model
from torch.distributed.tensor import DTensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from trl.trainer.utils import create_model_from_path

from grpo_api.validation import parse_run
from grpo_trainer.core.batch import Batch, TokenSequence
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.learner.config import learner_config, lora_config
from grpo_trainer.learner.learner import Learner
from grpo_trainer.learner.loss import Tokens, token_losses
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.learner.models import load_model
from grpo_trainer.learner.network import has_flash_attention, join_ranks
from grpo_trainer.learner.policy import PolicyObjective
from grpo_trainer.orchestrator.batching import Batcher
from grpo_trainer.runtime import devices
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.storage.weights import gathered
from support.runs import merged, tiny_manifest

RATE = 0.05


def _episodes():
    """Groups of four, whose prompts and completions are of one token, or shorter or longer than the other."""
    chance, found = random.Random(0), []
    for size, lengths in ((14, (1, 3, 9, 30)), (1, (2, 2, 7, 11)), (3, (5, 8, 70, 1))):
        prompt = chance.choices(range(3, 100), k=size)
        found += [(prompt, chance.choices(range(3, 100), k=n), chance.uniform(-1, 1)) for n in lengths]
    return [
        (prompt, completion, 0.0 if at % 5 == 1 else gain)
        for at, (prompt, completion, gain) in enumerate(found)
    ]


EPISODES = _episodes()
EVERYTHING = {
    "algorithm": {"beta": 0.2, "loss": "grpo"},
    "rollout": {"engine": "Sidecar"},  # so that a sampler's log-probabilities are checked and corrected for
    "trainerArgs": {"importance_sampling_level": "sequence"},
}
LORA = {"algorithm": {"beta": 0.2}, "training": {"lora": {"rank": 4}}}


def spec_of(model_dir, ranks, changes):
    own = {
        "workers": {"nodes": ranks},
        "algorithm": {"iterations": 2},
        "training": {
            "perDeviceBatchSize": len(EPISODES) // ranks,
            "learningRate": RATE,
            "maxGradNorm": 0,
            "scheduler": "constant",
        },
        "update": {"maxTokens": 24},
        "trainerArgs": {"optim": "sgd"},
    }
    return parse_run(tiny_manifest(model_dir, **merged(own, changes)), "").spec


def _pass(model, prompt, completion, **options):
    output = model(torch.tensor([[*prompt, *completion[:-1]]]), use_cache=False, **options)
    return output.logits[0, len(prompt) - 1 :].log_softmax(-1)[range(len(completion)), completion], output


@functools.cache
def _first_logprobs(model_dir):
    unset_hf_deepspeed_config()  # or it would be loaded in shards
    model = create_model_from_path(model_dir, device_map=None)
    return [_pass(model, prompt, completion)[0].detach() for prompt, completion, _ in EPISODES]


def plain_steps(spec, start):
    """Returns the trained weights after two steps from `start`, and each step's loss."""
    unset_hf_deepspeed_config()
    model, config = create_model_from_path(spec.model.name, device_map=None), loss_config(spec)
    text = model.config.get_text_config()
    router = getattr(text, "router_aux_loss_coef", 0)
    if spec.training.lora:
        model = get_peft_model(model, lora_config(spec.training.lora))
    assert not model.load_state_dict(start, strict=False).unexpected_keys
    optimizer, losses = torch.optim.SGD(model.parameters(), RATE), []
    for _ in range(2):
        loss, routed = 0, []
        for (prompt, completion, gain), first in zip(EPISODES, _first_logprobs(spec.model.name), strict=True):
            logprobs, output = _pass(
                model, prompt, completion, **({"output_router_logits": True} if router else {})
            )
            ones, advantage = torch.ones(1, len(completion)), torch.tensor([[gain]])
            own = token_losses(Tokens(logprobs[None], ones, advantage, *[first[None]] * 3), config)[0] * ones
            all_tokens = sum(len(each[1]) for each in EPISODES)
            loss += own.mean() / len(EPISODES) if config.loss == "grpo" else own.sum() / all_tokens
            routed += output.router_logits if router else ()
        if router:
            loss += router * load_balancing_loss_func(
                tuple(routed), text.num_experts, text.num_experts_per_tok
            )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {name: weight.detach() for name, weight in model.named_parameters() if name in start}, losses


def _trained_weights(model):
    found = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            with gathered([weight]):
                whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
                found[name] = whole.detach().float().cpu().clone()
    return found


def learner_of(spec, folder):
    devices.prepare(spec, spec.workers.world_size)
    config = learner_config(spec, folder, has_flash_attention=has_flash_attention())
    arguments, model_dir = join_ranks(config), folder / spec.model.name
    objective = PolicyObjective(loss_config(spec), functools.partial(load_model, config, model_dir))
    settings = {"checkpoint": None, "total_steps": 2, "ranks": Ranks(), "on_pass": lambda: None}
    return Learner(config, arguments, objective, model_dir=model_dir, **settings), objective


def our_steps(spec, folder):
    """Returns the trained weights before and after, each step's metrics, and how passes were packed."""
    sampled = _first_logprobs(spec.model.name)
    learner, objective = learner_of(spec, folder)
    ranks, schedule = learner.network.ranks, Schedule(1, iterations=2)
    own = {
        (at, 0): TokenSequence(
            *(np.int32(ids) for ids in (prompt, completion)),
            *(np.ones(len(completion), np.float32), np.float32([gain]), sampled[at].numpy()),
        )
        for at, (prompt, completion, gain) in enumerate(EPISODES)
        if at % ranks.size == ranks.rank
    }
    start = _trained_weights(learner.network.model)
    packed = Batcher(spec, schedule, objective.packing, ranks).pack(0, schedule.parts(0), own)
    probes = list(own.values())[: ranks.rank + 1]
    learner.score(Batch(packed.updates, {}, packed.new_micro_batches, probes))
    metrics = [learner.step(update) for update in packed.updates]
    return start, _trained_weights(learner.network.model), metrics, objective.packing


def relative_difference(start, ours, plain):
    apart, moved = (
        torch.cat([(plain[name] - other[name]).flatten() for name in plain]).norm() for other in (ours, start)
    )
    return float(apart / moved)
