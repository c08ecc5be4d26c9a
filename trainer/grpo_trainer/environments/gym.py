"""Any environment of Gymnasium whose actions are discrete or text."""

import re
from collections.abc import Sequence
from typing import Any

import gymnasium

from grpo_trainer.environments import Transition

_COLOUR = re.compile("\x1b\\[[0-9;]*m")


class Gymnasium:
    def __init__(
        self, id: str, actions: Sequence[str] | None = None, success_reward: float = 1, **options: Any
    ) -> None:
        self._env: gymnasium.Env[Any, Any] = gymnasium.make(id, **options)
        if "render_mode" not in options and "ansi" in self._env.metadata.get("render_modes", ()):
            self._env.close()
            self._env = gymnasium.make(id, render_mode="ansi", **options)
        self._success_reward, self._last = success_reward, ""
        self.instruction = f"Play {id.rpartition(':')[2]}, and earn as much reward as you can."
        self._codes = self._action_codes(self._env.action_space, actions)
        self.actions = list(self._codes) or None

    @staticmethod
    def _action_codes(space: Any, names: Sequence[str] | None) -> dict[str, int]:
        if isinstance(space, gymnasium.spaces.Text) and not names:
            return {}
        if not isinstance(space, gymnasium.spaces.Discrete):
            raise ValueError(
                f"its actions are {space}; only Discrete ones, and Text with no names, can be played"
            )
        codes = range(int(space.start), int(space.start + space.n))
        if names and len({name.casefold() for name in names}) != len(codes):
            raise ValueError(f"it has {len(codes)} actions; give that many different names in `actions`")
        return dict(zip(names or map(str, codes), codes, strict=True))

    def _observation(self, observation: Any) -> str:
        """A drawing can show a position by its colour alone, so the observation itself follows it."""
        drawing = self._env.render() if self._env.render_mode == "ansi" else None
        text = str(observation.tolist() if hasattr(observation, "tolist") else observation)
        self._last = text
        return f"{_COLOUR.sub('', str(drawing)).strip()}\nObservation: {text}" if drawing else text

    def reset(self, seed: int) -> str:
        return self._observation(self._env.reset(seed=seed)[0])

    def step(self, action: str) -> Transition:
        before = self._last
        observation, reward, has_ended, is_cut, info = self._env.step(self._codes.get(action, action))
        has_won = info.get(
            "is_success", info.get("success", has_ended and float(reward) >= self._success_reward)
        )
        shown = self._observation(observation)
        return Transition(
            shown, float(reward), bool(has_ended or is_cut), bool(has_won), is_effective=self._last != before
        )

    def close(self) -> None:
        self._env.close()
