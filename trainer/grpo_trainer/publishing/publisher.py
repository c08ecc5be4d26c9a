"""Brings one branch of the Hub to what an order asks. Doing it again changes nothing."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from grpo_api import formats
from grpo_api.contract import export_path
from grpo_api.reports import Publication, PublishOrder
from grpo_api.run import Run
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.publishing.card import model_card
from grpo_trainer.publishing.client import connect, explained, with_owner
from grpo_trainer.publishing.revisions import (
    NO_MODEL,
    README,
    SIDE_CARD,
    STAMP,
    Branch,
    Stamp,
    digest,
    has_own_readme,
    is_taken,
    look,
    require_privacy,
    taken,
)
from grpo_trainer.storage.export_shelf import ExportShelf
from grpo_trainer.storage.model_code import needed_code

_TIMEOUT_SECONDS = 600

Fetch = Callable[[int], None]
"""Brings the export of a step from object storage into the run's folder."""


def _export_files(run_dir: Path, step: int) -> dict[str, Path]:
    export = run_dir / export_path(step)
    if not export.is_dir():
        raise RunFailure("ExportNotFound", f"The export {export_path(step)} is no longer on the volume.")
    paths = sorted(export.rglob("*"))
    # Users' code can write to the volume, and a link to /proc/self/environ would publish the token.
    if link := next((p for p in (run_dir, export.parent, export, *paths) if p.is_symlink()), None):
        raise RunFailure("InvalidExport", f"{link} is a link, which no export holds. Remove it.")
    formats.RUN_FOLDER.check_folder(run_dir)
    formats.EXPORT.check_folder(export)
    files = {path.relative_to(export).as_posix(): path for path in paths if path.is_file()}
    # An older image's exports hold every Python file of the starting model's folder.
    unneeded = {name for name in files if name.endswith(".py")} - needed_code(export)
    return {name: path for name, path in files.items() if name not in {README, *unneeded}}


class _Publisher:
    def __init__(self, run: Run, run_dir: Path, order: PublishOrder, api: HfApi, fetch: Fetch | None) -> None:
        self._run, self._run_dir, self._order, self._api = run, run_dir, order, api
        self._repo, self._hub, self._fetch = order.repo, run.spec.hub, fetch

    def publish(self) -> Publication:
        order = self._order
        branch = self._look(order.revision)
        stamp = branch.stamp if branch else None
        if branch and stamp and (stamp.uid, stamp.step) == (self._run.metadata.uid, order.step):
            # A score that failed can come later, and changes the card.
            is_same = stamp.has_scores and stamp.card_sha256 in (None, digest(self._card()))
            is_current = is_same or order.scores is None
            commit = branch.head if is_current else self._commit(branch, {}, "Add the scores of")
            has_scores = stamp.has_scores or not is_current
        else:
            if self._fetch:
                self._fetch(order.step)
            files = _export_files(self._run_dir, order.step)
            commit = self._commit(self._claim(branch), files, "Add")
            has_scores = order.scores is not None
        tag = self._tag_best() if order.is_final else None
        return Publication(
            repo=self._repo, revision=order.revision, commit=commit, has_scores=has_scores, best_tag=tag
        )

    def _look(self, revision: str) -> Branch | None:
        return look(self._api, self._repo, revision)

    def _claim(self, branch: Branch | None) -> Branch:
        """The order's branch, made if need be, once it is sure that nobody's model is lost."""
        # A token for one repository may not create any, so this is tried only when there is none.
        if branch is None and not self._api.repo_exists(self._repo):
            self._api.create_repo(self._repo, private=self._hub.private, exist_ok=True)
        require_privacy(self._api, self._repo, self._hub)  # before it gets so much as a branch
        root = self._api.list_repo_commits(self._repo)[-1].commit_id
        # The final revision is checked with each step, so that a clash shows long before training ends.
        if (revision := self._order.revision) != (final := self._hub.revision):
            self._refuse_if_taken(self._look(final), final, root)
        if branch is None:
            # From the first commit, so that the branch's history holds no other model.
            self._api.create_branch(self._repo, branch=revision, revision=root, exist_ok=True)
            if (branch := self._look(revision)) is None:
                raise RunFailure("HubUnavailable", f"{self._repo} does not show the new branch yet.")
        # The head that is checked is the commit's parent, so the Hub refuses the commit if it has moved.
        self._refuse_if_taken(branch, revision, root)
        return branch

    def _refuse_if_taken(self, branch: Branch | None, revision: str, root: str) -> None:
        if not self._hub.overwrite and is_taken(branch, revision, root, self._run.metadata.uid):
            raise taken(self._repo, revision)

    def _card(self) -> bytes:
        return model_card(self._run, self._order, ExportShelf(self._run_dir).versions()).encode()

    def _commit(self, branch: Branch, files: dict[str, Path], verb: str) -> str:
        order, metadata = self._order, self._run.metadata
        card = self._card()
        stamp = Stamp(
            run=metadata.name,
            uid=metadata.uid,
            step=order.step,
            has_scores=order.scores is not None,
            card_sha256=digest(card),
        )
        contents: dict[str, Path | bytes] = {
            **files,
            SIDE_CARD if has_own_readme(self._api, self._repo, branch) else README: card,
            STAMP: stamp.model_dump_json().encode(),
        }
        # Shards of a model that is being replaced could be loaded instead of ours.
        replaced = branch.files - NO_MODEL if files else branch.files & {SIDE_CARD}
        stale = sorted(replaced - set(contents))
        additions = [CommitOperationAdd(*item) for item in contents.items()]
        if files:  # large files take minutes, and nobody sees them until the commit
            self._api.preupload_lfs_files(self._repo, additions, revision=order.revision)
        require_privacy(self._api, self._repo, self._hub)
        commit = self._api.create_commit(
            self._repo,
            [*map(CommitOperationDelete, stale), *additions],
            commit_message=f"{verb} step {order.step} of {metadata.name}",
            revision=order.revision,
            parent_commit=branch.head,
        )
        return commit.oid

    def _tag_best(self) -> str | None:
        """The tag goes with the revision, which by now is this run's."""
        tag, wanted = f"{self._order.revision}-best", self._order.best_commit
        found = self._look(tag)
        if found and found.head != wanted:
            self._refuse_if_taken(found, tag, root="")
            self._api.delete_tag(self._repo, tag=tag)
        if wanted and not (found and found.head == wanted):
            self._api.create_tag(self._repo, tag=tag, revision=wanted)
        return tag if wanted else None


def publish(
    run: Run, run_dir: Path, order: PublishOrder, token: str | None, fetch: Fetch | None = None
) -> Publication:
    with explained(order.repo):
        api = connect(token, _TIMEOUT_SECONDS)
        order = order.model_copy(update={"repo": with_owner(api, order.repo)})
        return _Publisher(run, run_dir, order, api, fetch).publish()
