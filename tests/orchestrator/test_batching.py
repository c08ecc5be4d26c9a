"""How a batch's tokens travel between ranks."""

import json
import os
import subprocess
import sys

import pytest

from support.runs import ROOT


@pytest.mark.slow
def test_rank_receives_only_the_tokens_that_it_trains_on_and_those_once(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "orchestrator.packing_rank", tmp_path]
    subprocess.run(
        command, cwd=ROOT / "tests", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300
    )
    (first, first_received), (second, second_received) = (
        json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)
    )
    assert sorted(first[0] + second[0]) == [1, 2, 4, 5, 7, 8, 10, 11]
    assert (first[1], second[1]) == (first[0], second[0])
    assert [first_received, second_received] == pytest.approx([4, 4], abs=0.2)
