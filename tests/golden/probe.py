"""Watches a run from inside. No other module of the golden runs knows how the loop is built."""

import sys
from contextlib import contextmanager

import pytest
import torch

from grpo_trainer.sampling import own_model
from grpo_trainer.sampling.local import LocalSampler
from grpo_trainer.trl_adapter.episode_trainer import EpisodeTrainer
from grpo_trainer.trl_adapter.trainer import RunTrainer


def _entry(rollout, **more):
    """`step` is the first that follows the sampling."""
    ids = {"prompt": list(rollout.prompt_ids), "completion": list(rollout.completion_ids)}
    return {"step": rollout.policy_version + 1, **ids, **more}


def _replace_everywhere(patch, function, replacement):
    for name, module in list(sys.modules.items()):
        if name.startswith("grpo_trainer.") and vars(module).get(function.__name__) is function:
            patch.setattr(module, function.__name__, replacement)


def _watch_sampling(patch, note):
    sample, submit = own_model.sample, LocalSampler.submit

    def watched_sample(model, requests, *others, **options):
        rollouts = sample(model, requests, *others, **options)
        for request, rollout in zip(requests, rollouts, strict=True):
            note(request, rollout)
        return rollouts

    def watched_submit(self, request):
        future = submit(self, request)
        future.add_done_callback(lambda done: done.cancelled() or note(request, done.result()))
        return future

    _replace_everywhere(patch, sample, watched_sample)
    patch.setattr(LocalSampler, "submit", watched_submit)


def _watch_advantages(patch, note):
    """One rank notes each sequence of a batch, with an advantage for each token of its completion."""
    score, row = RunTrainer._generate_and_score_completions, EpisodeTrainer._row

    def watched_score(self, inputs):
        scored = score(self, inputs)
        for rollout, advantage in zip(self._batch.rollouts, scored["advantages"].tolist(), strict=True):
            note(rollout, [advantage] * len(rollout.completion_ids))
        return scored

    def watched_row(self, sequence):
        if self._ranks.rank == 0:
            note(sequence, sequence.advantages)
        return row(self, sequence)

    patch.setattr(RunTrainer, "_generate_and_score_completions", watched_score)
    patch.setattr(EpisodeTrainer, "_row", watched_row)


@contextmanager
def watching():
    """Gives what this rank samples and trains on. A token that the model did not write has None."""
    seen = {"samples": [], "advantages": []}

    def note_sample(request, rollout):
        seen["samples"].append(_entry(rollout, seed=request.seed))

    def note_advantages(rollout, advantages):
        mask = [1] * len(advantages) if rollout.loss_mask is None else rollout.loss_mask
        values = [float(value) if is_own else None for value, is_own in zip(advantages, mask, strict=True)]
        seen["advantages"].append(_entry(rollout, values=values))

    with pytest.MonkeyPatch.context() as patch:
        _watch_sampling(patch, note_sample)
        _watch_advantages(patch, note_advantages)
        patch.setattr(torch.distributed, "destroy_process_group", lambda: None)  # the next run needs it
        yield seen


@contextmanager
def draw_margins():
    """Gives, for each token drawn, the change in cumulative probability that would have given another."""
    drawn, margins = own_model.drawn, []

    def watched(logits_BV, chances):
        for totals_V, chance in zip(logits_BV.double().softmax(-1).cumsum(-1), chances, strict=True):
            state = chance.getstate()
            margins.append((totals_V - (1 - chance.random())).abs().min().item())
            chance.setstate(state)
        return drawn(logits_BV, chances)

    with pytest.MonkeyPatch.context() as patch:
        _replace_everywhere(patch, drawn, watched)
        yield margins
