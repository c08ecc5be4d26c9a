"""Writes a finding, with settings under the names that the run's owner knows."""

from grpo_api.findings import MAX_FINDING_CHARS, Finding, FindingReason
from grpo_trainer.health.history import History

_FIELDS = {
    "learning_rate": "training.learningRate",
    "max_grad_norm": "training.maxGradNorm",
    "beta": "algorithm.beta",
    "num_generations": "algorithm.generations",
    "mask_truncated_completions": "algorithm.maskTruncated",
    "scale_rewards": "algorithm.scaleRewards",
    "temperature": "rollout.temperature",
    "max_completion_length": "rollout.maxCompletionTokens",
    "vllm_importance_sampling_mode": "trainerArgs.vllm_importance_sampling_mode",
    "save_steps": "checkpoints.every",
}
_OPTIONS = {option: option for option in _FIELDS}
_FOR_RETRIEVERS = {
    "Collapsed": "Lower {learning_rate} or algorithm.alpha.",
    "RewardHacking": "Picks get greedier as the temperature falls, and few questions are learned by heart. "
    "Judge by the benchmark, and train on more questions.",
    "NotImproving": "Check that retrieval.picks can cover the gold passages, and try a higher "
    "{learning_rate} or a larger batch.",
}


def way_back(history: History, last_sound_step: int, chosen: int | None = None) -> str:
    """Writes the advice on which checkpoint to go back to.

    It names only one that exists: the `chosen`, or else the newest sound one.
    """
    if history.checkpoints is None:
        return f"Go back to a checkpoint of step {last_sound_step} or before, if you have one."
    step = chosen or max((step for step in history.checkpoints if step <= last_sound_step), default=None)
    if step is None:
        return "No checkpoint from before that is left, so start again."
    return f"Go back to the checkpoint of step {step}" + (", with resumeFrom." if history.spec else ".")


def finding(
    history: History, reason: FindingReason, evidence: str, advice: str, since_step: int | None = None
) -> Finding:
    """Builds a finding.

    `advice` names TRL's options in braces. If the message is too long, the evidence is cut.
    """
    if history.spec and history.spec.kind == "RetrieverRun":
        advice = _FOR_RETRIEVERS.get(reason, advice)
    advice = advice.format_map(_FIELDS if history.spec else _OPTIONS)
    room = MAX_FINDING_CHARS - len(advice) - 1
    # Names come from the log, and may hold control codes or halves of characters.
    evidence = evidence if evidence.isprintable() else "".join(filter(str.isprintable, evidence))
    evidence = evidence if len(evidence) <= room else evidence[: room - 3] + "..."
    return Finding(reason=reason, message=f"{evidence} {advice}", since_step=since_step)
