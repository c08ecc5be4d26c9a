"""Turns what the worker says of an episode into its trajectories' rewards and a verdict."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from grpo_api.episodes import RewardedEnding
from grpo_api.redaction import redacted
from grpo_trainer.core.episode import Verdict
from grpo_trainer.episodes.metrics import OWN_NAMES
from grpo_trainer.workflows.endpoint import Conversation
from grpo_trainer.workflows.outcomes import MAX_METRICS
from grpo_trainer.workflows.task_sets.protocol import Failure, Played, Scored

_ENDINGS: dict[str | None, RewardedEnding] = {
    "max_turns": "MaxTurns",
    "max_input_tokens": "PromptTooLong",
    "max_total_tokens": "PromptTooLong",
    "max_output_tokens": "ReplyTooLong",
}


def _metrics(traces: Sequence[Scored]) -> dict[str, float]:
    values = defaultdict(list)
    for trace in traces:
        for name, value in trace.rewards.items():
            values[f"rewards/{name[:64]}"].append(value)
        for name, value in trace.metrics.items():
            values[f"task_{name}" if name in OWN_NAMES else name[:64]].append(value)
    return {name: fmean(each) for name, each in list(values.items())[:MAX_METRICS]}


def _ending(trace: Scored, conversation: Conversation) -> RewardedEnding:
    if conversation.has_overflowed:
        return "PromptTooLong"
    is_cut = any(turn.is_cut for turn in conversation.trajectory.steps)
    return _ENDINGS.get(trace.stop_condition, "ReplyTooLong" if is_cut else "Done")


def _failed(failure: Failure) -> Verdict:
    return Verdict(
        "Error", error=redacted(failure.message), blame="service" if failure.is_outage else "model"
    )


def verdict_of(played: Played, conversations: Mapping[str, Conversation], success_reward: float) -> Verdict:
    """`conversations` are by the id of their trace, in the order of their first calls."""
    failures = [each for each in (*(trace.failure for trace in played.traces), played.failure) if each]
    if outage := next((each for each in failures if each.is_outage), None):
        return _failed(outage)
    by_id = {trace.trace: trace for trace in played.traces if trace.is_trainable}
    trained = [
        (by_id[key], each) for key, each in conversations.items() if key in by_id and each.trajectory.steps
    ]
    if not trained and any(each.has_overflowed for each in conversations.values()):
        error = "The first prompt has more tokens than spec.workflow.taskset.maxPromptTokens."
        return Verdict("PromptTooLong", error=error)
    flawed = sum(trace.failure is not None for trace, _ in trained)
    counted = [(trace, each) for trace, each in trained if trace.failure or trace.reward is not None]
    # One of several attempts can fail alone. Any other failure leaves the rewards in doubt.
    if len(failures) > flawed or 0 < flawed == len(counted):
        return _failed(failures[0])
    if not counted:
        return Verdict("Done", error="The task set gave no reward to an agent that the model had played.")
    for trace, conversation in counted:
        conversation.trajectory.reward = trace.reward or 0.0
        conversation.trajectory.flaw = "failed" if trace.failure else None
    last, conversation = counted[-1]
    is_success = last.reward is not None and last.reward >= success_reward
    return Verdict(_ending(last, conversation), is_success, _metrics([trace for trace, _ in counted]))
