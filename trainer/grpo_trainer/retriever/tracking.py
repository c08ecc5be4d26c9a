"""Sends metrics to TensorBoard and to Weights & Biases."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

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

    with wandb.init(name=run.metadata.name) as tracked:
        tracked.define_metric("*", step_metric="train/global_step")
        yield lambda step, metrics: tracked.log(
            {"train/global_step": step} | {f"train/{name}": value for name, value in metrics.items()}
        )


def open_trackers(run: Run, run_dir: Path, first_step: int, stack: ExitStack) -> list[Log]:
    wanted = run.spec.logging
    trackers = [tensorboard(run_dir / "tensorboard", "train", first_step=first_step)] * wanted.tensorboard
    return list(map(stack.enter_context, [*trackers, *([_wandb(run)] if wanted.wandb else [])]))
