"""Tries a run's environments, or loads its workflow."""

from grpo_api.benchmarks import Benchmark
from grpo_api.environments import Environment, Game
from grpo_api.preflight import Check
from grpo_api.service_keys import key_variables
from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.held_out import held_out_prompts
from grpo_trainer.environments import overlap
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.environments.services import Services
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.verdicts import passed, warning
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.failures import describe

_PUZZLES_TRIED, _PUZZLES_COMPARED, _PUZZLES_GRADED = 32, 2000, 4
_NONSENSE = "no idea"


def _out_of_reach(rules: Environment, context: GradingContext) -> str | None:
    """Says why these environments cannot be tried from here, if they cannot."""
    if rules.uses_sessions and not context.sandbox_url:
        return "Reasoning Gym's tasks were not tried, as this check has no sandbox."
    for game in rules.mix:
        if game.key_ref and game.key_ref not in context.service_keys:
            return (
                f"{game.label} was not tried, as its token is in the Secret {game.secret_name}. To check it "
                f"here, add that Secret to the file or set {key_variables([game.key_ref])[game.key_ref]}."
            )
    return None


def _accepts_nonsense(game: Game, services: Services) -> bool:
    for seed in range(_PUZZLES_GRADED):
        with opened(game, services) as environment:
            environment.reset(seed)
            if environment.step(_NONSENSE).is_success:
                return True
    return False


def check_environment(spec: GRPORunSpec, chat: Chat, context: GradingContext) -> list[Check]:
    rules = spec.environment
    assert rules
    if reason := _out_of_reach(rules, context):
        return [warning("episodes", "NotChecked", reason)]
    with Services(context) as services:
        lengths = try_out(rules, chat, "spec.environment", services)
        first, again = (
            [overlap.first_look(rules, number, services) for number in range(_PUZZLES_TRIED)]
            for _ in range(2)
        )
        lax = [game.label for game in rules.mix if game.is_one_question and _accepts_nonsense(game, services)]
    if lax:
        message = f"The grader of {lax[0]} gives full marks to {_NONSENSE!r}. Train on another task."
        return [warning("episodes", "WeakGrader", message)]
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


def check_played(
    benchmark: Benchmark, spec: GRPORunSpec | None, tokenizer: object, context: GradingContext
) -> Check:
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
        for each in (rules, *(spec.environments if spec else ())):
            if reason := _out_of_reach(each, context):
                return warning("benchmarks", "NotChecked", f"{benchmark.label}: {reason}")
        with Services(context) as services:
            chat = Chat(tokenizer, benchmark.chat_template_args)
            try_out(rules, chat, f"benchmark {benchmark.label}: environment", services)
            if not (spec and spec.environments):
                return passed("benchmarks", f"{benchmark.label}: every environment starts.")
            numbers = range(min(benchmark.limit or 0, _PUZZLES_COMPARED))
            looks = [overlap.first_look(rules, number, services) for number in numbers]
            shared = overlap.with_training(looks, spec, services)
    except Exception as cause:
        return warning("benchmarks", describe(cause, 0).reason, str(cause))
    if not any(shared.is_seen):
        return passed("benchmarks", f"{benchmark.label}: {shared}.")
    fix = "Its score is then not that of unseen puzzles. Use harder puzzles, of which there are more."
    return warning("benchmarks", "PuzzlesInTraining", f"{benchmark.label}: {shared}. {fix}")
