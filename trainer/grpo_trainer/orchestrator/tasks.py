"""The tasks of a GRPORun that has an environment or a workflow."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpo_api.spec import GRPORunSpec
from grpo_trainer.data.prompts import Prompts
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.orchestrator.episodes import Tasks
from grpo_trainer.orchestrator.prompt_order import PromptOrder
from grpo_trainer.rewards.grader import GradingContext


def _puzzles(spec: GRPORunSpec, chat: Chat) -> Tasks:
    rules, size = spec.environment, spec.episodes.groups
    assert rules
    try_out(rules, chat, "spec.environment")

    def jobs(number: int, round_: int) -> list[Job]:
        """The further rounds of dynamic sampling take puzzles from beyond the run's last batch."""
        start = (round_ * spec.batches + number) * size
        return [puzzle_job(rules, at, chat) for at in range(start, start + size)]

    return Tasks(min(spec.batches, 10_000), jobs)


@contextmanager
def tasks_of(
    spec: GRPORunSpec, prompts: Prompts | None, chat: Chat, context: GradingContext
) -> Iterator[Tasks]:
    """`prompts` are those of a workflow."""
    if prompts is None:
        yield _puzzles(spec, chat)
        return
    from grpo_trainer.workflows.playing import player_of  # OpenAI's client takes a second to import

    is_shuffled = spec.trainer_args.shuffle_dataset is not False
    order = PromptOrder(len(prompts.kept), spec.episodes.groups, spec.training.seed, is_shuffled)
    with player_of(spec, chat, context, spec.data.system_prompt) as player:

        def jobs(number: int, round_: int) -> list[Job]:
            chosen = order.replacements(number, round_) if round_ else order.of_batch(number)
            return [player.job(prompts, prompts.kept[at]) for at in chosen]

        yield Tasks(order.batches_per_epoch, jobs, player.services.take_tallies)
