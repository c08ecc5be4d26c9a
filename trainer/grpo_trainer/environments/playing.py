"""Plays one episode of an environment."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future

from grpo_api.environments import Environment, Game
from grpo_api.episodes import Ending
from grpo_trainer.core.episode import DEFAULT_ROLE, Verdict
from grpo_trainer.core.rollout import Rollout
from grpo_trainer.environments import TextEnvironment, Transition, turns
from grpo_trainer.environments.catalogue import NEVER_BLOCK, opened
from grpo_trainer.environments.history import History
from grpo_trainer.environments.services import Services
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job, LiveEpisode


def checked_observation(observation: object) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"an observation must be text, not {type(observation).__name__}")
    return observation


def checked_transition(transition: object) -> Transition:
    if not isinstance(transition, Transition):
        raise TypeError(f"step must return a Transition, not {type(transition).__name__}")
    checked_observation(transition.observation)
    if not math.isfinite(transition.reward):
        raise ValueError(f"step gave the reward {transition.reward}; it must be finite")
    return transition


def _act(environment: TextEnvironment, actions: Sequence[str], budget: int) -> tuple[list[Transition], bool]:
    """Plays the known actions. Returns what they did, and whether the turn earns the format penalty."""
    exact = list(environment.actions or ())
    names = {name.casefold(): name for name in exact}
    matched = [a if a in exact else names[a.casefold()] for a in actions if a.casefold() in names]
    known = matched if names else list(actions)
    transitions: list[Transition] = []
    for action in known[:budget]:
        transitions.append(checked_transition(environment.step(action)))
        if transitions[-1].is_over:
            break
    has_unknown = not known or len(known) < len(actions)
    return transitions, has_unknown or not all(each.is_valid for each in transitions)


class _Puzzle:
    """This is a puzzle being played. It never waits for the model, so a thread or a loop can drive it."""

    def __init__(
        self,
        rules: Environment,
        game: Game,
        seed: int,
        chat: Chat,
        environment: TextEnvironment,
        episode: LiveEpisode,
        max_tokens: int | None,
    ) -> None:
        self._rules, self._game, self._chat = rules, game, chat
        self._environment, self._episode, self._max_tokens = environment, episode, max_tokens
        self._trajectory = episode.trajectory(DEFAULT_ROLE)
        self._observation = checked_observation(environment.reset(seed))
        self._history = History(rules, game, environment, chat)
        self._actions_left, self._counts = game.action_budget, Counter[str]()
        self._ending: Ending | None = None
        self._is_success = False

    def next_reply(self) -> Future[Rollout] | None:
        """Asks the model for its next turn. Returns None once the episode has ended."""
        if self._ending:
            return None
        self._history.begin_turn(self._observation, self._actions_left)
        if len(self._history.prompt_ids) > self._rules.max_prompt_tokens:
            self._ending = "PromptTooLong"
            return None
        # With thinking, the model may write the closing tag before its real answer.
        stop = () if self._rules.think else (turns.ANSWER_END,)
        return self._episode.sample(
            self._trajectory, self._history.prompt_ids, max_tokens=self._max_tokens, stop=stop
        )

    def take_turn(self, rollout: Rollout) -> None:
        rules, exchange = self._rules, self._history.last
        exchange.completion_ids = rollout.completion_ids
        exchange.reply = turns.opening_tag(rules) + self._chat.text(rollout.completion_ids)
        turn = self._trajectory.add(self._history.messages, rollout, exchange.reply)
        actions = turns.actions_in(
            exchange.reply, rules, is_whole=turns.takes_whole_answers(rules, self._game)
        )
        transitions, is_malformed = _act(self._environment, actions, self._actions_left)
        self._actions_left -= len(transitions)
        exchange.reward = math.fsum(each.reward for each in transitions)
        turn.reward = exchange.reward + rules.format_penalty if is_malformed else exchange.reward
        last = transitions[-1] if transitions else None
        if last:
            self._observation = last.observation
            self._counts.update(valid=bool(last.is_valid), effective=bool(last.is_effective))
        if last and last.is_over:
            self._ending, self._is_success = "Done", bool(last.is_success)
        elif not self._actions_left:
            self._ending = "MaxActions"
        elif len(self._trajectory.steps) == rules.max_turns or self._game.is_one_question:
            self._ending = "MaxTurns"

    def verdict(self) -> Verdict:
        """Sums up the episode, which has ended, and gives the trajectory its reward."""
        assert self._ending
        played = self._trajectory.steps
        if not played:
            return Verdict(self._ending)
        self._trajectory.reward = math.fsum(turn.reward or 0 for turn in played)
        metrics = {
            "actions": float(self._game.action_budget - self._actions_left),
            "valid_actions": self._counts["valid"] / len(played),
            "effective_actions": self._counts["effective"] / len(played),
        }
        return Verdict(self._ending, self._is_success, metrics)


def puzzle_job(
    rules: Environment,
    number: int,
    chat: Chat,
    max_tokens: int | None = None,
    services: Services | None = None,
) -> Job:
    """`max_tokens` limits each reply, in place of the sampler's own limit."""
    game, seed = rules.puzzle(number)

    def play(episode: LiveEpisode) -> Verdict:
        with opened(game, services) as environment:
            puzzle = _Puzzle(rules, game, seed, chat, environment, episode, max_tokens)
            while reply := puzzle.next_reply():
                puzzle.take_turn(reply.result())
        return puzzle.verdict()

    async def play_on_shared_loop(episode: LiveEpisode) -> Verdict:
        with opened(game) as environment:
            puzzle = _Puzzle(rules, game, seed, chat, environment, episode, max_tokens)
            while reply := puzzle.next_reply():
                puzzle.take_turn(await asyncio.wrap_future(reply))
        return puzzle.verdict()

    task = f"{game.label}/{seed}"
    return Job(task, game.label, play, play_on_shared_loop if game.name in NEVER_BLOCK else None)
