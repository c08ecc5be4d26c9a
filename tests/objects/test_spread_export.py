"""Under FSDP2 each pod writes a part of an export, and no pod sees the other's."""

import pytest

from learner.fsdp_ranks import DESCENT
from learner.test_fsdp import LIMIT, relative_difference
from objects.test_runs import fetched, stored
from support.in_process import train_manifest
from support.local import train
from support.runs import merged, sft_manifest

pytestmark = [pytest.mark.acceptance, pytest.mark.xdist_group("s3")]


def test_parts_from_two_pods_are_the_whole_model(tmp_path, tiny_model, s3, url):
    two_pods = {"workers": {"nodes": 2}, "training": {"sharding": "FSDP2"}}
    document = stored(sft_manifest(tiny_model, **merged(DESCENT, two_pods)), url)
    export = fetched(train(tmp_path, document, s3.secret()), s3)
    alone = merged(DESCENT, {"training": {"gradientAccumulationSteps": 2}})
    train_manifest(tmp_path / "alone", sft_manifest(tiny_model, **alone))
    assert len(list(export.glob("*.safetensors"))) > 1
    assert relative_difference(tiny_model, tmp_path / "alone/exports/step-000000004", export) < LIMIT
