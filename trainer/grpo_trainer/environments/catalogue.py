"""Makes the environment that an entry of a spec's `mix` describes."""

import contextlib
import copy
import pkgutil
from collections.abc import Iterator
from typing import Any

from grpo_api.environments import Game
from grpo_trainer.environments import TextEnvironment
from grpo_trainer.environments.openenv.environment import OpenEnv
from grpo_trainer.environments.reasoning.environment import ReasoningGym
from grpo_trainer.environments.services import Services

# By name, so that Gymnasium is imported only where it is used.
_BUILT_IN = {
    "rubiks_cube": "grpo_trainer.environments.cube:RubiksCube",
    "sokoban": "grpo_trainer.environments.sokoban:Sokoban",
    "frozen_lake": "grpo_trainer.environments.frozen_lake:FrozenLake",
    "gymnasium": "grpo_trainer.environments.gym:Gymnasium",
}
NEVER_BLOCK = frozenset({"rubiks_cube", "sokoban", "frozen_lake"})
"""These only compute, so their episodes share an event loop. `gymnasium` runs other people's code."""
ELSEWHERE = frozenset({"reasoning_gym", "openenv"})
"""These need `Services`."""
_FIELDS_FOR_TURNS = {"name", "alias", "weight", "max_actions", "instruction", "length_hint"}
_FIELDS_FOR_LOADING = {"factory", "options", "config_map"}


def _made(game: Game, services: Services | None) -> Any:
    if game.name in ELSEWHERE:
        assert services, f"{game.name} is played outside this process"
        if game.name == "openenv":
            return OpenEnv(game, services.server(game))
        return ReasoningGym(game, services.examiner)
    keywords: dict[str, Any] = game.model_dump(
        by_alias=False, exclude_none=True, exclude=_FIELDS_FOR_TURNS | _FIELDS_FOR_LOADING
    )
    if game.name == "sokoban":
        keywords["budget"] = game.action_budget
    factory = pkgutil.resolve_name(game.factory or _BUILT_IN[game.name])
    return factory(**keywords, **copy.deepcopy(game.options or {}))


@contextlib.contextmanager
def opened(game: Game, services: Services | None = None) -> Iterator[TextEnvironment]:
    """Makes the environment, checks that it is one, and closes it afterwards."""
    environment = _made(game, services)
    try:
        if missing := [
            name for name in ("instruction", "actions", "reset", "step") if not hasattr(environment, name)
        ]:
            raise TypeError(f"it has no {' and no '.join(missing)}, which every environment needs")
        yield environment
    finally:
        if close := getattr(environment, "close", None):
            close()
