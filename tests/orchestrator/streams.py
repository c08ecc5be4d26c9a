"""Drives the orchestrator with an engine that needs no model. As a script, it is a rank of torchrun."""

import contextlib
import json
import os
import signal
import sys
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch.distributed as dist
from transformers import AutoTokenizer, TrainerState

from grpo_trainer.core.packing import Packing
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.orchestrator.open_sources import open_sources
from grpo_trainer.orchestrator.orchestrator import Orchestrator
from grpo_trainer.runtime.attempt import Attempt
from grpo_trainer.runtime.stopping import StopAgreed
from grpo_trainer.sampling.local import LocalSampler
from grpo_trainer.storage.run_folder import Checkpoint
from support.in_process import run_here

LETTER, DIGIT = 20, 5
PACKING = Packing(max_tokens=4096, shares_prompts=True, max_padded_rows=64, needs_all=True)


def overlap(staleness):
    return {"engine": "Sidecar", "overlap": True, "maxStaleness": staleness}


class Engine:
    """It adds a token to each completion in each round, but keeps back the last of those that `is_held`."""

    is_in_lockstep = False

    def __init__(self, is_held=lambda engine, request: False):
        self.version, self.requests, self.is_open, self.most_at_once = None, [], False, 0
        self._is_held, self._versions, self.answered = is_held, {}, 0

    def sync(self, policy_version):
        self.version = policy_version

    def take_metrics(self):
        return {"samplers/ready": 1}

    @contextlib.contextmanager
    def sampler(self, policy_version):
        self.is_open = True
        try:
            with contextlib.closing(LocalSampler(self, for_episodes=False)) as sampler:
                yield sampler
        finally:
            self.is_open = False

    def add(self, key, request):
        self.requests.append(request)
        self._versions[key] = request, []

    def abort(self, key):
        del self._versions[key]

    def step(self):
        time.sleep(0.001)
        self.most_at_once = max(self.most_at_once, len(self._versions))
        for key, (request, versions) in list(self._versions.items()):
            if not (versions and self._is_held(self, request)):
                versions.append(self.version)
            if len(versions) == 2:
                del self._versions[key]
                self.answered += 1
                ids = [LETTER if request.seed % 2 else DIGIT, 1]
                rollout = Rollout(request.prompt_ids, ids, [-1.0] * 2, request.group, versions[0])
                later = [(1, versions[1])] if versions[1] != versions[0] else []
                yield key, replace(rollout, later_versions=later)


@dataclass
class Driven:
    """What one rank has seen."""

    prompts: list = field(default_factory=list)
    """For each batch, the prompt of each sequence that the rank would train on."""
    metrics: list = field(default_factory=list)
    probes: list = field(default_factory=list)
    has_stopped: bool = False


def drive(folder, document, engine, *, until=None, resumes=None, between=lambda step: None):
    """Takes the batches up to the step `until`, and saves in `folder`. `resumes` is a folder and its step."""
    driven = Driven()

    def train(pod, reporter):
        spec, attempt = pod.run.spec, Attempt.take_over(pod, pod.run.spec, reporter, None)
        state = TrainerState(max_steps=spec.training.max_steps)
        if resumes:
            attempt.saver.resume_from = Checkpoint(*resumes, state.max_steps)
            state.global_step = resumes[1]
        tokenizer, last = AutoTokenizer.from_pretrained(spec.model.name), until or state.max_steps
        attempt.stopper.listen()
        with contextlib.ExitStack() as stack:
            sources = open_sources(pod, spec, tokenizer, reporter, attempt.ranks, stack)
            batches = Orchestrator(spec, sources, engine, PACKING, attempt, folder)
            stack.callback(batches.close)
            try:
                while state.global_step < last:
                    batch = batches.next_batch(state)
                    sequences = [each for one in batch.new_micro_batches for each in one.inputs]
                    driven.prompts.append([tokenizer.decode(each.prompt_ids)[2:-3] for each in sequences])
                    driven.metrics.append(dict(batch.metrics))
                    driven.probes.append(len(batch.probes))
                    state.global_step += len(batch.updates)
                    between(state.global_step)
            except StopAgreed:
                driven.has_stopped = True
            batches.save(folder, is_batch_used_up=state.global_step <= last)

    run_here(train, folder, document, 1)
    return driven


def holding_first_group(until_version):
    return lambda engine, request: request.group == 0 and engine.version < until_version


def stopping_while_first_group_is_due(version):
    """Holds that group for ever, and sends SIGTERM once the learner has to wait for it."""
    rounds = []

    def is_held(engine, request):
        if request.group == 0 and engine.version == version:
            rounds.append(None)
            if len(rounds) == 100:
                os.kill(os.getpid(), signal.SIGTERM)
        return request.group == 0

    return is_held


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root, document = Path(sys.argv[1]), json.loads(sys.argv[2])
    engines = Engine(stopping_while_first_group_is_due(2)), Engine()
    first = drive(root / "first", document, engines[0])
    dist.barrier()
    second = drive(root / "second", document, engines[1], resumes=(root / "first", 2))
    groups = sorted({request.group for request in engines[1].requests})
    (root / f"{dist.get_rank()}.json").write_text(json.dumps([vars(first), vars(second), groups]))
    dist.destroy_process_group()
