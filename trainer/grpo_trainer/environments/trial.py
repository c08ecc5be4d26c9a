"""Tries each environment once, so that one which cannot work is found before any episode is lost."""

from grpo_api.environments import Environment, Game
from grpo_api.errors import Outage
from grpo_trainer.core.errors import RewardError, RunFailure, SandboxUnavailable
from grpo_trainer.environments.catalogue import ELSEWHERE, opened
from grpo_trainer.environments.history import History
from grpo_trainer.environments.playing import checked_observation, checked_transition
from grpo_trainer.environments.services import Services
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.errors import error_summary


def _first_prompt_length(rules: Environment, game: Game, seed: int, chat: Chat, services: Services) -> int:
    with opened(game, services) as environment:
        observation = checked_observation(environment.reset(seed))
        history = History(rules, game, environment, chat)
        history.begin_turn(observation, game.action_budget)
        if environment.actions:
            checked_transition(environment.step(environment.actions[0]))
        return len(history.prompt_ids)


def try_out(rules: Environment, chat: Chat, where: str, services: Services) -> dict[str, int]:
    """Counts the tokens of each environment's first prompt. Raises RunFailure, or Outage."""
    lengths, number = {}, 0
    for at, game in enumerate(rules.mix):
        try:
            lengths[game.label] = _first_prompt_length(rules, game, rules.puzzle(number)[1], chat, services)
        except RunFailure:
            raise
        except (Exception, SystemExit) as error:
            if game.name in ELSEWHERE and isinstance(error, Outage | SandboxUnavailable):
                raise Outage(f"{where}.mix[{at}]: {error}") from None
            if game.name in ELSEWHERE and isinstance(error, RewardError):
                raise RunFailure(
                    "EnvironmentFailed", f"{where}.mix[{at}]: {str(error).rstrip('.')}."
                ) from None
            message = f"{where}.mix[{at}]: {game.label} cannot be played: {error_summary(error)}."
            if isinstance(error, ImportError):
                message += " Its module must be in the image, in its configMap or on PYTHONPATH."
            raise RunFailure("EnvironmentFailed", message) from error
        if (count := lengths[game.label]) > rules.max_prompt_tokens:
            message = f"the first prompt of {game.label} has {count} tokens. Raise it."
            raise RunFailure("InvalidSpec", f"{where}.maxPromptTokens: {message}")
        number += game.weight
    if rules.max_turns > 1:
        chat.bridge([0], [{"role": "user", "content": "."}])
    return lengths
