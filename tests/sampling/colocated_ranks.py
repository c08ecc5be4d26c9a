"""Drives the Colocated engine with no trainer. Each rank of torchrun runs this, with a real vLLM."""

import contextlib
import os
import sys

import torch

from grpo_trainer.core.rollout import Request
from grpo_trainer.runtime.stopping import Abandoned
from sampling.engines import Tokens, answers, engine_of, sharp_model


def require_own_logprobs(model, rollouts):
    for each in rollouts:
        logits = model(torch.tensor([[*each.prompt_ids, *each.completion_ids]])).logits
        logprobs = logits[0, len(each.prompt_ids) - 1 : -1].log_softmax(-1)
        wanted = logprobs[range(len(logprobs)), each.completion_ids].tolist()
        torch.testing.assert_close(each.logprobs, wanted, atol=1e-3, rtol=0)


def main(folder):
    torch.distributed.init_process_group("gloo")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    model, tokens = sharp_model(folder), Tokens()
    engine = engine_of(
        folder,
        model,
        tokens,
        shared_by=size,
        rollout={"engine": "Colocated"},
        workers={"nodes": size},
        trainerArgs={"generation_kwargs": {"min_tokens": 3}},
    )
    requests = [Request([40 + rank] * (2 + n), n, 10 * rank + n, max_tokens=4 + 4 * rank) for n in range(3)]
    for version in range(2):
        engine.sync(version)
        rollouts = answers(engine, requests, version)
        assert [each.prompt_ids for each in rollouts] == [each.prompt_ids for each in requests]
        assert min(len(each.completion_ids) for each in rollouts) > 3
        require_own_logprobs(model, rollouts)
        with torch.no_grad():
            model.model.layers[0].mlp.down_proj.weight *= 20
    engine.sync(2)
    if engine.is_in_lockstep:
        rollouts = answers(engine, requests if rank else [], 2)
    else:
        tokens.abandon_at = tokens.count + 2
        with contextlib.suppress(Abandoned):
            answers(engine, requests, 2)
        assert tokens.count == tokens.abandon_at
        rollouts = answers(engine, requests, 2)
    require_own_logprobs(model, rollouts)


if __name__ == "__main__":
    main(sys.argv[1])
