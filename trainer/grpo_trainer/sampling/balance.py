"""Chooses the server for each request. It does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpo_trainer.sampling.wire import ServerReport

# A cached prefix is worth a server that has this many requests more than twice the least loaded one's.
_SLACK = 32
_GROUPS_REMEMBERED = 65536


@dataclass(eq=False)
class Server:
    """One rank's view of a server."""

    report: ServerReport
    own: int = 0
    """This rank's requests."""
    others: int = 0
    """Those of the other ranks, at its last heartbeat."""
    avoid_until: float = 0

    @property
    def load(self) -> int:
        return self.own + self.others

    def has(self, version: int) -> bool:
        return self.report.version is not None and self.report.version >= version


class Balance:
    """A group stays on the server that has its prefix cached. A new one goes to the least loaded."""

    def __init__(self, rank: int = 0) -> None:
        self._rank = rank
        self._homes: dict[int, Server] = {}

    def forget(self) -> None:
        """New weights empty every cache, so that is when groups move for free, as to a new server."""
        self._homes.clear()

    def choose(self, servers: Sequence[Server], group: int) -> Server:
        # Ranks choose at the same moment, so each breaks ties from another place in the list.
        first = self._rank % len(servers)
        least = min([*servers[first:], *servers[:first]], key=lambda server: server.load)
        home = self._homes.pop(group, None)
        if home is None or home not in servers or home.load > 2 * least.load + _SLACK:
            home = least
        self._homes[group] = home
        if len(self._homes) > _GROUPS_REMEMBERED:
            del self._homes[next(iter(self._homes))]
        return home
