"""Sends metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.run import Run

Log = Callable[[int, Mapping[str, float]], None]


@contextmanager
def tensorboard(folder: Path, prefix: str, *, first_step: int | None = None) -> Iterator[Log]:
    """TensorBoard hides what a lost attempt has logged from `first_step` on."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder), purge_step=first_step) as writer:

        def log(step: int, metrics: Mapping[str, float]) -> None:
            for name, value in metrics.items():
                writer.add_scalar(f"{prefix}/{name}", value, step)
            writer.flush()

        yield log


@contextmanager
def _wandb(run: Run) -> Iterator[Log]:
    """The project and the run's id come from the environment."""
    import wandb

    settings = without_literal_secrets(run.spec.to_json())
    name = settings.get("trainerArgs", {}).get("run_name", run.metadata.name)
    with wandb.init(name=name, config=settings, allow_val_change=True) as tracked:
        tracked.define_metric("*", step_metric="train/global_step")
        yield lambda step, metrics: tracked.log(
            {"train/global_step": step} | {f"train/{name}": value for name, value in metrics.items()}
        )


def open_trackers(run: Run, run_dir: Path, first_step: int, stack: ExitStack) -> list[Log]:
    trackers = []
    if run.spec.logging.tensorboard:
        trackers.append(tensorboard(run_dir / "tensorboard", "train", first_step=first_step))
    if run.spec.logging.wandb:
        trackers.append(_wandb(run))
    return [stack.enter_context(tracker) for tracker in trackers]
