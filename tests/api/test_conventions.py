"""The four CRDs, held to Kubernetes' API conventions."""

import re

import pytest
import yaml

from api.schema_walk import SCHEMAS, all_fields
from grpo_api.validation import parse_run
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from grpo_trainer.data.reward_columns import required_columns
from support.runs import ROOT, SUMS

FIELDS = [(f"{kind}.{path}", node) for kind in SCHEMAS for path, node in all_fields(kind)]
OURS = [(path, path.rpartition(".")[2], node) for path, node in FIELDS if ".trainerArgs." not in path]


def test_every_field_is_described_by_more_than_its_name():
    def says_nothing(path, text):
        words = set(re.findall(r"\w+", text.lower())) - {path.rpartition(".")[2].lower(), "trl", "s", "the"}
        return not (words and text.endswith("."))

    assert len(OURS) > 800
    assert [path for path, _, node in OURS if says_nothing(path, node.get("description", ""))] == []


@pytest.mark.parametrize(
    "is_wrong",
    [
        pytest.param(lambda name, _: not re.fullmatch("[a-z][a-zA-Z0-9]*", name), id="camelCase"),
        pytest.param(lambda name, _: re.match("is[A-Z]", name), id="a boolean has no prefix"),
        pytest.param(
            lambda name, node: node.get("format") == "date-time" and not name.lower().endswith("time"),
            id="a time says so",
        ),
        pytest.param(
            lambda name, _: re.search("timeout|deadline|period", name, re.I) and not name.endswith("Seconds"),
            id="a duration has its unit",
        ),
        pytest.param(
            lambda _, node: node.get("type") == "array" and "maxItems" not in node, id="a list is bounded"
        ),
    ],
)
def test_fields_follow_the_convention(is_wrong):
    assert [path for path, name, node in OURS if is_wrong(name, node)] == []


def test_smallest_useful_run_fits_in_15_lines():
    text = (ROOT / "examples/minimal.yaml").read_text()
    assert len(text.splitlines()) <= 15
    assert "{" not in text, "flow style would make any manifest short"
    run = parse_run(yaml.safe_load(text), "minimal.yaml")
    assert ROOT / "examples" / run.spec.dataset.path == SUMS
    columns = yaml.safe_load(SUMS.read_text().splitlines()[0])
    assert {run.spec.dataset.prompt_column, *required_columns(run.spec.rewards)} <= set(columns)
    assert first_objects(run, "Job", Settings())[-1]["kind"] == "Job"
