"""Builds the prompts of an episode of an environment."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_api.base import Json
from grpo_api.environments import Environment, Game
from grpo_trainer.data.tool_output import OUTPUT_KEY
from grpo_trainer.environments import TextEnvironment, turns
from grpo_trainer.episodes.chat import Chat


@dataclass
class Exchange:
    """This is what the model was shown in one turn, and what came of its reply."""

    observation: str
    actions_left: int
    completion_ids: Sequence[int] = ()
    reply: str = ""
    reward: float = 0.0
    """This is the environment's reward. The model never sees the penalty."""


class History:
    """This holds the turns so far, and the prompt for the last. Replies stay in the sampled tokens."""

    def __init__(self, rules: Environment, game: Game, environment: TextEnvironment, chat: Chat) -> None:
        self._rules, self._game, self._chat = rules, game, chat
        self._introduction = turns.introduction(rules, game, environment.instruction, environment.actions)
        self._exchanges: list[Exchange] = []
        self.messages: list[Json] = []
        self.prompt_ids: list[int] = []
        """Each turn makes a new list, so a request may keep it."""

    @property
    def last(self) -> Exchange:
        return self._exchanges[-1]

    def begin_turn(self, observation: str, actions_left: int) -> None:
        """Adds a turn, and drops old ones for the window and the limit, which the last alone may pass."""
        rules = self._rules
        self._exchanges.append(Exchange(observation, actions_left))
        if rules.context_turns and len(self._exchanges) > rules.context_turns:
            self._drop_oldest()
        else:
            self._extend_prompt(len(self._exchanges) - 1)
        while len(self.prompt_ids) > rules.max_prompt_tokens and len(self._exchanges) > 1:
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        """The other turns get new numbers, so the prompt is built anew."""
        del self._exchanges[0]
        self._extend_prompt(0)

    def _guarded(self, message: Json, exchange: Exchange) -> Json:
        """A server may echo the model or quote the web, so what it shows is read as a tool's output is."""
        return message | {OUTPUT_KEY: exchange.observation} if self._game.name == "openenv" else message

    def _extend_prompt(self, start: int) -> None:
        """Adds the turns from `start` on to the prompt, which holds those before."""
        rules, chat, tag = self._rules, self._chat, turns.opening_tag(self._rules)
        messages, ids = (list(self.messages), list(self.prompt_ids)) if start else ([], [])
        for at, exchange in enumerate(self._exchanges[start:], start):
            question = turns.question(rules, self._game, at + 1, exchange.observation, exchange.actions_left)
            if at == 0:
                if rules.system_prompt:
                    messages.append({"role": "system", "content": rules.system_prompt})
                messages.append({"role": "user", "content": f"{self._introduction}\n\n{question}"})
                ids += chat.opening([*messages[:-1], self._guarded(messages[-1], exchange)], prefill=tag)
            else:
                before = self._exchanges[at - 1]
                following = {"role": "user", "content": f"Reward: {before.reward:g}\n\n{question}"}
                messages += [{"role": "assistant", "content": before.reply}, following]
                bridge = chat.bridge(before.completion_ids, [self._guarded(following, exchange)], prefill=tag)
                ids += [*before.completion_ids, *bridge]
        self.messages, self.prompt_ids = messages, ids
