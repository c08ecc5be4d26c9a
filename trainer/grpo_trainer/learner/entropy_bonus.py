"""The weight of the entropy bonus. `use_adaptive_entropy` steers it, to hold the entropy above a target."""

import json
import math
from pathlib import Path

from grpo_trainer.learner.loss_config import LossConfig

_FILE = "entropy_ctrl_state.json"


class EntropyBonus:
    def __init__(self, config: LossConfig, checkpoint: Path | None) -> None:
        self._config = config
        self.coefficient, self._last_entropy = config.entropy_coef, math.inf
        if config.use_adaptive_entropy and checkpoint and (checkpoint / _FILE).exists():
            saved = json.loads((checkpoint / _FILE).read_text())
            self.coefficient, self._last_entropy = saved["entropy_coef"], saved["last_world_entropy"]

    @property
    def weight(self) -> float:
        is_paused = self._config.use_adaptive_entropy and self._last_entropy > self._config.entropy_target
        return 0.0 if is_paused else self.coefficient

    def steer(self, entropy: float) -> None:
        """Takes the mean entropy of the step that has ended."""
        config, self._last_entropy = self._config, entropy
        if not config.use_adaptive_entropy:
            return
        if entropy <= config.entropy_target:
            self.coefficient = min(self.coefficient + config.entropy_coef_delta, config.entropy_coef_max)
        else:
            self.coefficient = max(self.coefficient - config.entropy_coef_delta, config.entropy_coef_min)

    def save(self, folder: Path) -> None:
        if self._config.use_adaptive_entropy:
            state = {"entropy_coef": self.coefficient, "last_world_entropy": self._last_entropy}
            (folder / _FILE).write_text(json.dumps(state))
