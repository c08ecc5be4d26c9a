"""The API server accepts what `grpo import` writes, and reads it as we do."""

import json

import pytest

from cluster.harness import kubectl
from grpo_api.validation import parse_object
from grpo_cli import manifests
from importing.recipes import public
from support.local import grpo

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("operator")]

OWNER = ["--hub-owner", "team"]


@pytest.mark.parametrize(
    ("pattern", "options", "count"),
    [
        ("open-r1/*.yaml", OWNER, 31),
        ("open-r1/*.yaml", [*OWNER, "--sweep"], 1),
        ("other/sft-*.yaml", OWNER, 1),
        *((f"other/{name}-*.yaml", [], 1) for name in ("ragen", "rllm", "qrag")),
    ],
)
def test_imported_recipes_are_accepted(pattern, options, count, tmp_path):
    done = grpo("import", *public(pattern), *options)
    assert done.returncode == 0, done.stderr
    file = tmp_path / "imported.yaml"
    file.write_text(done.stdout)
    answer = json.loads(
        kubectl("apply", "--dry-run=server", "--validate=strict", "-ojson", "-f", file).stdout
    )
    stored = [parse_object(obj, "server").spec for obj in answer.get("items", [answer])]
    assert len(stored) == count
    assert stored == [obj.spec for obj in manifests.load(file).objects]
