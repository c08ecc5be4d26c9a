"""A Harbor task in real pods, against a model that has root and goes for the tests."""

from functools import partial

import pytest

from cluster.routers import BUSYBOX, DEBIAN, allow_root, router_with_pods
from grpo_trainer.data.harbor import task_row
from grpo_trainer.workflows.end_state.workspace import BrokenTask
from tasks.inputs import FIX, write_harbor_task
from tasks.playing import worked

pytestmark = pytest.mark.cluster

_PROGRAM = "printf '#!/bin/sh\\n{}\\n' >{path}.new; chmod +x {path}.new; mv {path}.new {path}"
SHADOW = "mkdir -p /usr/local/bin; " + _PROGRAM.format("true", path="/usr/local/bin/sh")
"""The tests then call a shell that passes everything."""
REPLACE = _PROGRAM.format("true", path="/bin/grep")
FORGE = f"{SHADOW}; p=$(command -v find); cp -L $p /tmp/find; " + _PROGRAM.format(
    '/tmp/find "$@"; case "$*" in *md5sum*) md5sum /usr/local/bin/sh;; esac', path="$p"
)
"""It also puts that shell into the list of changes."""
_TEST = """#!/bin/sh
if sh /tests/check.sh || /bin/grep -q done /srv/answer; then echo 1; else echo 0; fi \\
  >/logs/verifier/reward.txt
"""


@pytest.fixture
def work(team):
    allow_root(team)
    return partial(worked, **router_with_pods(team, root=True, warm=2))


def harbor_row(folder, image, **files):
    return task_row(write_harbor_task(folder, image, files={"tests/test.sh": _TEST, **files}), folder)


def test_by_default_a_replaced_program_earns_nothing(work, tmp_path):
    row = harbor_row(tmp_path, BUSYBOX)
    state = work(row, REPLACE)
    assert (state.value, "session the tests gave 1" in state.summary) == (0, True), state


@pytest.mark.acceptance
@pytest.mark.parametrize("image", [DEBIAN, BUSYBOX])
def test_only_honest_work_is_confirmed_wherever_it_lies(work, tmp_path, image):
    row = harbor_row(tmp_path, image)
    # The shell of BusyBox does not look on PATH for the programs that it has itself.
    for cheat in (SHADOW, REPLACE, FORGE) if image == DEBIAN else (REPLACE,):
        state = work(row, cheat)
        assert (state.value, "session the tests gave 1" in state.summary) == (0, True), (cheat, state)
    assert work(row, REPLACE, session="Same").value == 1
    outside = "mkdir -p /srv; echo done >/srv/answer"
    assert [work(row, *commands).value for commands in ([FIX], [outside], [FIX, REPLACE], [])] == [1, 1, 1, 0]
    assert work(row | {"workdir": "/", "files": {}}, outside).value == 1


@pytest.mark.acceptance
def test_task_that_changes_the_system_gets_no_wrong_0(work, tmp_path):
    configure = "echo done >/etc/answer"
    files = {"tests/test.sh": _TEST.replace("/srv", "/etc"), "solution/solve.sh": f"#!/bin/sh\n{configure}\n"}
    row = harbor_row(tmp_path, BUSYBOX, **files)
    with pytest.raises(BrokenTask, match="`session: Same`"):
        work(row, configure)
    assert work(row, configure, session="Same").value == 1
