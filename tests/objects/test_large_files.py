"""A file past 32-bit sizes goes up and down whole. As a script, it moves one and prints its peak memory."""

import hashlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile

import pytest

from objects.saves import pod, taken_over
from support.runs import ROOT
from support.s3_server import S3Server

MIB = 2**20
SIZE, NAME = 4097 * MIB + 1, "global_step1/zero_pp_rank_0_optim_states.pt"


def _write(file):
    """Each MiB starts with its number, so a part in the wrong place shows."""
    file.parent.mkdir(parents=True)
    block = random.Random(0).randbytes(MIB)
    with file.open("wb") as stream:
        for number in range(SIZE // MIB):
            stream.writelines([number.to_bytes(8), block[8:]])
        stream.write(b"!")


def _digest(file):
    with file.open("rb") as stream:
        return file.stat().st_size, hashlib.file_digest(stream, "sha256").hexdigest()


def _peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(url, scratch):
    folder, _ = taken_over(url, os.environ, scratch, 1)
    _write((staged := folder.staging / "checkpoint-1") / NAME)
    found = {"sent": _digest(staged / NAME), "before": _peak_mib()}
    folder.commit(staged, 1, 1)
    found["up"] = _peak_mib()
    local = pod(url, os.environ, scratch, 2).local_copy(taken_over(url, os.environ, scratch, 2)[1])
    found |= {"down": _peak_mib(), "received": _digest(local.path / NAME)}
    print(json.dumps(found))


@pytest.mark.acceptance
def test_file_of_over_4_gib_arrives_whole_and_is_never_in_memory(tmp_path, url):
    (tmp_path / "s3").mkdir()
    with S3Server(tmp_path / "s3") as s3, tempfile.TemporaryDirectory(dir=tmp_path) as scratch:
        command = [sys.executable, "-m", "objects.test_large_files", url, scratch]
        env = os.environ | s3.env | {"PYTHONPATH": str(ROOT / "tests")}
        found = json.loads(subprocess.run(command, env=env, stdout=subprocess.PIPE, check=True).stdout)
    print(found)
    assert (found["received"], found["sent"][0]) == (found["sent"], SIZE)
    assert found["down"] - found["before"] < 512


if __name__ == "__main__":
    main(*sys.argv[1:])
