"""The run's folder: checkpoints that appear whole or not at all, exports, and the log of metrics."""

import json
import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from grpo_api.base import Document
from grpo_api.contract import step_folder
from grpo_api.reports import ProgressReport
from grpo_api.run import changed_fixed_fields
from grpo_api.spec import GRPORunSpec
from grpo_trainer.disk import by_step, remove, replace_text, sync
from grpo_trainer.export_shelf import ExportShelf
from grpo_trainer.failures import RunFailure
from grpo_trainer.progress import is_finite

logger = logging.getLogger(__name__)

_MARKER = "complete.json"
STAGED_EXPORT = "export"


class Superseded(Exception):
    """A newer attempt owns the folder."""


class Marker(Document):
    """Written last into a checkpoint."""

    format_version: Literal[1] = 1
    step: int
    total_steps: int
    sizes: dict[str, int]
    spec: GRPORunSpec


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    total_steps: int


class RunFolder:
    """Rank 0 alone changes the folder. Other ranks only write their files into `staging`."""

    def __init__(self, root: Path, attempt: int, spec: GRPORunSpec) -> None:
        self.root = root
        self._spec = spec
        self._attempt = attempt
        self._checkpoints = root / "checkpoints"
        self.exports = ExportShelf(root)
        self.staging = self._checkpoints / f".attempt-{attempt}"

    def take_over(self) -> Checkpoint | None:
        """Shuts out older attempts, clears what they left half done, and finds where to resume."""
        self._checkpoints.mkdir(parents=True, exist_ok=True)
        self._check_ownership()
        replace_text(self.root / "attempt", str(self._attempt))
        for leftover in self._checkpoints.glob(".*"):
            shutil.rmtree(leftover, ignore_errors=True)
        checkpoint = self._newest_whole()
        if checkpoint:
            self.exports.add(checkpoint.path / STAGED_EXPORT, checkpoint.step)
        self._forget_metrics_after(checkpoint.step if checkpoint else 0)
        return checkpoint

    def _check_ownership(self) -> None:
        file = self.root / "attempt"
        if file.exists() and (owner := int(file.read_text() or 0)) > self._attempt:
            raise Superseded(f"attempt {owner} has taken over {self.root}; attempt {self._attempt} stops")

    def _newest_whole(self) -> Checkpoint | None:
        for path in reversed(by_step(self._checkpoints).values()):
            try:
                marker = Marker.model_validate_json((path / _MARKER).read_bytes())
                if all((path / name).stat().st_size == size for name, size in marker.sizes.items()):
                    self._check_spec(marker, path)
                    return Checkpoint(path, marker.step, marker.total_steps)
            except (FileNotFoundError, ValidationError):
                pass
            logger.warning("%s is damaged; it is set aside, and the checkpoint before it is used", path)
            path.rename(path.with_name(f"damaged-{self._attempt}-{path.name}"))
        return None

    def _check_spec(self, marker: Marker, path: Path) -> None:
        # The API server refuses such a change, but only once the operator has seen training start.
        if problems := changed_fixed_fields(marker.spec, self._spec):
            fields = ", ".join(problem.field for problem in problems)
            raise RunFailure("InvalidSpec", f"{fields} changed after {path} was saved. Start a new run.")

    def commit(self, staged: Path, step: int, total_steps: int) -> None:
        """Makes a finished save, with any export inside it, the newest checkpoint. Then prunes."""
        files = [path for path in staged.rglob("*") if path.is_file()]
        own = [path for path in files if not path.is_relative_to(staged / STAGED_EXPORT)]
        sizes = {str(path.relative_to(staged)): path.stat().st_size for path in own}
        marker = Marker(step=step, total_steps=total_steps, sizes=sizes, spec=self._spec)
        (staged / _MARKER).write_text(marker.model_dump_json(exclude_none=True))
        for path in (*files, staged / _MARKER):
            # safetensors writes files that only their owner can read. Other pods read them through the group.
            path.chmod(path.stat().st_mode | 0o040)
            sync(path)
        self._check_ownership()
        final = staged.rename(self._checkpoints / step_folder(step))
        sync(self._checkpoints)
        self.exports.add(final / STAGED_EXPORT, step)
        keep = self._spec.checkpoints.keep
        for old in list(by_step(self._checkpoints).values())[:-keep]:
            remove(old)
        if not self._spec.has_side_jobs:
            self.exports.prune(through=step, spared=self.exports.present()[-keep:])

    def log_metrics(self, step: int, logs: Mapping[str, Any]) -> None:
        row = {"step": step} | {name: value if is_finite(value) else None for name, value in logs.items()}
        with (self.root / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(row) + "\n")

    def _forget_metrics_after(self, step: int) -> None:
        file = self.root / "metrics.jsonl"
        if file.exists():
            whole = [line for line in file.read_text().splitlines(keepends=True) if line.endswith("}\n")]
            replace_text(file, "".join(line for line in whole if json.loads(line)["step"] <= step))

    def keep_report(self, report: ProgressReport) -> None:
        replace_text(self.root / "progress.json", report.model_dump_json(exclude_none=True))
