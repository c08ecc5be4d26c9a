"""Makes the environment that an entry of a spec's `mix` describes."""

import contextlib
import copy
import pkgutil
from collections.abc import Iterator
from typing import Any

from grpo_api.environments import Game
from grpo_trainer.environments import TextEnvironment

# By name, so that Gymnasium is imported only where it is used.
_BUILT_IN = {
    "rubiks_cube": "grpo_trainer.environments.cube:RubiksCube",
    "sokoban": "grpo_trainer.environments.sokoban:Sokoban",
    "frozen_lake": "grpo_trainer.environments.frozen_lake:FrozenLake",
    "gymnasium": "grpo_trainer.environments.gym:Gymnasium",
}
NEVER_BLOCK = frozenset({"rubiks_cube", "sokoban", "frozen_lake"})
"""These only compute, so their episodes share an event loop. `gymnasium` runs other people's code."""
_FIELDS_FOR_TURNS = {"name", "alias", "weight", "max_actions", "instruction", "length_hint"}
_FIELDS_FOR_LOADING = {"factory", "options", "config_map"}


@contextlib.contextmanager
def opened(game: Game) -> Iterator[TextEnvironment]:
    """Makes the environment, checks that it is one, and closes it afterwards."""
    keywords: dict[str, Any] = game.model_dump(
        by_alias=False, exclude_none=True, exclude=_FIELDS_FOR_TURNS | _FIELDS_FOR_LOADING
    )
    if game.name == "sokoban":
        keywords["budget"] = game.action_budget
    factory = pkgutil.resolve_name(game.factory or _BUILT_IN[game.name])
    environment = factory(**keywords, **copy.deepcopy(game.options or {}))
    try:
        if missing := [
            name for name in ("instruction", "actions", "reset", "step") if not hasattr(environment, name)
        ]:
            raise TypeError(f"it has no {' and no '.join(missing)}, which every environment needs")
        yield environment
    finally:
        if close := getattr(environment, "close", None):
            close()
