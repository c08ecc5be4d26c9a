"""Tries a run's environments, or loads its workflow."""

from grpo_api.benchmarks import Benchmark
from grpo_api.preflight import Check
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.held_out import held_out_prompts
from grpo_trainer.environments import overlap
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.verdicts import passed, warning
from grpo_trainer.runtime.failures import describe

_PUZZLES_TRIED, _PUZZLES_COMPARED = 32, 2000


def check_environment(spec: GRPORunSpec, chat: Chat) -> list[Check]:
    rules = spec.environment
    assert rules
    lengths = try_out(rules, chat, "spec.environment")
    first, again = ([overlap.first_look(rules, number) for number in range(_PUZZLES_TRIED)] for _ in range(2))
    if differing := [rules.puzzle(n)[0].label for n in range(_PUZZLES_TRIED) if first[n] != again[n]]:
        message = (
            f"{differing[0]} gives another puzzle for the same seed, so the episodes of a group cannot be "
            "compared. Draw all that is random from the seed that `reset` gets."
        )
        return [warning("episodes", "Unseeded", message)]
    prompts = ", ".join(f"{label} {count}" for label, count in lengths.items())
    return [
        passed(
            "episodes",
            f"Every environment starts, and repeats its puzzles. Tokens of a first prompt: {prompts}.",
        )
    ]


def check_workflow(spec: GRPORunSpec) -> Check:
    from grpo_trainer.workflows.playing import function_of

    assert spec.workflow
    function_of(spec.workflow, None)
    return passed("episodes", f"The workflow {spec.workflow.function or spec.workflow.name} can be called.")


def check_played(benchmark: Benchmark, spec: GRPORunSpec | None, tokenizer: object) -> Check:
    """Checks a benchmark that is played as episodes.

    It only ever warns, since the benchmark's pods may have other volumes and code.
    """
    try:
        if (rules := benchmark.environment) is None:
            assert spec
            if (own := spec.for_benchmark(benchmark)).taskset:
                from grpo_trainer.preflight.task_sets import check_held_out_tasks

                return check_held_out_tasks(benchmark, own, tokenizer)
            count = len(held_out_prompts(benchmark, own, tokenizer).kept)
            return passed("benchmarks", f"{benchmark.label}: {count:,} rows can be used.")
        try_out(
            rules, Chat(tokenizer, benchmark.chat_template_args), f"benchmark {benchmark.label}: environment"
        )
        if not (spec and spec.environments):
            return passed("benchmarks", f"{benchmark.label}: every environment starts.")
        looks = [overlap.first_look(rules, n) for n in range(min(benchmark.limit or 0, _PUZZLES_COMPARED))]
        shared = overlap.with_training(looks, spec)
    except Exception as cause:
        return warning("benchmarks", describe(cause, 0).reason, str(cause))
    if not any(shared.is_seen):
        return passed("benchmarks", f"{benchmark.label}: {shared}.")
    fix = "Its score is then not that of unseen puzzles. Use harder puzzles, of which there are more."
    return warning("benchmarks", "PuzzlesInTraining", f"{benchmark.label}: {shared}. {fix}")
