"""The tutorials that need no cluster."""

import pytest

from support.local import grpo, status_of
from support.router import need_jail
from tutorials.follow import blocks, follow, missing_line
from tutorials.hub import hub_with_the_model


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("Step 2/8, 1m4s left\n...\nDone  0.5", None),
        ("...\nDone 1", None),
        ("Step 1/8, 9s left\nDone 1", "Done 1"),
        ("...\nFailed", "Failed"),
        ("...\nSaved", "(the end, before 'Done 0')"),
    ],
)
def test_output_may_differ_only_in_numbers_and_where_lines_are_left_out(shown, missing):
    assert missing_line(shown, "Step 1/8, 12s left\n\nSaved\nDone 0.84\n") == missing


@pytest.mark.parametrize(("name", "file"), [("laptop", "run.yaml"), ("agent", "agent.yaml")])
def test_the_manifests_are_valid(tmp_path, name, file):
    (body,) = (body for _, title, body in blocks(name) if title == file)
    (tmp_path / file).write_text(body)
    assert grpo("validate", tmp_path / file).returncode == 0


def followed(name, folder):
    with hub_with_the_model() as hub:
        return follow(name, folder, {"HF_ENDPOINT": hub.url, "HF_HOME": str(folder / "cache")})


@pytest.mark.acceptance
def test_laptop(tmp_path):
    followed("laptop", tmp_path)
    assert status_of(tmp_path / "runs/sums")["best"]["verdict"] == "Better"
    assert "What is" in (tmp_path / "report.html").read_text()


@pytest.mark.acceptance
def test_agent(tmp_path):
    need_jail()
    followed("agent", tmp_path)
    assert status_of(tmp_path / "runs/agent")["best"]["verdict"] == "Better"
