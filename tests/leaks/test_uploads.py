"""What reaches the Hub, and what stays as it is there."""

import json
import os
import shutil

import pytest

from grpo_api.reports import PublishOrder
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.publishing.publisher import publish
from support.hub_standin import WRITE_TOKEN, Commit, Repo
from support.runs import UID, make_run, make_spec

REPO, BRANCH = "org/model", "main-step-000000005"
SCORES = [{"name": "math_500", "score": 0.5, "stderr": 0.02}]
OWN = b"# My model\n\nWritten with care.\n"
CODE = {
    "configuration_own.py": "import os\nimport notes\n",
    "modeling_own.py": "from .configuration_own import C\nfrom . import rope\nfrom ..outside import x\n"
    "def f():\n    from .kernels.fast import (\n        attend,\n    )\n# from .notes import y\n",
    "rope.py": "from .modeling_own import f\n",
    "kernels/__init__.py": "",
    "kernels/fast.py": "from ..activations import gelu\n",
    "activations.py": "",
    "processing_own.py": "this is no Python",
}
STRAY = dict.fromkeys(["notes.py", "train.py", "remote.py", "kernels/scratch.py", "../outside.py"], "KEY = 1")
AUTO_MAP = {
    "AutoConfig": "configuration_own.C",
    "AutoModelForCausalLM": "modeling_own.M",
    "AutoModel": "someone/else--remote.M",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def add_code(folder):
    config = json.loads((folder / "config.json").read_text()) | {"auto_map": AUTO_MAP}
    processor = {"auto_map": {"AutoProcessor": ["processing_own.P", None]}}
    write(
        folder,
        CODE | STRAY | {"config.json": json.dumps(config), "processor_config.json": json.dumps(processor)},
    )


@pytest.fixture
def export(tmp_path):
    write(folder := tmp_path / "run/exports/step-000000005", {"config.json": "{}"})
    (folder / "model.safetensors").write_bytes(os.urandom(200_000))
    return folder


@pytest.fixture
def push(hub, export, tmp_path):
    def push(options=None, **order):
        order = PublishOrder(**{"step": 5, "repo": REPO, "revision": BRANCH} | order)
        publish(make_run(hub={"repo": REPO} | (options or {})), tmp_path / "run", order, WRITE_TOKEN)
        return hub.repos[REPO].branches[order.revision].files

    return push


def edit(hub, files):
    branches = hub.repos[REPO].branches
    branches[BRANCH] = Commit(branches[BRANCH], "Update README.md", branches[BRANCH].files | files)


@pytest.mark.parametrize("order", [{}, {"revision": "main", "is_final": True}])
def test_nothing_is_sent_to_a_public_repository_unless_the_spec_allows_it(hub, push, order):
    hub.repos[REPO] = Repo(private=False)
    with pytest.raises(RunFailure, match=r"is public.*set spec\.hub\.private to false"):
        push({"overwrite": True}, **order)
    assert {method for method, _ in hub.requests} <= {"GET", "HEAD"}
    assert "model.safetensors" in push({"private": False}, **order)


def test_repository_that_was_made_public_gets_no_scores(hub, push):
    before, hub.repos[REPO].private = push(), False
    with pytest.raises(RunFailure, match="is public"):
        push(scores=SCORES)
    assert hub.repos[REPO].branches[BRANCH].files == before


def test_repository_that_is_made_public_during_the_upload_gets_no_commit(hub, push):
    async def open_it():
        hub.repos[REPO].private = False

    hub.hooks["/blobs/"] = open_it
    with pytest.raises(RunFailure, match="is public"):
        push()
    assert set(hub.repos[REPO].branches[BRANCH].files) == {".gitattributes"}


@pytest.mark.parametrize("overwrite", [False, True])
def test_own_readme_is_kept_with_the_card_beside_it(hub, push, overwrite):
    hub.repos[REPO] = Repo(private=True, files={"README.md": OWN})
    for order in ({}, {"scores": SCORES}, {"scores": SCORES, "revision": "main", "is_final": True}):
        files = push({"overwrite": overwrite}, **order)
        assert (files["README.md"], b"math_500" in files["grpo-card.md"]) == (OWN, bool(order))


@pytest.mark.parametrize("has_digest", [True, False])
@pytest.mark.parametrize("is_edited", [True, False])
def test_card_is_replaced_only_while_nobody_has_edited_it(hub, push, is_edited, has_digest):
    files = push()
    if not has_digest:  # as release 0.1.0 wrote it
        files["grpo-run.json"] = json.dumps(
            {"run": "demo", "uid": UID, "step": 5, "hasScores": False}
        ).encode()
    if is_edited:
        edit(hub, {"README.md": files["README.md"] + OWN})
    files = push(scores=SCORES)
    assert (files["README.md"].endswith(OWN), "grpo-card.md" in files) == (is_edited, is_edited)
    assert b"math_500" in files["grpo-card.md" if is_edited else "README.md"]


def test_stray_code_in_an_older_export_is_not_uploaded(export, push):
    add_code(export)
    assert {name for name in push() if name.endswith(".py")} == set(CODE)


@pytest.mark.parametrize("has_code", [False, True])
def test_export_holds_only_the_code_that_the_model_needs(tmp_path, tiny_model, has_code):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from grpo_trainer.runtime.ranks import Ranks
    from grpo_trainer.storage.exports import Exporter

    source, folder = shutil.copytree(tiny_model, tmp_path / "source"), tmp_path / "export"
    own = {file.name for file in source.iterdir()}
    write(source, STRAY | {".env": "KEY=1", "README.md": "", "my_old_processor_config.json": "{}"})
    if has_code:
        add_code(source)
    exporter = Exporter(make_spec(), source, AutoTokenizer.from_pretrained(tiny_model))
    exporter.write(AutoModelForCausalLM.from_pretrained(tiny_model), folder, Ranks())(Ranks())
    found = {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}
    assert found == own | ({*CODE, "processor_config.json"} if has_code else set())
