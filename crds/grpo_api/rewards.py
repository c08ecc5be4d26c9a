"""The rewards that a run can name."""

from typing import Literal

from pydantic import Field

from grpo_api.base import ApiModel


class Reward(ApiModel):
    """One reward function and its weight."""

    name: Literal["accuracy", "format"] = Field(description="Which reward function to use.")
    weight: float = Field(1.0, ge=-1000, le=1000, description="Factor on this reward in the sum.")
