"""Findings on how vLLM's probabilities compare with the trainer's."""

from statistics import median

from grpo_api.findings import Finding
from grpo_api.logprobs import gap_limit, has_grammar
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.health.history import IMPORTANCE_WEIGHT, LOGP_GAP, History
from grpo_trainer.health.wording import finding

_STALE_ROWS = 3
_LEAST_WEIGHT_ROWS, _MOST_WEIGHT_ROWS = 3, 10
_SOUND_WEIGHTS = 0.8, 1.25
_VANISHED_WEIGHT = 0.01


def _gap_limit(start: float, spec: RunSpec | None) -> float:
    """`start` is the gap while both sides still had the starting model, so it shows the precision."""
    limit = max(5 * start, 1e-3 if start < 1e-4 else 0.05)
    if isinstance(spec, GRPORunSpec) and not has_grammar(spec):
        return min(limit, max(gap_limit(spec), 0.15))
    return limit


def stale_weights(history: History) -> Finding | None:
    """Reports a gap in log-probabilities which suggests that vLLM samples from old weights."""
    if isinstance(history.spec, GRPORunSpec) and history.spec.rollout.overlap:
        return None  # then the gap is that of the updates since, however large that is
    gap = history.curve(LOGP_GAP)
    # A batch with no tokens to compare logs 0.
    start = min([value for value in gap.values[:_STALE_ROWS] if value > 0], default=None)
    if start is None or len(gap) < _STALE_ROWS:
        return None
    limit = _gap_limit(start, history.spec)
    if min(gap.values[-_STALE_ROWS:]) <= limit:
        return None
    is_pool = isinstance(history.spec, GRPORunSpec) and history.spec.engine == "Pool"
    logs = "the logs of the pool's pods" if is_pool else "its log"
    return finding(
        history,
        "StaleWeights",
        f"vLLM's log-probabilities differ from the trainer's by {gap.values[-1]:.2g} a token, and by more "
        f"than {limit:.2g} in each of the last {_STALE_ROWS} batches; they began at {start:.2g}.",
        f"It may be sampling from old weights. Look in {logs} for a failed reload, and check "
        "that both use one model and dtype.",
    )


def off_policy(history: History) -> Finding | None:
    """Reports importance weights whose mean is far from 1."""
    # TRL logs exactly 1 for a batch with no tokens to compare.
    weights = [value for value in history.curve(IMPORTANCE_WEIGHT).values[-_MOST_WEIGHT_ROWS:] if value != 1]
    if not weights:
        return None
    low, high = _SOUND_WEIGHTS
    usual = median(weights)
    is_young = len(history.curve(IMPORTANCE_WEIGHT)) < _LEAST_WEIGHT_ROWS
    is_sure = len(weights) >= _LEAST_WEIGHT_ROWS or (is_young and max(weights) < _VANISHED_WEIGHT)
    if low <= usual <= high or not is_sure:
        return None
    staleness = history.spec.max_staleness if isinstance(history.spec, GRPORunSpec) else 0
    # The older the weights, the more ratios are cut off or masked, which can only lower their mean.
    is_too_stale = staleness > 1 and usual < 1
    lower = f"rollout.maxStaleness, which is {staleness}, or " if is_too_stale else ""
    return finding(
        history,
        "OffPolicy",
        f"The mean importance weight of recent batches is {usual:.2g}, where it should be near 1, so "
        + ("much of each update is lost." if usual < 1 else "updates are inflated."),
        "Set {vllm_importance_sampling_mode} to token_truncate, and leave its bounds at their defaults. If "
        "that is so already, look for old weights, a grammar or a filter on vLLM's side, or lower "
        + lower
        + "{learning_rate}.",
    )
