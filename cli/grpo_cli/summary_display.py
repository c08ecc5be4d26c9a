"""Shows a benchmark's summary in a terminal."""

from typing import TYPE_CHECKING

from grpo_api.gains import verdict_of
from grpo_api.retrieval import RETRIEVAL_SCORES

if TYPE_CHECKING:
    from grpo_trainer.benchmarks.folder import Summary

_NOTES = {
    "empty_prompts": "rows had no prompt, and were skipped",
    "unjudged_problems": "problems could not be judged, and are not in the score",
    "prompts_too_long": "prompts did not fit the model's context, and count as unanswered",
    "clamped": "completions had their limit lowered to fit the model's context",
    "truncated": "completions were cut off at their limit",
    "no_answer": "completions gave no final answer that can be read",
    "no_code": "completions had no code block",
    "compile_errors": "programs did not compile",
    "code_timeouts": "programs ran out of time",
    "no_value": "answers got None from the reward, and count as wrong",
    "reward_errors": "answers made the reward fail, and count as wrong",
    "reward_timeouts": "answers made the reward time out, and count as wrong",
    "judge_unreadable": "answers got no clear score from the judge, and count as wrong",
    "judge_rejections": "answers were rejected by the judge's endpoint, and count as wrong",
    "judge_timeouts": "answers took the judge too long, and count as wrong",
    "repeated_problems": "rows repeat an earlier one, and count as more samples of it",
    "repeated_puzzles": "puzzles repeat an earlier one, and count as more samples of it",
    "error_episodes": "episodes raised an error after a reply, and count as failures",
    "timed_out_episodes": "episodes timed out, and count as failures",
    "prompt_too_long_episodes": "episodes outgrew their prompt limit, and count as failures",
    "unjudged_episodes": "episodes could not be judged whatever the model said, and are not in the score",
    "outages": "episodes met an outage, and are not in the score",
}


def for_people(summary: "Summary") -> str:
    is_retrieval = any(name in RETRIEVAL_SCORES for name in summary.means or ())
    counted = "questions" if is_retrieval else f"problems, {summary.completions} completions"
    lines = [
        f"{summary.benchmark}: {summary.score:.3f} ± {summary.stderr:.3f} ({summary.problem_count} {counted})"
    ]
    if summary.means:
        lines.append(", ".join(f"{name} {mean:.3f}" for name, mean in summary.means.items()))
    if verdict := verdict_of(summary.gain_low, summary.gain_high):
        lines.append(
            f"gain {summary.gain:+.3f} on {summary.paired_problems} problems, 95% interval "
            f"{summary.gain_low:+.3f} to {summary.gain_high:+.3f}: {verdict.lower()}"
        )
    if summary.baselines:
        lines += [*summary.comparisons, f"similarity is that of {summary.baseline_encoder}"]
    if summary.problems_in_training:
        unseen = "" if summary.score_on_unseen is None else f"; the rest score {summary.score_on_unseen:.3f}"
        lines.append(f"{summary.problems_in_training} problems are in training too{unseen}")
    if len(summary.pass_at_k) > 1:
        lines.append(", ".join(f"pass@{k} {rate:.3f}" for k, rate in summary.pass_at_k.items()))
    lines += [
        f"{count} {_NOTES.get(event, event.replace('_', ' '))}" for event, count in summary.counts.items()
    ]
    return "\n  ".join(lines)
