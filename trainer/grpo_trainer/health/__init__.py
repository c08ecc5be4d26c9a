"""Says whether a run learns. The trainer, `grpo doctor` and `grpo report` share this one diagnosis."""

from grpo_trainer.health.diagnosis import diagnose
from grpo_trainer.health.history import History
from grpo_trainer.health.loading import load_history
from grpo_trainer.health.monitor import Monitor

__all__ = ["History", "Monitor", "diagnose", "load_history"]
