"""What the environments of a process reach outside it: the sandbox, and OpenEnv servers."""

import threading
from typing import Self

from grpo_api.environments import Game
from grpo_api.service_keys import KeyRef
from grpo_trainer.environments.openenv.server import Server
from grpo_trainer.environments.reasoning.examiner import Examiner
from grpo_trainer.rewards.samples import GradingContext


class Services:
    """Nothing is opened before an environment needs it. The context has the router, the keys and how long
    an outage is waited for.
    """

    def __init__(self, context: GradingContext) -> None:
        self._context, self._lock = context, threading.Lock()
        self._servers: dict[tuple[str | None, KeyRef | None], Server] = {}
        self.examiner = Examiner(context)

    def server(self, game: Game) -> Server:
        with self._lock:
            if (key := (game.url, game.key_ref)) not in self._servers:
                self._servers[key] = Server(game, self._context)
            return self._servers[key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.examiner.close()
        for server in list(self._servers.values()):
            server.close()
