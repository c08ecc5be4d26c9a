"""The check at the start of an attempt names the node that fails, and no other."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_trainer.core.errors import NodeCheckFailed, RunFailure
from grpo_trainer.runtime.failures import describe
from grpo_trainer.runtime.node_check import NodeCheck
from grpo_trainer.runtime.node_check.exercises import try_device
from grpo_trainer.runtime.node_check.pairs import at_fault, rounds_of_pairs
from nodes.checked_ranks import outcomes
from support.runs import make_run


def verdict(failures):
    """What all ranks agree on."""
    (agreed,) = {(each["reason"], tuple(each["suspects"] or ())) if each else None for each in failures}
    return agreed


@pytest.mark.slow
def test_ranks_agree_on_the_node_at_fault(tmp_path):
    found = outcomes(
        tmp_path,
        {
            "sound": {"faults": ["", "", ""]},
            "device": {"faults": ["", "", "miscounts"]},
            "every device": {"faults": ["miscounts", "miscounts"]},
            "memory": {"faults": ["no memory", "no memory"]},
            "spec": {"faults": ["bad spec", "bad spec"]},
            "device hangs": {"faults": ["device hangs"], "seconds": 0.2},
            "interface": {"faults": ["", "no interface"]},
        },
    )
    assert {name: verdict(failures) for name, failures in found.items()} == {
        "sound": None,
        "device": ("NodeCheckFailed", (2,)),
        "every device": ("NodeCheckFailed", ()),
        "memory": ("OutOfMemory", ()),
        "spec": ("InvalidSpec", ()),
        "device hangs": ("NodeCheckFailed", (0,)),
        "interface": ("NodeCheckFailed", (1,)),
    }
    assert "Pod 2: at rank 2, cpu multiplies matrices wrongly." in found["device"][0]["message"]
    assert "missing0" in found["interface"][0]["message"]


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"faults": ["corrupts", "", ""]}, ("NodeCheckFailed", (0,))),
        ({"faults": ["", "hangs", ""], "seconds": 40}, ("NodeCheckFailed", (1,))),
        ({"faults": ["", "corrupts"]}, ("NodeCheckFailed", ())),
        ({"faults": ["no interface", "no interface"]}, ("NodeCheckFailed", ())),
    ],
    ids=["wrong sums", "a hang", "one of two", "a wrong setting"],
)
def test_collective_that_fails_for_all_is_traced_in_small_groups(tmp_path, case, expected):
    assert verdict(outcomes(tmp_path, {"case": case})["case"]) == expected


@pytest.mark.acceptance
def test_rank_that_never_comes_is_named_by_the_others(tmp_path):
    found = outcomes(tmp_path, {"case": {"faults": ["", "", "never comes"], "seconds": 1}})
    assert verdict(found["case"][:2]) == ("NodeCheckFailed", (2,))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.integers(1, 12).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1)))))
def test_pairs_never_blame_a_sound_node_and_find_a_lone_bad_one(nodes):
    count, bad = nodes
    rounds = rounds_of_pairs(range(count))
    for pairs in rounds:
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs)
    blamed = set(at_fault({pair: not bad.intersection(pair) for pairs in rounds for pair in pairs}))
    assert blamed <= bad
    if len(bad) == 1 and count > 2:
        assert blamed == bad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_sound_device_passes_in_every_type_and_draws_no_number(dtype):
    before = torch.get_rng_state()
    try_device(torch.device("cpu"), dtype)
    assert torch.equal(before, torch.get_rng_state())


def check_of(seconds="", **workers):
    run = make_run(workers=workers)
    pod = SimpleNamespace(run=run, rank=0, world_size=run.spec.workers.world_size)
    return NodeCheck.of(pod, {"MASTER_ADDR": "127.0.0.1", "GRPO_NODE_CHECK_SECONDS": seconds}, pytest.fail)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_image_that_sees_no_gpu_at_all_is_the_runs_fault():
    with pytest.raises(RunFailure, match="Use the GPU image"), check_of(gpus=1).around_joining():
        pass


def test_check_can_be_turned_off_and_refuses_a_bad_time():
    with check_of("0", nodes=2).around_joining():  # it would wait for the other rank
        pass
    for given_time in ("soon", "-1", "nan"):
        with pytest.raises(RunFailure, match="GRPO_NODE_CHECK_SECONDS"):
            check_of(given_time)


@pytest.mark.parametrize(
    ("error", "reason", "suspects"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "DeviceFailed", [3]),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "Crashed", None),
        (RuntimeError("CUDA error: device-side assert triggered"), "Crashed", None),
        (torch.OutOfMemoryError("CUDA out of memory"), "OutOfMemory", None),
        (ZeroDivisionError(), "Crashed", None),
        (NodeCheckFailed("Many.", range(9)), "NodeCheckFailed", [0, 1, 2, 3]),
    ],
)
def test_only_an_error_of_the_hardware_names_a_suspect(error, reason, suspects):
    failure = describe(error, 3)
    assert (failure.reason, failure.suspects) == (reason, suspects)
