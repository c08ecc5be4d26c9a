"""The publish Job as a process, with the real client and a stand-in for the Hub."""

import json
import os
import subprocess
import sys

import pytest
from aiohttp import web
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from grpo_api.reports import PublishOrder, Result
from grpo_api.status import BenchmarkResult
from grpo_trainer.publishing.card import model_card
from support.hub_standin import WRITE_TOKEN, Commit, Repo, contents, download, running_hub
from support.runs import make_run

pytestmark = pytest.mark.slow

REPO, BRANCH = "org/model", "v1-step-000000005"
SCORES = [{"name": "math_500", "score": 0.5, "stderr": 0.02, "gain": 0.1, "gainLow": 0.05, "gainHigh": 0.15}]


@pytest.fixture
def hub():
    with running_hub() as hub:
        yield hub


@pytest.fixture
def export(tmp_path):
    (folder := tmp_path / "run/exports/step-000000005").mkdir(parents=True)
    (folder / "model.safetensors").write_bytes(os.urandom(200_000))
    (folder / "config.json").write_text("{}")
    (tmp_path / "run/versions.json").write_text('{"trl": "1.16.0"}')
    return folder


@pytest.fixture
def publish(hub, export, tmp_path):
    def publish(uid="first", token=WRITE_TOKEN, spec=None, options=None, variables=None, **order):
        run = make_run(uid=uid, hub={"repo": REPO, "revision": "v1"} | (options or {}), **spec or {})
        order = PublishOrder(**{"step": 5, "repo": REPO, "revision": BRANCH} | order)
        files = {"RUN": json.dumps(run.to_json()), "ORDER": order.model_dump_json(), "RESULT": ""}
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": token, "GRPO_RUN_DIR": str(tmp_path / "run")}
        env |= variables or {}
        for name, text in files.items():
            (tmp_path / name).write_text(text)
            env[f"GRPO_{name}_FILE"] = str(tmp_path / name)
        subprocess.run([sys.executable, "-m", "grpo_trainer.publishing"], env=os.environ | env, timeout=300)
        result = Result.model_validate_json((tmp_path / "RESULT").read_bytes())
        return result.publication or result.failure

    return publish


def test_export_arrives_whole_and_a_retry_after_a_lost_reply_makes_no_second_commit(
    hub, export, publish, tmp_path
):
    hub.lose_replies = 1
    assert publish().reason == "HubUnavailable"
    publication, repo = publish(), hub.repos[REPO]
    assert [commit.id for commit in repo.branches[BRANCH].history()][:-1] == [publication.commit]
    files = download(hub, REPO, BRANCH, tmp_path / "downloaded")
    assert {name: files[name] for name in set(files) - {"README.md", "grpo-run.json"}} == contents(export)
    assert repo.private


def test_card_gets_its_scores_once_even_after_the_export_is_pruned(hub, export, publish):
    hostile = "```\n# Heading <script>\n---"
    spec = {
        "dataset": {"systemPrompt": hostile},
        "workers": {"env": [{"name": "MY_KEY", "value": "hunter2"}]},
        "trainerArgs": {"model_init_kwargs": {"token": "hunter2"}},
    }
    assert not publish(spec=spec).has_scores
    export.rename(export.with_name("pruned"))
    first, again = publish(spec=spec, scores=SCORES), publish(spec=spec, scores=SCORES)
    head = hub.repos[REPO].branches[BRANCH]
    assert (first, first.has_scores, len(head.history())) == (again, True, 3)
    assert "model.safetensors" in head.files
    card = ModelCard(head.files["README.md"].decode())
    assert card.data.base_model == "org/model"
    assert "| `math_500` | 0.500 ± 0.020 | +0.100 (+0.050 to +0.150): better |" in card.text
    assert ("trl: 1.16.0" in card.text, "hunter2" in card.text) == (True, False)
    page = MarkdownIt().render(card.text)
    assert ("&lt;script&gt;" in page, "<script>" in page, page.count("<h1>")) == (True, False, 1)


def test_card_gets_a_score_that_comes_after_a_failure(hub, publish):
    publish(scores=[BenchmarkResult(name="math_500", error="Outage")])
    publish(scores=[BenchmarkResult(name="math_500", score=0.5, stderr=0.02, problems=500)])
    assert "0.500 ± 0.020 (500 problems)" in hub.repos[REPO].branches[BRANCH].files["README.md"].decode()


def test_another_runs_revision_is_overwritten_only_if_the_spec_says_so(hub, export, publish):
    first = publish()
    assert publish(uid="second").reason == "RevisionTaken"
    assert hub.repos[REPO].branches[BRANCH].id == first.commit
    (export / "model.safetensors").rename(export / "model-00001.safetensors")
    publish(uid="second", options={"overwrite": True})
    assert "model.safetensors" not in hub.repos[REPO].branches[BRANCH].files


def test_model_at_the_final_revision_is_noticed_at_the_first_step_and_never_leaks_into_a_branch(hub, publish):
    hub.repos[REPO] = Repo(private=True, files={"pytorch_model.bin": b"theirs"})
    assert "at main" in publish(options={"revision": "main"}, revision="main-step-000000005").message
    publish()
    assert "pytorch_model.bin" not in hub.repos[REPO].branches[BRANCH].files


def test_final_model_goes_to_the_revision_and_the_tag_follows_the_order(hub, publish):
    best = publish().commit
    final = {"revision": "v1", "is_final": True}
    assert publish(**final, best_commit=best).best_tag == "v1-best"
    repo = hub.repos[REPO]
    assert (repo.tags["v1-best"].id, "model.safetensors" in repo.branches["v1"].files) == (best, True)
    assert publish(uid="second", options={"overwrite": True}, **final).best_tag is None
    assert repo.tags == {}


@pytest.mark.parametrize(("token", "hint"), [("hf_read_only", "refuses the token"), ("", "no token")])
def test_unfit_token_is_explained_and_not_repeated(publish, token, hint):
    failure = publish(token=token)
    assert (failure.reason, hint in failure.message, "hf_read" in failure.message) == (
        "HubDenied",
        True,
        False,
    )


def test_link_in_an_export_is_not_followed(hub, export, publish, tmp_path):
    (tmp_path / "private").write_text("not for the Hub")
    (export / "notes.txt").symlink_to(tmp_path / "private")
    assert (publish().reason, hub.repos) == ("InvalidExport", {})


def test_repository_with_no_owner_is_the_tokens_users(publish, hub):
    assert publish(repo="model").repo == "tester/model"
    assert list(hub.repos) == ["tester/model"]


def test_model_that_arrives_between_the_check_and_the_commit_is_kept(hub, publish):
    async def another_run_is_quicker():
        repo = hub.repos[REPO]
        repo.branches[BRANCH] = Commit(repo.branches["main"], "Add", {"model.safetensors": b"theirs"})

    hub.hooks["/branch/"] = another_run_is_quicker
    outcome = publish()
    assert hub.repos[REPO].branches[BRANCH].files == {"model.safetensors": b"theirs"}
    assert outcome.reason == "RevisionTaken"


FULL = "Private repository storage limit reached, please upgrade your plan"


@pytest.mark.parametrize(
    ("part", "status", "body", "reason", "hint"),
    [
        ("/validate-yaml", 503, "<h1>Service Unavailable</h1>", "HubUnavailable", "not JSON"),
        ("/validate-yaml", 400, '{"errors": [{"message": "bad tag"}]}', "HubDenied", "bad tag"),
        ("/commit/", 403, json.dumps({"error": FULL}), "HubDenied", "Delete revisions"),
        ("/xet-write-token/", 403, "{}", "HubDenied", "spec.hub.secretName"),
    ],
)
def test_refusal_of_the_hub_is_explained(hub, publish, part, status, body, reason, hint):
    async def refuse():
        return web.Response(status=status, text=body, content_type="application/json")

    hub.hooks[part] = refuse
    failure = publish(variables={"HF_HUB_DISABLE_XET": str(int("xet" not in part))})
    assert (failure.reason, hint in failure.message) == (reason, True), failure.message


def test_card_has_no_credential_and_no_name_of_the_clusters():
    options = {"API_KEY": "hunter2", "headers": {"X-Judge": "hunter2"}}
    arguments = {"accessToken": "hunter2", "proxy": "http://me:hunter2@proxy", "eos_token": "<end>"}
    run = make_run(
        rewards=None,
        workflow={"name": "custom", "function": "mine:flow", "options": options},
        model={"chatTemplateArgs": arguments},
        scheduling={"queueName": "hunter2"},
        resumeFrom={"claimName": "hunter2", "folder": "old"},
    )
    card = model_card(run, PublishOrder(step=5, repo=REPO, revision=BRANCH), {})
    assert ("hunter2" in card, "mine:flow" in card, "<end>" in card) == (False, True, True)
