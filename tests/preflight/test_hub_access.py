"""The check of the Hub, with the real client and a stand-in."""

import asyncio
import json

import pytest
from aiohttp import web
from huggingface_hub import close_session

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.preflight.hub import check_hub, may_create
from grpo_trainer.publishing.client import connect, explained
from grpo_trainer.publishing.revisions import look
from support.hub_standin import READ_TOKEN, WRITE_TOKEN, Commit, Repo
from support.runs import UID, make_run

REPO = "org/model"
BEST_AND_LAST = {"publish": "BestAndLast"}


def verdict(hub, token=WRITE_TOKEN, options=None, **spec):
    (check,) = check_hub(make_run(hub={"repo": REPO, "revision": "v1"} | (options or {}), **spec), token)
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}
    assert "of_the_tests" not in check.message
    return check.level, check.reason


def with_model_at(hub, branch, uid):
    repo = hub.repos[REPO] = Repo(True)
    stamp = json.dumps({"run": "r", "uid": uid, "step": 1, "hasScores": False}).encode()
    repo.branches[branch] = Commit(
        repo.branches["main"], "Add", {"model.safetensors": b"", "grpo-run.json": stamp}
    )


@pytest.mark.parametrize("exists", [True, False])
@pytest.mark.parametrize(
    ("token", "level"),
    [(WRITE_TOKEN, "Passed"), (READ_TOKEN, "Error"), ("x_of_the_tests", "Error"), (None, "Error")],
)
def test_only_a_token_that_may_write_passes(hub, exists, token, level):
    hub.repos |= {REPO: Repo(False)} if exists else {}
    found = verdict(hub, token, {"private": False})
    assert found == (level, "Passed" if level == "Passed" else "HubDenied")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("is_private", "options", "reason"),
    [
        (False, {}, "RepoIsPublic"),
        (False, {"private": False}, "Passed"),
        (True, {"private": False}, "Passed"),
    ],
)
def test_public_repository_is_refused_unless_the_spec_allows_it(hub, overwrite, is_private, options, reason):
    hub.repos[REPO] = Repo(is_private)
    found = verdict(hub, options=options | {"overwrite": overwrite})
    assert found == ("Passed" if reason == "Passed" else "Error", reason)


def test_repository_of_a_stranger_cannot_be_created(hub):
    assert verdict(hub, options={"repo": "other/model"}) == ("Error", "HubDenied")
    fine_grained = {"name": "me", "auth": {"accessToken": {"role": "fineGrained"}}}
    assert may_create(fine_grained, "other/model").level == "Warning"


@pytest.mark.parametrize(
    ("branch", "uid", "spec", "level"),
    [
        ("v1", "other", {}, "Error"),
        ("v1-best", "other", {}, "Error"),
        ("v1", UID, {}, "Passed"),
        ("v1", "other", {"options": {"overwrite": True}}, "Passed"),
        ("v10-step-000000010", "other", {}, "Passed"),
        ("v1-step-000000010", "other", {"training": {"maxSteps": 100}}, "Error"),
        ("v1-step-000000011", "other", {"training": {"maxSteps": 100}}, "Warning"),
        ("v1-step-000000010", "other", {}, "Warning"),
        ("v1-step-000000010", "other", {"training": {"maxSteps": 100}, "options": BEST_AND_LAST}, "Warning"),
        ("v1-step-000000100", "other", {"training": {"maxSteps": 100}, "options": BEST_AND_LAST}, "Error"),
    ],
)
def test_revision_of_another_run_is_a_clash(hub, branch, uid, spec, level):
    with_model_at(hub, branch, uid)
    assert verdict(hub, **spec) == (level, "Passed" if level == "Passed" else "RevisionTaken")


def test_hub_that_is_down_only_warns(hub):
    hub.is_down = True
    assert verdict(hub) == ("Warning", "HubUnavailable")


@pytest.mark.parametrize("method", ["model_info", "list_repo_commits", "list_repo_refs"])
def test_hub_that_never_answers_is_given_up_on(hub, method):
    hub.hooks["/api/"] = asyncio.Event().wait
    api = connect(WRITE_TOKEN, 0.05)
    close_session()  # as the client does after a failed connection
    with pytest.raises(RunFailure, match="Timeout"), explained(REPO):
        getattr(api, method)(REPO)


@pytest.mark.parametrize(("status", "reason"), [(404, "HubUnavailable"), (403, "HubDenied")])
def test_stamp_that_cannot_be_fetched_is_an_outage_unless_it_is_refused(hub, status, reason):
    async def refuse():
        return web.Response(status=status)

    with_model_at(hub, "v1", UID)
    hub.hooks["/resolve/"] = refuse
    with pytest.raises(RunFailure, match="The Hub") as raised, explained(REPO):
        look(connect(WRITE_TOKEN, 30), REPO, "v1")
    assert raised.value.reason == reason
