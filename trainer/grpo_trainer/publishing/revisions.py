"""Reads the revisions of a repository on the Hub, and tells whose each is."""

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from pydantic import ValidationError

from grpo_api import formats
from grpo_api.base import Document
from grpo_api.hub import Hub
from grpo_trainer.core.errors import RunFailure

STAMP = "grpo-run.json"
README = "README.md"
SIDE_CARD = "grpo-card.md"
"""Where the card goes if the README is the user's own."""
NO_MODEL = {".gitattributes", README, "LICENSE"}


class Stamp(Document):
    """Says which run wrote a revision. It is committed together with the weights."""

    format_version: int = formats.HUB_STAMP.version
    run: str
    uid: str
    step: int
    has_scores: bool
    card_sha256: str | None = None


@dataclass(frozen=True)
class Branch:
    head: str
    files: frozenset[str]
    stamp: Stamp | None


def digest(card: bytes) -> str:
    return hashlib.sha256(card).hexdigest()


def _read(api: HfApi, repo: str, commit: str, name: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        return Path(api.hf_hub_download(repo, name, revision=commit, cache_dir=folder)).read_bytes()


def look(api: HfApi, repo: str, revision: str) -> Branch | None:
    """Reads a branch or a tag from the Hub. Returns None if it, or the repository, does not exist."""
    try:
        info = api.model_info(repo, revision=revision)
    except (RepositoryNotFoundError, RevisionNotFoundError):
        return None
    files, stamp = frozenset(file.rfilename for file in info.siblings or ()), None
    if STAMP in files:
        with suppress(ValidationError):
            formats.HUB_STAMP.check(text := _read(api, repo, str(info.sha), STAMP), f"{repo} at {revision}")
            stamp = Stamp.model_validate_json(text)
    return Branch(str(info.sha), files, stamp)


def has_own_readme(api: HfApi, repo: str, branch: Branch) -> bool:
    """Whether the branch has a README that a person wrote, or a card that a person has edited."""
    if README not in branch.files or (stamp := branch.stamp) is None:
        return README in branch.files
    if stamp.card_sha256:
        return digest(_read(api, repo, branch.head, README)) != stamp.card_sha256
    # With no digest in the stamp, the card is known to be untouched only if nobody has committed since.
    newest = api.list_repo_commits(repo, revision=branch.head)[0]
    return not newest.title.endswith(f"step {stamp.step} of {stamp.run}")


def require_privacy(api: HfApi, repo: str, hub: Hub) -> None:
    """Raises if the spec asks for a private repository, and this one is not."""
    if hub.private and not api.model_info(repo).private:
        raise RunFailure(
            "RepoIsPublic",
            f"{repo} is public, and spec.hub.private is true, so nothing is uploaded to it. Make it private "
            "in its settings on the Hub, name another spec.hub.repo, or set spec.hub.private to false to "
            "publish for everyone.",
        )


def is_taken(branch: Branch | None, revision: str, root: str, uid: str) -> bool:
    """Whether it holds a model that the run `uid` did not write. `root` is the repository's first commit."""
    if branch is None or branch.files <= NO_MODEL or (branch.head == root and revision != "main"):
        return False
    return branch.stamp is None or branch.stamp.uid != uid


def taken(repo: str, revision: str) -> RunFailure:
    """Builds the error for a revision that holds another run's model."""
    return RunFailure(
        "RevisionTaken",
        f"{repo} already has a model at {revision} that this run did not write. Choose another "
        "spec.hub.revision, or set spec.hub.overwrite.",
    )
