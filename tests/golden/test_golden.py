"""Training does what it did when the golden runs were recorded, from the start and from a checkpoint."""

import gzip
import re
from itertools import islice
from pathlib import Path

import pytest

from golden import running
from golden.cases import CASES, ONE_RANK, TWO_RANKS, checkpoint_step
from golden.comparing import differences, golden_of
from golden.running import ORIGINS, STORED

pytestmark = pytest.mark.slow


def assert_golden(work, name, origin):
    if first := list(islice(differences(running.folder_of(work, name, origin), name, origin), 3)):
        pytest.fail("\n".join([f"{name} from the {origin} first differs in:", *first]), pytrace=False)


@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("name", ONE_RANK)
def test_one_rank_repeats_the_golden_run(tmp_path, name, origin):
    running.run_on_one_rank(work := running.working_folder(tmp_path), name, origin)
    assert_golden(work, name, origin)


@pytest.fixture(scope="module")
def two_ranks(request, tmp_path_factory):
    """One launch makes the runs of all the tests that are selected. Gives its folder and its errors."""
    chosen = (item.callspec.params for item in request.session.items if item.name.startswith(_TWO_RANKS_TEST))
    work = running.working_folder(tmp_path_factory.mktemp("golden"))
    return work, running.run_on_two_ranks(work, [(each["name"], each["origin"]) for each in chosen])


@pytest.mark.xdist_group("golden runs on two ranks")
@pytest.mark.parametrize("origin", ORIGINS)
@pytest.mark.parametrize("name", TWO_RANKS)
def test_two_ranks_repeat_the_golden_run(two_ranks, name, origin):
    work, errors = two_ranks
    assert running.has_ended(running.folder_of(work, name, origin)), errors
    assert_golden(work, name, origin)


_TWO_RANKS_TEST = test_two_ranks_repeat_the_golden_run.__name__


def column(name, metric):
    return [row[metric] for row in golden_of(name)["metrics"] if metric in row]


@pytest.mark.parametrize("name", CASES)
def test_weights_move_before_and_after_a_checkpoint_within_the_second_epoch(name):
    step, norms, epochs = checkpoint_step(name), column(name, "grad_norm"), column(name, "epoch")
    assert min(max(norms[:step]), max(norms[step:])) > 0.01
    assert "dataset" not in CASES[name]["spec"] or 1 < epochs[step - 1] < 2 < epochs[-1]


def test_cases_reach_what_they_are_for():
    for name in ("dynamic-sampling", "ddp"):
        assert max(column(name, "sampling/extra_rounds")[checkpoint_step(name) :]) > 0
    for name in ("kl", "moving-reference", "lora", "environment", "zero3"):
        assert column(name, "kl")[-1] > 1e-4
    for name in ("plain", "zero2"):
        norms = column(name, "grad_norm")
        assert min(norms) < CASES[name]["spec"]["training"]["maxGradNorm"] < max(norms)
    assert max(column("iterations", "clip_ratio/region_mean")) > 0


def test_stored_files_name_no_folder_of_the_machine_that_wrote_them():
    for file in filter(Path.is_file, STORED.rglob("*")):
        data = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        assert not re.search(rb"/(tmp|home|root|work|usr|Users)/", data), file
