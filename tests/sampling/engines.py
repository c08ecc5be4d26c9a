"""Starts engines with no trainer, and samples from them."""

import contextlib
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpo_api.validation import parse_run
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.stopping import Abandoned
from grpo_trainer.sampling.start import Policy, start_engine
from support.runs import tiny_manifest

STOP_IDS = tuple(range(20, 30))
TOKEN = "the-token-of-this-run"


def sharp_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():  # or every token would be as likely as the next
        model.model.norm.weight *= 8
    return model


def as_the_standin_scores(model, ids):
    return [-1.0] * (len(ids) - 1)


def engine_of(
    folder,
    model,
    on_token=lambda: None,
    whole=None,
    port=None,
    weights_dir=None,
    shared_by=1,
    on_wait=lambda reason: None,
    pool_port=None,
    scores=as_the_standin_scores,
    **spec,
):
    run, tokenizer = parse_run(tiny_manifest(folder, **spec), "test"), AutoTokenizer.from_pretrained(folder)
    whole = whole or (lambda: contextlib.nullcontext(model))
    policy = Policy(model, Path(folder), tokenizer, STOP_IDS, tokenizer.decode, whole, partial(scores, model))
    ranks = Ranks()
    pod = Pod(
        run=run,
        run_dir=Path(folder),
        attempt=1,
        rank=ranks.rank,
        local_rank=ranks.rank,
        world_size=ranks.size,
        progress_address=("127.0.0.1", 0),
        leader_address=("127.0.0.1", 0),
        resume_dir=None,
        sidecar_port=port,
        weights_dir=weights_dir,
        reward_path=(),
        sandbox_url=None,
        sandbox_token=None,
        pool_port=pool_port,
        pool_token=TOKEN,
    )
    # Not validated, since a manifest can share an engine only among GPUs.
    rollout = run.spec.rollout.model_copy(update={"tensor_parallel": shared_by})
    return start_engine(
        run.spec.model_copy(update={"rollout": rollout}), policy, pod, ranks, on_token, on_wait
    )


def answers(engine, requests, version=0, on_done=lambda future: None):
    with engine.sampler(version) as sampler:
        futures = [sampler.submit(request) for request in requests]
        for future in futures:
            future.add_done_callback(on_done)
        while not all(future.done() for future in futures):
            sampler.pump()
    return [future.result() for future in futures]


class Tokens:
    """An `on_token` that counts its calls, and abandons sampling at the one numbered `abandon_at`."""

    def __init__(self, abandon_at=None):
        self.count, self.abandon_at = 0, abandon_at

    def __call__(self):
        self.count += 1
        if self.count == self.abandon_at:
            raise Abandoned


def pump_until(sampler, condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "it did not come to that"
        sampler.pump()
