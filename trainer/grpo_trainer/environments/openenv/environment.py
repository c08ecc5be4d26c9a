"""A session at an OpenEnv server as an environment."""

import contextlib
from collections.abc import Sequence

from pydantic import BaseModel, ValidationError

from grpo_api.base import Json
from grpo_api.environments import Game
from grpo_api.errors import Outage
from grpo_trainer.core.errors import RewardError
from grpo_trainer.environments import Transition
from grpo_trainer.environments.openenv import observations
from grpo_trainer.environments.openenv.actions import (
    ActionForm,
    ToolCall,
    Unreadable,
    form_of,
    takes_tool_calls,
)
from grpo_trainer.environments.openenv.protocol import Message
from grpo_trainer.environments.openenv.server import Server

_REFUSALS = ("VALIDATION_ERROR", "EXECUTION_ERROR", "INVALID_JSON")
_LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}


class _Observed(BaseModel):
    observation: Json
    reward: float | None = None
    done: bool = False


class OpenEnv:
    def __init__(self, game: Game, server: Server) -> None:
        self._game, self._last = game, ""
        with contextlib.ExitStack() as stack:
            self._session = stack.enter_context(server.session())
            self._description = server.description
            self._form: ActionForm = ToolCall([])
            if game.action_fields or not takes_tool_calls(self._description.action_schema):
                self._form = form_of(self._description.action_schema, game.action_fields)
            self.close = stack.pop_all().close

    @property
    def instruction(self) -> str:
        """The spec's instruction replaces the server's summary, and not the form of an action."""
        return f"{self._game.instruction or self._description.summary}\n{self._form.explanation}".strip()

    @property
    def actions(self) -> Sequence[str] | None:
        return self._game.actions or self._form.names

    def reset(self, seed: int) -> str:
        options, chosen = self._game.options or {}, self._game.observation_fields
        if "seed" in options:
            raise RewardError("options: remove seed. Each puzzle has a seed of its own, from firstSeed on")
        answer = self._session.ask("reset", options | {"seed": seed})
        if answer.error_code:
            reason = observations.reason_in(answer.data)
            raise RewardError(f"options: the server's reset failed ({reason}). Check them, and its log")
        observation = self._read(answer).observation
        if isinstance(self._form, ToolCall):  # they may depend on the puzzle
            self._form = ToolCall(self._tools())
        known = {*observation, *self._description.observation_fields}
        if unknown := [name for name in chosen or () if name not in known]:
            raise RewardError(
                f"observationFields: the server sends no {unknown[0]}. It sends {', '.join(sorted(known))}"
            )
        self._last = observations.shown(observation, chosen)
        return self._last

    def _tools(self) -> list[Json]:
        listed = self._session.ask("mcp", _LIST_TOOLS).data
        tools: list[Json] = (listed.get("result") or {}).get("tools") or []
        if not tools:
            raise RewardError(
                "url: the server's actions have no fields, and it lists no tools. Pass the class of its "
                "actions to create_app"
            )
        return tools

    def _read(self, answer: Message) -> _Observed:
        try:
            return _Observed.model_validate(answer.data)
        except ValidationError:
            raise Outage(f"the OpenEnv server at {self._game.url} sent no observation") from None

    def _refused(self, reason: str) -> Transition:
        observation = f"The action was refused: {reason}\n{self._last}"
        return Transition(observation, is_valid=False, is_effective=False)

    def _has_won(self, observed: _Observed) -> bool:
        threshold, observation = self._game.success_reward, observed.observation
        if threshold is None:
            fields = (observation.get("metadata") or {}) | observation
            if isinstance(verdict := fields.get("is_success", fields.get("success")), bool):
                return verdict
        return (observed.reward or 0) >= (1 if threshold is None else threshold)

    def step(self, action: str) -> Transition:
        try:
            answer = self._session.ask("step", self._form.action(action))
        except Unreadable as error:
            return self._refused(str(error))
        if answer.error_code in _REFUSALS:
            return self._refused(observations.reason_in(answer.data))
        if answer.error_code:
            # A server ends the session when a validator of its own refuses an action. Were that an outage,
            # the model could leave an episode that goes badly.
            raise ValueError(f"the action ended the session: {observations.reason_in(answer.data)}")
        observed, before = self._read(answer), self._last
        failure = observed.observation.get("error") if isinstance(self._form, ToolCall) else None
        if isinstance(failure, dict) and failure.get("error_type") == "transport_error":
            raise Outage(f"the OpenEnv server at {self._game.url} lost its tools: {failure.get('message')}")
        self._last = observations.shown(observed.observation, self._game.observation_fields)
        return Transition(
            self._last,
            observed.reward or 0.0,
            is_over=observed.done,
            is_success=observed.done and self._has_won(observed),
            is_valid=not failure,
            is_effective=self._last != before,
        )
