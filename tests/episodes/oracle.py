"""verl's update, written plainly over a run's traces: one sequence at a time, and nothing packed."""

import copy
import random

import torch
from transformers import AutoModelForCausalLM

from episodes.players import batches_of, sequences_of
from grpo_api.validation import parse_run
from grpo_trainer.core.rollout import seed_of
from support.local import weights_of
from support.runs import merged

RATE = 0.3
PLAIN_DESCENT = {
    "training": {"learningRate": RATE, "maxGradNorm": 0, "scheduler": "constant"},
    "trainerArgs": {"optim": "sgd"},
    "update": {"maxTokens": 400},
    "checkpoints": {"every": 100},
}
_KL = {
    "kl": lambda d: -d,
    "abs": abs,
    "mse": lambda d: d * d / 2,
    "low_var_kl": lambda d: (d.clamp(-20, 20).exp() - d - 1).clamp(-10, 10),
}


def with_plain_descent(document):
    """Then a change to the weights is the gradient."""
    return merged(document, {"spec": PLAIN_DESCENT})


def _scores(model, row):
    logits = model(torch.tensor([[*row.prompt_ids, *row.completion_ids]])).logits[
        0, len(row.prompt_ids) - 1 : -1
    ]
    logprobs, own = logits.log_softmax(-1), torch.tensor(row.loss_mask).bool()
    return logprobs[range(len(logits)), row.completion_ids][own], -(logprobs.exp() * logprobs).sum(-1)[own]


def _token_losses(model, start, row, spec):
    algorithm, (now, entropy) = spec.algorithm, _scores(model, row)
    before = _scores(start, row)[0].detach()
    advantage, ratio = torch.tensor(row.advantages)[torch.tensor(row.loss_mask).bool()], (now - before).exp()
    clipped = ratio.clamp(1 - algorithm.epsilon, 1 + (algorithm.epsilon_high or algorithm.epsilon))
    loss = -torch.minimum(ratio * advantage, clipped * advantage)
    if cap := spec.trainer_args.delta:
        loss = torch.where(advantage < 0, torch.minimum(loss, -cap * advantage), loss)
    if algorithm.kl:
        loss = loss + algorithm.beta * _KL[algorithm.kl](before - now)
    return loss - (spec.trainer_args.entropy_coef or 0) * entropy


def difference(run_dir, document):
    """Between the run's change to the weights over its one batch and ours, relative to ours."""
    spec = parse_run(document, "").spec
    start = AutoModelForCausalLM.from_pretrained(spec.model.name)
    model, (batch,) = copy.deepcopy(start), batches_of(run_dir).values()
    optimiser, rows = torch.optim.SGD(model.parameters(), RATE), sequences_of(batch, spec)
    random.Random(seed_of(spec.training.seed, 0)).shuffle(rows)
    for step in range(spec.training.max_steps):
        share = rows[step % spec.episodes.updates :: spec.episodes.updates]
        losses = [_token_losses(model, start, row, spec) for row in share]
        sums, count = sum(each.sum() for each in losses), len(losses)
        {
            "dapo": sums / sum(map(len, losses)),
            "bnpo": sums / sum(map(len, losses)),
            "grpo": sum(each.mean() for each in losses) / count,
            "luspo": sums / count,
            "dr_grpo": sums / count / spec.rollout.max_completion_tokens,
        }[spec.algorithm.loss].backward()
        optimiser.step()
        optimiser.zero_grad()
    ours = dict(model.named_parameters())
    apart, moved = (
        torch.cat([(ours[name].detach() - other[name]).flatten() for name in ours]).norm()
        for other in (weights_of(max(run_dir.glob("exports/step-*"))), start.state_dict())
    )
    return float(apart / moved)
