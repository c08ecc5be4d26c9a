"""Reads the revisions of a repository on the Hub, and tells whose each is."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from pydantic import ValidationError

from grpo_api import formats
from grpo_api.base import Document
from grpo_trainer.failures import RunFailure

STAMP = "grpo-run.json"
CARD = "README.md"
NO_MODEL = {".gitattributes", CARD, "LICENSE"}


class Stamp(Document):
    """Says which run wrote a revision. It is committed together with the weights."""

    format_version: int = formats.HUB_STAMP.version
    run: str
    uid: str
    step: int
    has_scores: bool


@dataclass(frozen=True)
class Branch:
    head: str
    files: frozenset[str]
    stamp: Stamp | None


def look(api: HfApi, repo: str, revision: str) -> Branch | None:
    try:
        info = api.model_info(repo, revision=revision)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return None
    files, stamp = frozenset(file.rfilename for file in info.siblings or ()), None
    if STAMP in files:
        with tempfile.TemporaryDirectory() as folder, suppress(ValidationError):
            file = api.hf_hub_download(repo, STAMP, revision=info.sha, cache_dir=folder)
            formats.HUB_STAMP.check(text := Path(file).read_bytes(), f"{repo} at {revision}")
            stamp = Stamp.model_validate_json(text)
    return Branch(str(info.sha), files, stamp)


def is_taken(branch: Branch | None, revision: str, root: str, uid: str) -> bool:
    """Whether it holds a model that the run `uid` did not write. `root` is the repository's first commit."""
    if branch is None or branch.files <= NO_MODEL or (branch.head == root and revision != "main"):
        return False
    return branch.stamp is None or branch.stamp.uid != uid


def taken(repo: str, revision: str) -> RunFailure:
    return RunFailure(
        "RevisionTaken",
        f"{repo} already has a model at {revision} that this run did not write. Choose another "
        "spec.hub.revision, or set spec.hub.overwrite.",
    )
