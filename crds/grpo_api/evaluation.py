"""The part of a spec that says how benchmarks are run, and what follows from their scores."""

from pydantic import Field

from grpo_api.pods import PodOptions


class Evaluation(PodOptions):
    """Benchmark Jobs. Unset pod settings are those of `workers`, except resources and annotations."""

    gpus: int | None = Field(
        None, ge=0, le=72, description="GPUs of each Job. Defaults to 1 if the trainer has GPUs, else 0."
    )
    max_concurrent: int = Field(1, ge=1, le=32, description="Benchmark Jobs that run at once.")
    best_by: str | None = Field(
        None,
        max_length=32,
        description="The name or alias of the benchmark that picks the best. Defaults to the first.",
    )
    patience: int | None = Field(
        None, ge=1, le=1000, description="Stop training after this many scores in a row that set no record."
    )
    keep_unscored: bool = Field(
        True,
        description="Keep an export that is not published until each benchmark has scored it. Training waits "
        "while 32 are kept for a benchmark that has failed.",
    )
    start_timeout_seconds: int = Field(
        86400,
        ge=1,
        le=30 * 86400,
        description="After training, a benchmark fails if its pod cannot start for this long.",
    )
