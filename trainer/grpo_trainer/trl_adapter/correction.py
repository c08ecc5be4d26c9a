"""Compares vLLM's log-probabilities with the trainer's, to weigh each token and to notice another model."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from trl.trainer.utils import add_fused_lm_head

from grpo_api.logprobs import compared_temperature
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.learner.importance import excessive_gap, importance_weights, sampler_mismatch
from grpo_trainer.storage.weights import base_of
from grpo_trainer.trl_adapter.rows import Batch
from grpo_trainer.trl_adapter.steps import Parts
from grpo_trainer.trl_adapter.terms import TermsTrainer

Values = dict[str, np.ndarray]
"""The arrays of one completion, by TRL's key."""

_OLD, _SAMPLED, _WEIGHT = "old_per_token_logps", "sampling_per_token_logps", "importance_sampling_ratio"
_GAP = "sampling_logp_difference"
_CHECKED_COMPLETIONS = 16


class CorrectedTrainer(TermsTrainer):
    """Takes the correction over from TRL, which would compare log-probabilities of unlike temperatures."""

    _spec: GRPORunSpec
    _parts: Parts
    _is_sampler_checked = False
    vllm_importance_sampling_correction: bool

    @contextlib.contextmanager
    def _scoring_as_vllm(self) -> Iterator[None]:
        """TRL's head keeps the temperature that it was made with, so another takes its place."""
        model = base_of(self.model)
        forward, in_float32 = model.forward, self.args.cast_lm_head_to_fp32
        add_fused_lm_head(model, compared_temperature(self._spec), cast_lm_head_to_fp32=in_float32)
        try:
            yield
        finally:
            model.forward = forward

    def _one_pass(self, model: Any, *arguments: Any, **options: Any) -> Any:
        """vLLM has no dropout, so a pass that only scores has none either."""
        if not self.use_vllm or torch.is_grad_enabled() or not model.training:
            return super()._one_pass(model, *arguments, **options)
        model.eval()
        try:
            return super()._one_pass(model, *arguments, **options)
        finally:
            model.train()

    def _gaps_of(self, rollout: Rollout) -> np.ndarray:
        ids_1T = torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]], device=self.args.device)
        logps_1C = self._one_pass(self.model, ids_1T, torch.ones_like(ids_1T), len(rollout.completion_ids))[0]
        return np.asarray(logps_1C[0].float().cpu().numpy() - np.asarray(rollout.logprobs, np.float32))

    @torch.no_grad()
    def _check_sampler(self, rollouts: Iterable[Rollout]) -> None:
        """Each rank gives its share of a batch. The first batch from the current weights is checked.

        It has passes of its own, since nonsense earns equal rewards or is cut off, and then gets no other.
        """
        if not self.use_vllm or self._is_sampler_checked:
            return
        step, ranks = self.state.global_step, self._parts.ranks
        current = [each for each in rollouts if each.completion_ids and each.policy_version == step]
        chosen = current[:: math.ceil(len(current) / _CHECKED_COMPLETIONS) or 1]
        if not (passes := max(ranks.gather([len(chosen)]))):
            return
        # Under ZeRO-3 each pass is a collective, so all ranks make as many.
        fillers = [Rollout([0], [0], [math.nan], 0, step)] * (passes - len(chosen))
        with self._scoring_as_vllm():
            gaps_N = np.concatenate([self._gaps_of(each) for each in (*chosen, *fillers)])
        self._is_sampler_checked = True
        for rank, gap in enumerate(ranks.gather([excessive_gap(gaps_N, self._spec)])):
            if gap is not None:
                raise sampler_mismatch(gap, rank, self._spec)

    @torch.no_grad()
    def _correct(self, completions: Sequence[Values], score: Callable[[], Sequence[np.ndarray]]) -> None:
        """Gives each completion its weights. `score` gives the current log-probabilities of them all."""
        is_alike = compared_temperature(self._spec) == self.temperature
        needs_restating = self.off_policy_mask_threshold is not None and not is_alike
        if not (self.use_vllm and (self.vllm_importance_sampling_correction or needs_restating)):
            return
        old = [each[_OLD] for each in completions if _OLD in each]
        with self._scoring_as_vllm():
            own = old if old and is_alike else score()
        gaps = [
            np.where(each["tool_mask"] > 0, logps - each[_SAMPLED], np.nan)
            for each, logps in zip(completions, own, strict=True)
        ]
        if needs_restating:  # that mask compares the sampler's with those of the loss, at its temperature
            for each, logps, gap_C in zip(completions, old or score(), gaps, strict=True):
                each[_SAMPLED] = logps - gap_C
        bounds = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        sizes, weights = [], []
        for each, gap_C in zip(completions, gaps, strict=True):
            each[_WEIGHT] = importance_weights(gap_C, self.vllm_importance_sampling_mode, *bounds)
            if (is_scored_C := ~np.isnan(gap_C)).any():
                sizes.append(np.abs(gap_C[is_scored_C]))
                weights.append(each[_WEIGHT][is_scored_C] if len(each[_WEIGHT]) > 1 else each[_WEIGHT])
        self._log_spread(_WEIGHT, weights)
        if not self._log_spread(_GAP, sizes):  # TRL logs 0 for a batch with nothing to compare
            self._log_spread(_GAP, [np.zeros(1)])

    def _log_spread(self, name: str, arrays: Sequence[np.ndarray]) -> bool:
        """Logs the mean and the extremes over all ranks, and returns whether there were any values."""
        own = [(float(each.sum()), len(each), float(each.min()), float(each.max())) for each in arrays]
        if not (parts := self._parts.ranks.gather(own)):
            return False
        sums, counts, lows, highs = zip(*parts, strict=True)
        for key, value in {"mean": sum(sums) / sum(counts), "min": min(lows), "max": max(highs)}.items():
            self._metrics["train"][f"sampling/{name}/{key}"].append(value)
        return True

    def _batch_scores(self, batch: Batch) -> list[np.ndarray]:
        ids_BT, mask_BT = (
            torch.cat([batch[f"prompt_{key}"], batch[f"completion_{key}"]], 1) for key in ("ids", "mask")
        )
        width, size = batch["completion_ids"].shape[1], self.args.per_device_train_batch_size
        logps_BC = self._get_per_token_logps_and_entropies(self.model, ids_BT, mask_BT, width, size)[0]
        return list(logps_BC.float().cpu().numpy())

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        is_on, self.vllm_importance_sampling_correction = self.vllm_importance_sampling_correction, False
        try:
            batch = super()._generate_and_score_completions(inputs)
        finally:
            self.vllm_importance_sampling_correction = is_on
        if not self.use_vllm:
            return batch
        mask_BC = batch["completion_mask"]
        given = {"tool_mask": mask_BC} | {key: batch[key] for key in (_OLD, _SAMPLED) if key in batch}
        arrays = {key: tensor.float().cpu().numpy() for key, tensor in given.items()}
        completions = [{key: array[at] for key, array in arrays.items()} for at in range(len(mask_BC))]
        self._correct(completions, partial(self._batch_scores, batch))
        for key in completions[0].keys() & {_SAMPLED, _WEIGHT}:
            batch[key] = torch.from_numpy(np.stack([each[key] for each in completions])).to(mask_BC.device)
        return batch
