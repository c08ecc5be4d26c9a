"""Watches a run from inside. No other module of the golden runs knows how the loop is built."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch

from grpo_trainer.orchestrator import orchestrator
from grpo_trainer.sampling import model_steps
from grpo_trainer.sampling.local import LocalSampler


def _entry(tokens, policy_version, **more):
    """`step` is the first that follows the sampling."""
    ids = {"prompt": list(map(int, tokens.prompt_ids)), "completion": list(map(int, tokens.completion_ids))}
    return {"step": policy_version + 1, **ids, **more}


@contextmanager
def watching():
    """Gives what this rank samples and trains on. A token that the model did not write has None."""
    seen = {"samples": [], "advantages": []}

    submit, sequences_of = LocalSampler.submit, orchestrator.sequences_of

    def note_sample(request, done):
        if not done.cancelled():
            seen["samples"].append(_entry(done.result(), done.result().policy_version, seed=request.seed))

    def watched_submit(self, request):
        future = submit(self, request)
        future.add_done_callback(lambda done: note_sample(request, done))
        return future

    def watched_sequences(episode, *others):
        for sequence in sequences_of(episode, *others):
            weights = sequence.loss_weights_C
            pairs = zip(np.broadcast_to(sequence.advantages, weights.shape).tolist(), weights, strict=True)
            values = [value if weight else None for value, weight in pairs]
            seen["advantages"].append(_entry(sequence, episode.policy_version, values=values))
            yield sequence

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalSampler, "submit", watched_submit)
        patch.setattr(orchestrator, "sequences_of", watched_sequences)
        patch.setattr(torch.distributed, "destroy_process_group", lambda: None)  # the next run needs it
        yield seen


@contextmanager
def draw_margins():
    """Gives, for each token drawn, the change in cumulative probability that would have given another."""
    drawn, margins = model_steps.draw_tokens, []

    def watched(logits_BV, chances):
        for totals_V, chance in zip(logits_BV.double().softmax(-1).cumsum(-1), chances, strict=True):
            state = chance.getstate()
            margins.append((totals_V - (1 - chance.random())).abs().min().item())
            chance.setstate(state)
        return drawn(logits_BV, chances)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_steps, "draw_tokens", watched)
        yield margins
