"""The commands and manifests that the first release's manual shows are still accepted."""

import io
import json
import re
import shlex
import subprocess
import tarfile

import pytest
import typer
import yaml
from typer.testing import CliRunner

from grpo_api.kinds import RESOURCES
from grpo_api.validation import parse_object
from grpo_cli.main import app
from support.runs import ROOT, manifest, merged, retriever_manifest, sft_manifest

RELEASE = "9a2a5e047c664a81eb9d89e25340aa20ada8f65f"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", RELEASE, "README.md", "docs", "examples"]
    if (done := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder := tmp_path_factory.mktemp("released"))
    return folder


def blocks(folder, languages):
    for page in sorted(folder.rglob("*.md")):
        for block in re.findall(
            rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE
        ):
            yield page.stem, block


def test_examples_are_valid(released):
    examples = [*released.glob("examples/*.yaml"), *released.glob("examples/*/run.yaml")]
    done = CliRunner().invoke(app, ["validate", *map(str, examples)], catch_exceptions=False)
    assert (done.exit_code, len(examples) > 10) == (0, True)


def test_commands_have_their_arguments_and_options(released):
    text = "\n".join(block for _, block in blocks(released, "sh|console|text")).replace("\\\n", "")
    lines = re.findall(r"(?:^|[ /])grpo ([a-z]+ [^>|&\n]*)", text, re.MULTILINE)
    commands = typer.main.get_command(app).commands
    found = [shlex.split(line, comments=True) for line in lines]
    for name, *arguments in found:
        commands[name].make_context(name, arguments)  # which parses them, and runs nothing
    assert len(found) > 20


def test_manifests_and_their_parts_have_no_field_or_value_that_is_refused(released):
    """A part may lack what the rest of a manifest would give, so rules over several fields are not held."""
    starts, count = {"retriever": retriever_manifest, "sft": sft_manifest}, 0
    rewards = [{"name": "accuracy"}, {"name": "format"}]
    swept = manifest(benchmarks=[{"name": "math_500"}], rewards=rewards)["spec"]
    for page, block in blocks(released, "yaml"):
        for part in yaml.safe_load_all(block.replace("{...}", json.dumps(swept))):
            if part.get("kind") in RESOURCES:
                parse_object(part, page)
            elif "kind" not in part and page != "importing-agents":  # which shows other trainers' configs
                whole = starts.get(page, manifest)()
                whole["spec"] = merged(whole["spec"], part.get("spec", part))
                RESOURCES[whole["kind"]].model_validate(whole)
            count += 1
    assert count > 15
