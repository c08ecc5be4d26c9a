"""One episode of an environment."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from grpo_api.base import Json
from grpo_api.environments import Environment, Game
from grpo_api.episodes import Ending
from grpo_trainer.core.episode import DEFAULT_ROLE, Verdict
from grpo_trainer.environments import TextEnvironment, Transition, turns
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job, Try


@dataclass
class Turn:
    observation: str
    actions_left: int
    completion_ids: Sequence[int] = ()
    reply: str = ""
    reward: float = 0.0
    """The environment's. The model never sees the penalty."""


class History:
    """The turns so far, and the prompt for the last. Replies stay in the tokens that were sampled."""

    def __init__(self, rules: Environment, game: Game, environment: TextEnvironment, chat: Chat) -> None:
        self._rules, self._game, self._chat = rules, game, chat
        self._introduction = turns.introduction(rules, game, environment.instruction, environment.actions)
        self.turns: list[Turn] = []

    def _prompt(self) -> tuple[list[Json], list[int]]:
        rules, chat, tag = self._rules, self._chat, turns.opening_tag(self._rules)
        asked = [
            turns.question(rules, self._game, number, turn.observation, turn.actions_left)
            for number, turn in enumerate(self.turns, 1)
        ]
        messages = [{"role": "system", "content": rules.system_prompt}] * bool(rules.system_prompt)
        messages.append({"role": "user", "content": f"{self._introduction}\n\n{asked[0]}"})
        ids = list(chat.opening(messages, prefill=tag))
        for turn, text in zip(self.turns, asked[1:], strict=False):
            following = {"role": "user", "content": f"Reward: {turn.reward:g}\n\n{text}"}
            messages += [{"role": "assistant", "content": turn.reply}, following]
            ids += [*turn.completion_ids, *chat.bridge(turn.completion_ids, [following], prefill=tag)]
        return messages, ids

    def prompt(self) -> tuple[list[Json], list[int]]:
        """Forgets turns for the window and for the limit, which the last one alone may still pass."""
        del self.turns[: -(self._rules.context_turns or len(self.turns))]
        while len((prompt := self._prompt())[1]) > self._rules.max_prompt_tokens and len(self.turns) > 1:
            del self.turns[0]
        return prompt


def checked_observation(observation: object) -> str:
    if not isinstance(observation, str):
        raise TypeError(f"an observation must be text, not {type(observation).__name__}")
    return observation


def checked(transition: object) -> Transition:
    if not isinstance(transition, Transition):
        raise TypeError(f"step must return a Transition, not {type(transition).__name__}")
    checked_observation(transition.observation)
    if not math.isfinite(transition.reward):
        raise ValueError(f"step gave the reward {transition.reward}; it must be finite")
    return transition


def _act(environment: TextEnvironment, asked: Sequence[str], most: int) -> tuple[list[Transition], bool]:
    """What the known actions did, and whether the turn earns the format penalty."""
    exact = list(environment.actions or ())
    names = {name.casefold(): name for name in exact}
    matched = [a if a in exact else names[a.casefold()] for a in asked if a.casefold() in names]
    known = matched if names else list(asked)
    done: list[Transition] = []
    for action in known[:most]:
        done.append(checked(environment.step(action)))
        if done[-1].is_over:
            break
    return done, not known or len(known) < len(asked) or not all(each.is_valid for each in done)


def play(rules: Environment, game: Game, seed: int, chat: Chat, attempt: Try) -> Verdict:
    # With thinking, the model may write the closing tag before its real answer.
    stop, tag = () if rules.think else (turns.ANSWER_END,), turns.opening_tag(rules)
    ending: Ending = "MaxTurns"
    last, left, counts = None, game.action_budget, Counter[str]()
    trajectory = attempt.trajectory(DEFAULT_ROLE)
    with opened(game) as environment:
        observation = checked_observation(environment.reset(seed))
        history = History(rules, game, environment, chat)
        for _ in range(rules.max_turns):
            history.turns.append(turn := Turn(observation, left))
            messages, ids = history.prompt()
            if len(ids) > rules.max_prompt_tokens:
                ending = "PromptTooLong"
                break
            rollout = attempt.sample(trajectory, ids, stop=stop).result()
            turn.completion_ids, turn.reply = rollout.completion_ids, tag + chat.text(rollout.completion_ids)
            step = trajectory.add(messages, rollout, turn.reply)
            done, is_malformed = _act(environment, turns.actions_in(turn.reply, rules), left)
            turn.reward, left = math.fsum(each.reward for each in done), left - len(done)
            step.reward = turn.reward + rules.format_penalty * is_malformed
            if done:
                last, observation = done[-1], done[-1].observation
                counts.update(valid=bool(last.is_valid), effective=bool(last.is_effective))
            if (last and last.is_over) or not left:
                ending = "Done" if last and last.is_over else "MaxActions"
                break
    if not trajectory.steps:
        return Verdict(ending)
    trajectory.reward = math.fsum(step.reward or 0 for step in trajectory.steps)
    metrics = {
        "actions": float(game.action_budget - left),
        "valid_actions": counts["valid"] / len(trajectory.steps),
        "effective_actions": counts["effective"] / len(trajectory.steps),
    }
    return Verdict(ending, bool(last and last.is_over and last.is_success), metrics)


def puzzle_job(rules: Environment, number: int, chat: Chat) -> Job:
    game, seed = rules.puzzle(number)
    return Job(f"{game.label}/{seed}", game.label, partial(play, rules, game, seed, chat))
