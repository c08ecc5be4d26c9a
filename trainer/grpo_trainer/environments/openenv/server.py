"""Gets sessions at an OpenEnv server, through outages and while it is full."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from grpo_api.base import Json
from grpo_api.environments import Game
from grpo_api.errors import Outage
from grpo_api.service_keys import key_variables
from grpo_trainer.core.errors import RewardError
from grpo_trainer.environments.openenv.protocol import Client, Connection, Message
from grpo_trainer.hosted import is_usable_key
from grpo_trainer.rewards.samples import GradingContext
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.runtime.outage_wait import OutageWait
from grpo_trainer.runtime.playing_now import EPISODE, waiting

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2
_ANSWER_SECONDS = 600


class _Full(Outage):
    """The server has no place for another session."""


@dataclass(frozen=True)
class Description:
    """This is what a server says of its environment."""

    summary: str
    action_schema: Json
    observation_fields: list[str]


class Session:
    def __init__(self, connection: Connection, loop: BackgroundLoop) -> None:
        self._connection, self._loop = connection, loop

    def ask(self, kind: str, data: Json) -> Message:
        """An episode's step has no limit but the episode's own, as the model may have caused its length."""
        seconds = None if kind == "step" and EPISODE.get() else _ANSWER_SECONDS
        return self._loop.wait(self._connection.ask({"type": kind, "data": data}, seconds))


def _token(game: Game, context: GradingContext) -> str | None:
    if (ref := game.key_ref) is None:
        return None
    if not is_usable_key(token := context.service_keys.get(ref, "")):
        raise RewardError(
            f"secretName: there is no token, or it has spaces or other than ASCII. Put it in the Secret "
            f"{game.secret_name} under {ref.name}, or on this machine in {key_variables([ref])[ref]}"
        )
    return token


class Server:
    """Any thread may use it. Of the episodes that wait, one knocks at the server, and the rest queue."""

    def __init__(self, game: Game, context: GradingContext) -> None:
        self._client, self._context = Client(game.url or "", _token(game, context)), context
        self._loop = BackgroundLoop()
        self._queue, self._place_freed = threading.Lock(), threading.Event()
        self._description: Description | None = None
        self._has_been_full = self._is_closed = False

    @property
    def description(self) -> Description:
        assert self._description, "it is read for the first session"
        return self._description

    @contextlib.contextmanager
    def session(self) -> Iterator[Session]:
        """Waits for a place, which costs the episode no time. A session that is lost raises Outage."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._place_freed.set)
            with waiting():
                connection = self._admitted(stack)
            yield Session(connection, self._loop)

    def _admitted(self, stack: contextlib.ExitStack) -> Connection:
        if not self._queue.locked():
            with contextlib.suppress(Outage):
                return self._knock(stack)
        reason = f"Episodes wait for the OpenEnv server at {self._client.url}, which is full or away."
        with waiting(reason), self._queue:
            return self._knock_patiently(stack)

    def _knock_patiently(self, stack: contextlib.ExitStack) -> Connection:
        pause = _FIRST_PAUSE_SECONDS
        with OutageWait(self._context.on_wait, self._context.max_wait_seconds, Outage) as wait:
            while True:
                self._place_freed.clear()
                try:
                    return self._knock(stack)
                except _Full as full:
                    wait.end()
                    self._note(full)
                except Outage as outage:
                    wait.report(str(outage))
                self._place_freed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _note(self, full: _Full) -> None:
        if not self._has_been_full:
            self._has_been_full = True
            logger.warning("Episodes take turns, as %s. Raise its max_concurrent_envs for speed.", full)

    def _knock(self, stack: contextlib.ExitStack) -> Connection:
        """Tries once. A session that it gets is closed with the stack."""
        if self._is_closed:
            raise RewardError("the run is over")
        connection = Connection(self._client)
        with contextlib.ExitStack() as attempt:
            attempt.callback(lambda: self._loop.wait(connection.close()))
            self._loop.wait(self._enter(connection))
            stack.enter_context(attempt.pop_all())
        return connection

    async def _enter(self, connection: Connection) -> None:
        self._description = self._description or await self._describe()
        await connection.open()
        # A server says nothing to a client that it admits, so it is asked something that changes nothing.
        answer = await connection.ask({"type": "state"}, _ANSWER_SECONDS)
        if answer.error_code == "CAPACITY_REACHED":
            places = answer.data.get("max_sessions")
            raise _Full(f"the OpenEnv server at {self._client.url} has places for only {places}")
        if answer.error_code in ("FACTORY_ERROR", "SESSION_ERROR"):
            raise self._client.lost(f"cannot start a session ({answer.data.get('message')})")

    async def _describe(self) -> Description:
        schemas, summary = await self._client.get("/schema"), ""
        if not isinstance(schemas.get("action"), dict):
            raise RewardError(f"url: {self._client.url}/schema has no action. Give an OpenEnv server's root")
        with contextlib.suppress(RewardError):  # a proxy may not pass it
            summary = (await self._client.get("/metadata")).get("description") or ""
        observed = schemas.get("observation", {}).get("properties", {})
        return Description(str(summary), schemas["action"], list(observed))

    def close(self) -> None:
        self._is_closed = True
        self._loop.wait(self._client.close())
        self._loop.close()
