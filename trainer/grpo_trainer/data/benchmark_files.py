"""Finds the files that hold a benchmark's problems, on disk or on the Hub."""

import glob
import re
from collections.abc import Iterator
from pathlib import Path

from grpo_api.benchmarks import LIVECODEBENCH, Benchmark
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.outages import hub_outages

# Files rather than `load_dataset`, which no longer runs the script that LiveCodeBench is published with.
_ON_THE_HUB = {
    "math_500": ("HuggingFaceH4/MATH-500", "test.jsonl"),
    "aime24": ("HuggingFaceH4/aime_2024", "data/train-*.parquet"),
    "aime25": ("yentinglin/aime_2025", "data/train-*.parquet"),
    "gpqa": ("Idavidrein/gpqa", "gpqa_diamond.csv"),
}
LIVECODEBENCH_REPOSITORY = "livecodebench/code_generation_lite"
_LATEST_RELEASE = 6


def release_files(benchmark: Benchmark) -> list[str]:
    """The files of the chosen release of LiveCodeBench. Each release added one to the repository."""
    has_window = benchmark.start_date or benchmark.end_date
    default = "v4" if benchmark.name == "lcb_v4" else "release_latest" if has_window else "v4_v5"
    release = benchmark.release or default
    numbers = [int(digit) for digit in re.findall(r"\d", release)] or [_LATEST_RELEASE]
    first = 1 if release.startswith("release_") else numbers[0]
    return [f"test{number if number > 1 else ''}.jsonl" for number in range(first, numbers[-1] + 1)]


def repository_of(name: str) -> str | None:
    """Where on the Hub a built-in benchmark is."""
    if name in LIVECODEBENCH:
        return LIVECODEBENCH_REPOSITORY
    return _ON_THE_HUB[name][0] if name in _ON_THE_HUB else None


def newest_commit(repository: str) -> str | None:
    """Returns a data set's newest commit on the Hub or, with no Hub, that of the copy in the cache.

    It is None if there is neither: a download then says why.
    """
    import httpx
    from huggingface_hub import snapshot_download

    from grpo_trainer.hub.waits import limit_waits

    limit_waits()
    try:
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=[])).name
    except (httpx.HTTPError, OSError):
        return None


def data_files(benchmark: Benchmark) -> Iterator[Path]:
    """Yields a benchmark's files. Each is downloaded only when asked for, as some run to gigabytes."""
    is_livecodebench = benchmark.name in LIVECODEBENCH
    if benchmark.path is None and is_livecodebench:
        for name in release_files(benchmark):
            yield from _download(benchmark, LIVECODEBENCH_REPOSITORY, name)
    elif benchmark.path is None:
        yield from _download(benchmark, *_ON_THE_HUB[benchmark.name])
    elif is_livecodebench and Path(benchmark.path).is_dir():
        for name in release_files(benchmark):
            yield existing_file(Path(benchmark.path) / name, benchmark, "path")
    elif benchmark.release:
        raise _not_found(
            benchmark,
            f"release: it picks files from a folder, and {benchmark.path} is none. Remove release, or set "
            "path to a copy of LiveCodeBench's repository.",
        )
    else:
        yield existing_file(Path(benchmark.path), benchmark, "path")


def require_livecodebench(benchmark: Benchmark) -> None:
    """Raises what a download of its files would, and downloads none."""
    for name in release_files(benchmark):
        _download(benchmark, LIVECODEBENCH_REPOSITORY, name, is_trial=True)


def existing_file(path: Path, benchmark: Benchmark, field: str) -> Path:
    if not path.is_file():
        raise _not_found(
            benchmark,
            f"{field}: there is no file {path.absolute()}. Check the path; on a cluster, the benchmark's pod "
            "must mount the file.",
        )
    return path


def _not_found(benchmark: Benchmark, message: str) -> RunFailure:
    return RunFailure("DatasetNotFound", f"benchmark {benchmark.label}: {message}")


def _download(benchmark: Benchmark, repository: str, pattern: str, *, is_trial: bool = False) -> list[Path]:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_download, hf_hub_url, snapshot_download
    from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

    commit = benchmark.commit
    with hub_outages(f"the data set {repository}"):
        try:
            if is_trial:
                get_hf_file_metadata(hf_hub_url(repository, pattern, repo_type="dataset"))
                return []
            if not glob.has_magic(pattern):
                return [Path(hf_hub_download(repository, pattern, repo_type="dataset", revision=commit))]
            folder = snapshot_download(
                repository, repo_type="dataset", revision=commit, allow_patterns=[pattern]
            )
            if files := sorted(Path(folder).glob(pattern)):
                return files
            # Cut off from the Hub, the client falls back on its cache however little that holds.
            HfApi().dataset_info(repository, timeout=30)
        except RemoteEntryNotFoundError:
            pass
        except RepositoryNotFoundError:
            raise _not_found(
                benchmark,
                f"the data set {repository} is gated, or not on this Hub. Accept its terms and give a read "
                "token (spec.hub.readSecretName, or HF_TOKEN), or set path to a copy.",
            ) from None
    fix = "Check release" if benchmark.release else "Set path to a copy of the data"
    raise _not_found(benchmark, f"the data set {repository} has no file {pattern}. {fix}.")
