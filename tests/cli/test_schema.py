"""`grpo schema`, as an editor's validator reads it."""

import json

import pytest
import yaml
from jsonschema import Draft7Validator
from typer.testing import CliRunner

from grpo_cli.main import app
from support.runs import ROOT, manifest, retriever_manifest


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(CliRunner().invoke(app, ["schema"]).stdout)
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def test_every_example_and_every_released_object_passes(validator):
    files = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/*/run.yaml")]
    for file in [*files, *ROOT.glob("tests/formats/*/objects.yaml")]:
        for document in yaml.safe_load_all(file.read_text()):
            assert [error.message for error in validator.iter_errors(document)] == [], file


@pytest.mark.parametrize(
    ("document", "path"),
    [
        (manifest(training={"learningrate": 1}), "$.spec.training"),
        (manifest(training={"learningRate": -1}), "$.spec.training.learningRate"),
        (manifest(rewards=[{"name": "acuracy"}]), "$.spec.rewards[0].name"),
        (retriever_manifest(training={"sharding": "FSDP2"}), "$.spec.training"),
        (manifest() | {"kind": "GrpoRun"}, "$.kind"),
    ],
)
def test_a_mistake_is_marked_in_its_place(validator, document, path):
    assert [error.json_path for error in validator.iter_errors(document)] == [path]
