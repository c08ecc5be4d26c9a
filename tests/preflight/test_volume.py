"""The check that the run's volume can be written."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.writable import check_writable
from preflight.checking import said, troubles
from support.runs import make_spec


@contextlib.contextmanager
def volume_of_mode(mode):
    """Root may write anywhere, so it plays the pods' user meanwhile."""
    user = os.geteuid()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(mode)
        os.seteuid(user or 65532)
        try:
            yield Path(folder)
        finally:
            os.seteuid(user)


@pytest.mark.parametrize("mode", [0o555, 0o000])
def test_volume_that_cannot_be_written_is_the_only_error_and_names_the_fix(mode):
    spec = make_spec()
    with volume_of_mode(mode) as volume:
        checks = inspect(spec, Surroundings(run_dir=volume / "run"))
    assert troubles(checks) == [("disk", "Error", "VolumeNotWritable")]
    assert all(part in said(checks, "disk") for part in (str(volume), "chown", "workers.podSecurityContext"))


def test_volume_that_can_be_written_passes_and_is_left_as_it_was():
    with volume_of_mode(0o777) as volume:
        here = Surroundings(run_dir=volume / "run", cache_dir=volume / "cache/hub")
        assert (check_writable(here), list(volume.iterdir())) == ([], [])


def test_model_cache_that_cannot_be_written_is_a_warning():
    with volume_of_mode(0o555) as cache:
        checks = check_writable(Surroundings(cache_dir=cache / "hub"))
    assert troubles(checks) == [("disk", "Warning", "VolumeNotWritable")]
