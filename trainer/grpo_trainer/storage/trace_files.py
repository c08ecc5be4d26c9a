"""Where the traces of a run's batches lie in its folder. `episodes.traces` reads and writes them."""

import contextlib
import gzip
import zlib
from pathlib import Path

from grpo_api import formats
from grpo_api.contract import step_folder

TRACES = "traces"
_SUFFIX = ".jsonl.gz"


def path_of(run_dir: Path, step: int) -> Path:
    return run_dir / TRACES / f"{step_folder(step)}{_SUFFIX}"


def by_step(run_dir: Path) -> dict[int, Path]:
    """Each file, by the first step that trained on it."""
    files = sorted((run_dir / TRACES).glob(f"step-{'[0-9]' * 9}{_SUFFIX}"))
    return {int(file.name.removeprefix("step-").removesuffix(_SUFFIX)): file for file in files}


def check_format(path: Path) -> None:
    """Refuses a trace file whose first line names a format newer than this release's."""
    with contextlib.suppress(OSError, EOFError, zlib.error), gzip.open(path) as file:
        formats.TRACE.check(file.readline(), path)
