"""On 2 and 4 ranks, each layout gives the gradient of one plain process."""

import pytest

from learner.context_ranks import on_ranks
from learner.plain_gradients import EVERYTHING, LORA, relative_difference
from support.architectures import write_architecture
from support.in_process import train_manifest
from support.local import metrics_of, weights_of
from support.runs import merged, sft_manifest, tiny_manifest

LIMIT = 1e-4
FAMILIES = ("dense", "sliding", "hybrid", "experts")
PACKED = {"sequences": {"maxTokens": 96, "packing": True}}
SMOOTHED = {"trainerArgs": {"label_smoothing_factor": 0.2}}


def check(folder, ranks, sharding, cases, runs=()):
    """A case is a model, its `contextParallel`, and changes to the spec. So is a run, after its kind."""
    models = {name: write_architecture(folder / name, name) for *_, name, _, _ in (*cases, *runs)}

    def layout(size):
        return {"workers": {"nodes": ranks}, "training": {"sharding": sharding, "contextParallel": size}}

    def manifest(kind, name, changes, passes):
        training = {"maxSteps": 2, "learningRate": 0.1, "maxGradNorm": 0, "perDeviceBatchSize": 2}
        own = {"training": training | {"gradientAccumulationSteps": passes}, "trainerArgs": {"optim": "sgd"}}
        return kind(models[name], **merged(own | {"checkpoints": {"every": 100}}, changes))

    found = on_ranks(
        folder,
        ranks,
        [(models[name], merged(changes, layout(size))) for name, size, changes in cases],
        [manifest(kind, name, merged(changes, layout(size)), 2) for kind, name, size, changes in runs],
    )
    for number, (kind, name, _, changes) in enumerate(runs):
        ours, alone = folder / str(number), folder / f"alone-{number}"
        expected = train_manifest(alone, manifest(kind, name, changes, 2 * ranks))
        trained = weights_of(max(ours.glob("exports/step-*")))
        losses = ([row["loss"] for row in metrics_of(each)] for each in (ours, alone))
        found.append([relative_difference(weights_of(models[name]), trained, expected), *losses])
    print(f"Largest relative difference: {max(each[0] for each in found):.1e}")
    for case, (difference, losses, expected) in zip((*cases, *runs), found, strict=True):
        assert (difference < LIMIT, losses) == (True, pytest.approx(expected, abs=1e-4)), (case, difference)


@pytest.mark.slow
def test_two_ranks_share_passes(tmp_path):
    cases = [("hybrid experts with images", 2, EVERYTHING), ("sliding", 2, LORA), ("experts", 1, {})]
    check(tmp_path, 2, "DDP", cases, [(sft_manifest, "hybrid experts", 2, PACKED | SMOOTHED)])


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("ranks", "sharding"), [(2, "DDP"), (4, "DDP"), (2, "FSDP2"), (4, "FSDP2"), (2, "ZeRO3")]
)
def test_every_layout(tmp_path, ranks, sharding):
    sizes = [size for size in (1, 2, 4) if size <= ranks]
    cases = [(name, size, EVERYTHING) for name in FAMILIES for size in sizes]
    cases += [(name, 2, LORA) for name in ("sliding", "hybrid", "experts")]
    cases += [("hybrid experts with images", ranks, {"training": {"gradientCheckpointing": False}})]
    cases += [("experts", 2, {"update": {"maxTokens": 999}})]
    runs = [
        (sft_manifest, "experts", 2, SMOOTHED),
        (sft_manifest, "hybrid", ranks, PACKED),
        (tiny_manifest, "dense", 2, {}),
    ]
    check(tmp_path, ranks, sharding, cases, runs)


@pytest.mark.acceptance
@pytest.mark.parametrize(("ranks", "sharding"), [(2, "ZeRO2"), (4, "ZeRO2"), (4, "ZeRO3")])
def test_each_family_under_zero(tmp_path, ranks, sharding):
    cases = [(name, 1, EVERYTHING) for name in FAMILIES]
    check(tmp_path, ranks, sharding, [*cases, ("hybrid experts", ranks, EVERYTHING), ("sliding", 2, LORA)])
