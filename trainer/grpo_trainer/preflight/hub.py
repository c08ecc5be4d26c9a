"""Whether the run will be able to publish. It only reads from the Hub."""

import re
from typing import Any

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from grpo_api.contract import step_revision
from grpo_api.formats import NewerFormat
from grpo_api.preflight import Check
from grpo_api.run import Run
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.preflight.steps import is_saved
from grpo_trainer.preflight.verdicts import error, passed, settle, warning
from grpo_trainer.publishing.client import connect, explained, with_owner, without_token
from grpo_trainer.publishing.revisions import is_taken, look, require_privacy, taken

_TIMEOUT_SECONDS = 30
_BRANCHES_READ = 20
_NEW_TOKEN = "Check spec.hub.repo, or put a token that may write there in the Secret of spec.hub.secretName."


def check_hub(run: Run, token: str | None) -> list[Check]:
    """Checks that the token may publish the run, if the run publishes. No message holds the token."""
    if (repo := run.spec.hub.repo) is None:
        return []
    try:
        with explained(repo):
            found = _check(run, repo, connect(token, _TIMEOUT_SECONDS))
    except Exception as problem:
        said = without_token(str(problem), token)
        if isinstance(problem, RunFailure | NewerFormat) and problem.reason != "HubUnavailable":
            found = error("hub", problem.reason, said)
        else:
            later = "Access was not checked. Training goes ahead, and uploads are retried."
            found = warning("hub", "HubUnavailable", f"{said.rstrip('.')}. {later}")
    return settle([found], run.spec.preflight.warn_only)


def _check(run: Run, repo: str, api: HfApi) -> Check:
    repo = with_owner(api, repo)
    try:
        api.auth_check(repo, write=True)
    except RepositoryNotFoundError:  # which is also how the client reads a refusal
        if api.repo_exists(repo):
            return error("hub", "HubDenied", f"The token may read {repo}, but not write to it. {_NEW_TOKEN}")
        return may_create(api.whoami(cache=True), repo)
    require_privacy(api, repo, run.spec.hub)
    if run.spec.hub.overwrite:
        return passed("hub", f"The token may write to {repo}. Revisions that are there will be replaced.")
    return _check_revisions(run, repo, api)


def may_create(account: dict[str, Any], repo: str) -> Check:
    """Judges whether an account may create the repository.

    `account` is the Hub's answer to `whoami`. Only creating the repository would prove more.
    """
    owner, user = repo.partition("/")[0].lower(), str(account.get("name"))
    role = account.get("auth", {}).get("accessToken", {}).get("role")
    in_org = {org["name"].lower(): org.get("roleInOrg") for org in account.get("orgs", ())}
    is_member = owner == user.lower() or (owner in in_org and in_org[owner] != "read")
    absent = f"{repo} does not exist, or is hidden from {user}"
    if role == "read":
        return error("hub", "HubDenied", f"{absent}, and the token may only read. {_NEW_TOKEN}")
    if role != "write":
        fix = "Create the repository, and give the token write access to it."
        doubt = f"{absent}. Whether a token of this kind may create it cannot be told. {fix}"
        return warning("hub", "NotChecked", doubt)
    if not is_member:
        return error("hub", "HubDenied", f"{absent}, who may not create any under {owner}. {_NEW_TOKEN}")
    return passed("hub", f"{repo} does not exist yet, and {user} may create it.")


def _check_revisions(run: Run, repo: str, api: HfApi) -> Check:
    spec, revision, uid = run.spec, run.spec.hub.revision, run.metadata.uid
    root, refs = api.list_repo_commits(repo)[-1].commit_id, api.list_repo_refs(repo)
    for name, first in ((revision, root), (f"{revision}-best", "")):
        if is_taken(look(api, repo, name), name, first, uid):
            raise taken(repo, name)

    def is_certain(step: int) -> bool:
        # Without the data, the steps are known only if the spec counts them and starts at the first.
        total = spec.training.max_steps
        if total is None or spec.resume_from:
            return False
        return is_saved(spec, step, total) if spec.hub.publish == "All" else step == total

    pattern = re.compile(rf"{re.escape(revision)}-step-(\d{{9}})")
    steps = [int(found[1]) for ref in (*refs.branches, *refs.tags) if (found := pattern.fullmatch(ref.name))]
    for step in sorted(steps, key=lambda step: (not is_certain(step), step))[:_BRANCHES_READ]:
        name = step_revision(revision, step)
        if is_taken(look(api, repo, name), name, root, uid):
            if is_certain(step):
                raise taken(repo, name)
            risk = f"{taken(repo, name)} Otherwise publishing fails if this run saves a step of that number."
            return warning("hub", "RevisionTaken", risk)
    return passed("hub", f"The token may write to {repo}, and no other run has used the revision {revision}.")
