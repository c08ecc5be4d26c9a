"""Saves on two ranks: they go on with one, two or four to the undisturbed weights, and fail together."""

import errno
import json
import shutil
from pathlib import Path

import pytest

from checkpoints.launching import copy_up_to, launch
from golden import running
from golden.cases import CASES as GOLDEN
from golden.cases import checkpoint_step
from golden.comparing import distance, in_order, weight_errors
from support.runs import merged

LIMIT, STEP = 1e-3, 4
FORMAT_2 = Path(__file__).parent / "format-2"

pytestmark = pytest.mark.xdist_group("resized runs")


def _case(name, **changes):
    """On two ranks, with the step size that the golden run has."""
    return on_ranks(merged(GOLDEN[name], {"spec": changes}), 2)


def on_ranks(document, ranks):
    spec = document["spec"]
    training, before = spec["training"], spec.get("workers", {}).get("nodes", 1)
    changes = {"workers": {"nodes": ranks}}
    if "episodes" not in spec:
        each = before * training["perDeviceBatchSize"] * training["gradientAccumulationSteps"] // ranks
        size = 1 if ranks > 1 else 2
        changes["training"] = {"perDeviceBatchSize": size, "gradientAccumulationSteps": each // size}
    if (ranks, document["kind"], training.get("sharding")) == (4, "SFTRun", "FSDP2"):
        changes["training"]["nodesPerReplica"] = 2
    return merged(document, {"spec": changes})


_FSDP = {"sharding": "FSDP2"}
_SOURCES = [
    {"name": name, "weight": weight, "dataset": {"path": f"rows-{rows}.jsonl"}}
    | {"rewards": [{"name": "format", "alias": name, "pattern": "[0-3].*"}]}
    for name, weight, rows in (("few", 1, 7), ("many", 2, 11))
]
_MIXTURE = {"dataset": None, "rewards": None, "mixture": _SOURCES}
_MEMORY = {"dynamicSampling": {"memory": {"groups": 1}}}
_THIRTEEN = {"path": "rows-13.jsonl"}
CASES = {
    "ddp": _case("ddp"),
    "fsdp2": _case("moving-reference", training=_FSDP),
    # Two ranks take 14 examples in an epoch. One rank by itself would take 13, and four 16.
    "sft": _case("sft", dataset=_THIRTEEN),
    "sft-fsdp2": _case("sft", dataset=_THIRTEEN, training=_FSDP),
    "sft-drop-last": _case("sft", trainerArgs={"dataloader_drop_last": True}),
    "reference": _case("moving-reference"),
    "lora": _case("lora"),
    "lora-fsdp2": _case("lora", training=_FSDP | {"offload": "OptimizerAndParameters"}),
    "mixture": _case("ddp", **_MIXTURE, algorithm=_MEMORY),
    "iterations-fsdp2": _case("iterations", training=_FSDP, checkpoints={"every": STEP}),
    "environment": _case("environment"),
    "adafactor": _case("plain", rewards=GOLDEN["kl"]["spec"]["rewards"], trainerArgs={"optim": "adafactor"}),
    "adagrad-fsdp2": _case("sft", training=_FSDP, trainerArgs={"optim": "adagrad"}),
    "sgd": _case("sft", trainerArgs={"optim": "sgd"}),
    "resume-from": _case("ddp", training=_FSDP),
}
ZERO = {
    "zero2": _case("moving-reference", training={"sharding": "ZeRO2"}),
    "zero3": _case("moving-reference", training={"sharding": "ZeRO3"}),
}
ALL = CASES | ZERO
FAULTS = {
    "second-writes": (1, "write", errno.EIO),
    "second-flushes": (1, "flush", errno.EIO),
    "first-writes": (0, "write", errno.EIO),
    "second-is-full": (1, "write", errno.ENOSPC),
}
_QUICK = [("ddp", 1), ("fsdp2", 1), ("sft", 1), ("ddp", 2), ("zero3", 2)]


def _marked(pairs, quick):
    return [
        pytest.param(*pair, marks=pytest.mark.slow if pair in quick else pytest.mark.acceptance)
        for pair in pairs
    ]


@pytest.fixture(scope="module")
def work(request, tmp_path_factory):
    """Gives the working folder, once a launch for each number of ranks has made the selected runs."""
    work = running.working_folder(tmp_path_factory.mktemp("resized"))
    chosen = [item.callspec.params for item in request.session.items if item.module is request.module]
    new = [(each["name"], each["ranks"]) for each in chosen if each.keys() == {"name", "ranks"}]
    old = [(each["name"], each["version"], each["ranks"]) for each in chosen if "version" in each]
    faults = [each["fault"] for each in chosen if "fault" in each]

    def resumed(name, ranks):
        """On two ranks it follows the first run in the same launch, so there is no time to copy a folder."""
        folder, document = f"{name}-on-{ranks}", on_ranks(ALL[name], ranks)
        if name == "resume-from" or ranks == 2:
            return folder, merged(document, {"spec": {"resumeFrom": {"folder": name, "step": STEP}}}), 1
        copy_up_to(STEP, work / name, work / folder)
        return folder, document, 2

    def stored(name, version, ranks):
        folder, document = f"{name}-{version}-on-{ranks}", GOLDEN[name]
        shutil.copytree(FORMAT_2 / name if version == 2 else running.STORED / name / "run", work / folder)
        is_same = ranks == document["spec"].get("workers", {}).get("nodes", 1)
        return folder, document if is_same else on_ranks(document, ranks), 2

    def on(ranks):
        runs = [resumed(*each) for each in new if each[-1] == ranks]
        return runs + [stored(*each) for each in old if each[-1] == ranks]

    one_step = merged(CASES["sft"], {"spec": {"training": {"maxSteps": 1, "epochs": None}}})
    broken = [(fault, one_step, 1, *FAULTS[fault]) for fault in faults]
    if first := [(name, ALL[name], 1) for name in dict(new)] + on(2) + broken:
        launch(work, 2, first)
    for ranks in (1, 4):
        if runs := on(ranks):
            launch(work, ranks, runs)
    return work


@pytest.mark.parametrize(
    ("name", "ranks"),
    _marked([*((name, n) for n in (1, 2, 4) for name in CASES), *((name, 2) for name in ZERO)], _QUICK),
)
def test_resumed_run_samples_the_same_and_ends_at_the_same_weights(work, name, ranks):
    calm, resumed = work / name, work / f"{name}-on-{ranks}"
    later = [each for each in running.seen_in(calm)["samples"] if each["step"] > STEP]
    assert in_order(running.seen_in(resumed)["samples"]) == in_order(later)
    assert later or ALL[name]["kind"] == "SFTRun"
    expected, found = running.trained_weights(calm), running.trained_weights(resumed)
    error = distance(found, expected) / distance(expected, running.trained_weights(calm, STEP))
    print(f"{name} on {ranks}: {error:.1e} of the update since the checkpoint")
    assert error <= (LIMIT if ranks != 2 else 0)
    assert running.seen_in(resumed)["metrics"][-1]["step"] == running.seen_in(calm)["metrics"][-1]["step"]


@pytest.mark.parametrize(
    ("name", "version", "ranks"),
    _marked(
        [
            *((name, 2, 1) for name in ("moving-reference", "lora", "sft", "ddp")),
            *((name, 2, 2) for name in ("ddp", "zero3", "sft")),
            ("ddp", 1, 1),
            ("ddp", 1, 4),
            ("sft", 1, 4),
        ],
        quick=[("moving-reference", 2, 1), ("lora", 2, 1), ("ddp", 1, 1), ("zero3", 2, 2), ("sft", 2, 2)],
    ),
)
def test_checkpoint_of_an_earlier_format_resumes_on_any_number_of_ranks(work, name, version, ranks):
    folder = work / f"{name}-{version}-on-{ranks}"
    markers = [json.loads(file.read_text()) for file in sorted(folder.glob("checkpoints/*/complete.json"))]
    assert (markers[0]["formatVersion"], markers[0]["step"]) == (version, checkpoint_step(name))
    assert markers[-1]["formatVersion"] == 3
    assert max(weight_errors(folder, name).values()) < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_rank_that_fails_in_the_background_fails_the_save_on_all_and_for_its_reason(work, fault):
    is_full = fault == "second-is-full"
    expected = ("DiskFull", "No space left") if is_full else ("Crashed", "Input/output error")
    failures = running.seen_in(work / fault)["failures"]
    assert [(reason, expected[1] in message) for reason, message in failures] == [(expected[0], True)] * 2
    assert not list((work / fault).glob("*/step-*"))
    assert any((work / fault).glob("checkpoints/.attempt-1")) != is_full
