"""Preflight says when a model is not packed, and refuses a split that cannot work."""

import pytest

from grpo_api.validation import InvalidRun
from grpo_trainer.preflight.model import read_architecture
from grpo_trainer.preflight.packing import check_packing
from preflight.checking import check, said, spec_of, troubles
from support.architectures import model_of, write_architecture
from support.runs import manifest, sft_manifest

PACKED_EXAMPLES = {"sequences": {"packing": True}}
STRETCHED = {"max_position_embeddings": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}


def split(size, ranks=12):
    return {"workers": {"gpus": ranks}, "training": {"contextParallel": size}}


@pytest.mark.parametrize(
    ("name", "settings", "document", "level", "text"),
    [
        ("experts", {}, manifest(**split(4)), None, None),
        ("hybrid with images", {}, sft_manifest(**split(2), **PACKED_EXAMPLES), None, None),
        ("convolutions", {}, manifest(), "Warning", "not all its layers are plain attention"),
        ("convolutions", {}, manifest(update={"packed": False}), None, None),
        ("convolutions", {}, sft_manifest(), None, None),
        ("convolutions", {}, sft_manifest(**PACKED_EXAMPLES), "Warning", "each gets a padded row"),
        ("masked window", {}, manifest(), "Warning", "applied only by a mask"),
        ("masked window", {"sliding_window": 4096}, manifest(), None, None),
        ("dense", {}, manifest(model={"attention": "eager"}), "Warning", "(eager) cannot be replaced"),
        ("dense", {}, manifest(trainerArgs={"entropy_coef": 0.1}), "Warning", "the entropy bonus"),
        ("dense", {}, manifest(**split(3)), "Error", "4 heads. Set it to 1 or 2 or 4."),
        ("hybrid", {"linear_num_value_heads": 2}, manifest(**split(4)), "Error", "Set it to 1 or 2."),
        ("convolutions", {}, sft_manifest(**split(2)), "Error", "only packed micro-batches can be split"),
        ("dense", STRETCHED, manifest(**split(2)), "Error", "past 64 tokens"),
    ],
)
def test_what_is_said(tmp_path, name, settings, document, level, text):
    model_of(name, **settings).save_pretrained(tmp_path)
    spec = spec_of(document)
    found = check_packing(spec, read_architecture(spec.model, tmp_path).packable, 2048)
    assert [(each.level, text in each.message) for each in found] == ([(level, True)] if level else [])


def test_a_whole_inspection_refuses_the_split(tmp_path):
    checks = check(
        tmp_path,
        write_architecture(tmp_path / "model", "dense"),
        workers={"nodes": 3},
        training={"contextParallel": 3},
    )
    assert ("parallelism", "Error", "InvalidSpec") in troubles(checks)
    assert "3 ranks cannot share the model's 4 heads. Set it to 1." in said(checks, "parallelism")


def test_ranks_that_do_not_divide_are_told_sizes_that_do():
    with pytest.raises(InvalidRun, match=r"contextParallel.*the 6 ranks.*1 or 2 or 3 or 6"):
        spec_of(sft_manifest(**split(4, ranks=6)))
