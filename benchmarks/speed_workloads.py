"""What benchmarks/speed.py runs. All but the quickstart are synthetic: lengths and rewards are set by us."""

from dataclasses import dataclass, field, replace
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    groups: int
    generations: int
    micro_batch: int
    steps: int
    completion_tokens: tuple[int, int]
    """The shortest and the longest."""
    prompt_tokens: int = 0
    equal_groups: int = 0
    checkpointing: bool = False
    layers: int | None = None
    """To keep only so many of the model's."""
    generates: bool = True
    """If not, the completions are random tokens."""
    target_score: float | None = None
    """The quickstart's run, until its held-out score reaches this."""
    learning_rate: float = 0.0
    steps_per_score: int = 5


_LONG = Workload(1, 4, 4, 2, (2048, 2048), prompt_tokens=96, checkpointing=True, layers=4, generates=False)
WORKLOADS = {
    "mixed": Workload(5, 4, 4, 2, (16, 48), prompt_tokens=96, equal_groups=3),
    "nothing-to-skip": Workload(5, 4, 10, 2, (32, 32), prompt_tokens=16),
    "long": _LONG,
    "long-one-at-a-time": replace(_LONG, micro_batch=1),
    # At a 24th of its own learning rate, so that it takes over 20 steps, and no single one decides the time.
    "quickstart": Workload(2, 8, 16, 60, (1, 16), target_score=0.7, learning_rate=1.25e-5),
}


@dataclass
class Measured:
    """Lists have a value for each step, and `scores` one for every `steps_per_score`."""

    generating: list[float] = field(default_factory=list)
    grading: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)
    equal_groups: list[float] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    loaded_mib: float = 0
    peak_mib: float = 0

    @property
    def updating(self) -> list[float]:
        return [whole - a - b for whole, a, b in zip(self.steps, self.generating, self.grading, strict=True)]


def synthetic_reward(useful: list[bool], **_: Any) -> list[float]:
    return [float(is_useful and at % 2) for at, is_useful in enumerate(useful)]
