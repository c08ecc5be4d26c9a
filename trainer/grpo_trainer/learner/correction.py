"""Compares a sampler's log-probabilities with the learner's, to weigh tokens and notice another model."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from grpo_trainer import compat
from grpo_trainer.core.batch import MicroBatch, Sequences
from grpo_trainer.learner.importance import excessive_gap, importance_weights, sampler_mismatch
from grpo_trainer.learner.logprobs import Forward
from grpo_trainer.learner.loss_config import LossConfig, SamplerConfig
from grpo_trainer.storage.weights import base_of


class Correction:
    """Every rank makes each call, while the network is evaluating."""

    def __init__(self, forward: Forward, config: LossConfig, sampler: SamplerConfig) -> None:
        self._forward, self._network, self._config, self._sampler = forward, forward.network, config, sampler
        self._is_alike, self._is_checked = sampler.temperature == config.temperature, False

    def _at_samplers_temperature(self) -> AbstractContextManager[None]:
        if self._is_alike:
            return nullcontext()
        model, in_float32 = base_of(self._network.model), self._config.cast_lm_head_to_fp32
        return compat.head_at_temperature(model, self._sampler.temperature, in_float32=in_float32)

    def check(self, probes: Sequences) -> None:
        """Ends the run if the first turns that the current weights have sampled are another model's."""
        ranks = self._network.ranks
        if self._is_checked:
            return
        probes = self._forward.split.pooled(ranks, list(probes))
        if not (passes := max(ranks.gather([len(probes)]))):
            return
        self._is_checked, gaps = True, [np.zeros(0)]
        with self._at_samplers_temperature():
            for number in range(passes):  # under ZeRO-3 each pass is a collective, so all ranks make as many
                own = probes[number : number + 1]
                for probe, logprobs_C in zip(
                    own, self._forward.of_each(self._network.wrapped, own), strict=True
                ):
                    gaps.append(logprobs_C - probe.sampled_logprobs_C)
        for rank, gap in enumerate(ranks.gather([excessive_gap(np.concatenate(gaps), self._sampler)])):
            if gap is not None:
                raise sampler_mismatch(gap, rank, self._sampler)

    def weigh(self, micro_batches: Sequence[MicroBatch[Sequences]]) -> dict[str, float]:
        """Gives each sequence its importance weights, and returns metrics of them."""
        config = self._config
        # That mask compares the sampler's log-probabilities with those of the loss, at its temperature.
        needs_restating = config.off_policy_mask_threshold is not None and not self._is_alike
        for micro_batch in micro_batches:
            for sequence in micro_batch.inputs:
                sequence.scores.sampler_logprobs_C = sequence.sampled_logprobs_C
        if not (config.vllm_importance_sampling_correction or needs_restating):
            return {}
        sizes, weights = [], []
        for sequences in (each.inputs for each in micro_batches):
            at_loss = self._at_loss_temperature(sequences) if self._is_alike or needs_restating else []
            with self._at_samplers_temperature():
                compared = at_loss if self._is_alike else self._forward.of_micro_batch(sequences)
            for at, sequence in enumerate(sequences):
                gap_C = np.where(
                    sequence.loss_weights_C > 0, compared[at] - sequence.sampled_logprobs_C, np.nan
                )
                if needs_restating:
                    sequence.scores.sampler_logprobs_C = at_loss[at] - gap_C
                weights_C = importance_weights(
                    gap_C,
                    config.vllm_importance_sampling_mode,
                    config.vllm_importance_sampling_clip_min,
                    config.vllm_importance_sampling_clip_max,
                )
                if config.vllm_importance_sampling_correction:
                    sequence.scores.importance_C = np.broadcast_to(weights_C, gap_C.shape).copy()
                if (is_scored_C := ~np.isnan(gap_C)).any():
                    sizes.append(np.abs(gap_C[is_scored_C]))
                    weights.append(weights_C[is_scored_C] if len(weights_C) > 1 else weights_C)
        no_gap = dict.fromkeys(("mean", "min", "max"), 0.0)  # as TRL logs a batch with nothing to compare
        spreads = {
            "importance_sampling_ratio": self._spread(weights),
            "sampling_logp_difference": self._spread(sizes) or no_gap,
        }
        return {f"sampling/{name}/{key}": value for name, of in spreads.items() for key, value in of.items()}

    def _at_loss_temperature(self, sequences: Sequences) -> list[np.ndarray]:
        if self._config.needs_old_logprobs:
            return [old for each in sequences if (old := each.scores.old_logprobs_C) is not None]
        return self._forward.of_micro_batch(sequences)

    def _spread(self, arrays: Sequence[np.ndarray]) -> dict[str, float]:
        """The mean and the extremes over all ranks, if there are any values."""
        own = [(float(each.sum()), len(each), float(each.min()), float(each.max())) for each in arrays]
        if not (parts := self._network.ranks.gather(own)):
            return {}
        sums, counts, lows, highs = zip(*parts, strict=True)
        return {"mean": sum(sums) / sum(counts), "min": min(lows), "max": max(highs)}
