"""Downloads from the Hub. Among ranks only the first calls it, since its rate limit is soon reached."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, TypeVar

T = TypeVar("T")


class Peers(Protocol):
    rank: int

    def gather(self, share: list[str]) -> list[str]: ...


_PEERS: ContextVar[Peers | None] = ContextVar("peers", default=None)


@contextmanager
def downloading_together(ranks: Peers) -> Iterator[None]:
    """Lets the first rank download for all.

    Within the block every rank must ask for the same downloads, in the same order.
    """
    token = _PEERS.set(ranks)
    try:
        yield
    finally:
        _PEERS.reset(token)


def _once(download: Callable[[], T], place_of: Callable[[T], str], read: Callable[[str], T]) -> T:
    """The first rank downloads, and tells the others where in the cache to read."""
    ranks = _PEERS.get()
    if ranks is None:
        return download()
    if ranks.rank > 0:
        return read(ranks.gather([])[0])
    found = download()
    ranks.gather([place_of(found)])
    return found


def download_model(repo: str, revision: str, *, allowed: list[str], ignored: list[str]) -> Path:
    """Downloads a model's files, and returns their folder in the cache, which is named after the commit."""
    from huggingface_hub import snapshot_download

    def snapshot(at: str) -> Path:
        return Path(snapshot_download(repo, revision=at, allow_patterns=allowed, ignore_patterns=ignored))

    # For a commit, the client calls the Hub only if the cache lacks a file, as one on another node may.
    return _once(lambda: snapshot(revision), lambda folder: folder.name, snapshot)


def download_table(name: str | None, config: str | None, *, split: str, revision: str | None) -> Any:
    """Loads a data set as `datasets.load_dataset` does, which calls the Hub however much is cached."""
    import datasets
    from datasets.arrow_reader import ArrowReader

    def download() -> Any:
        return datasets.load_dataset(name, config, split=split, revision=revision)

    def folder_of(table: Any) -> str:
        return str(Path(table.cache_files[0]["filename"]).parent) if table.cache_files else ""

    # Offline mode would take the newest copy in the cache, which may be another run's, of another revision.
    def read(folder: str) -> Any:
        if not (folder and Path(folder, datasets.config.DATASET_INFO_FILENAME).is_file()):
            return download()
        info = datasets.DatasetInfo.from_directory(folder)
        wanted = "+".join(info.splits) if split == "all" else split
        files = ArrowReader(folder, info).read(info.dataset_name, wanted, info.splits.values())
        return datasets.Dataset(**files)

    return _once(download, folder_of, read)
