"""The check of an attempt's devices and of a collective across its ranks, which names the node that fails."""

from grpo_trainer.runtime.node_check.check import NodeCheck

__all__ = ["NodeCheck"]
