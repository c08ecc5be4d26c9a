"""Kills a run on two ranks at random points of its saves. Ranks are forks, so that imports happen once."""

import gc
import json
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from checkpoints.launching import is_saving
from grpo_trainer.storage.disk import by_step
from grpo_trainer.storage.run_folder import whole_marker
from grpo_trainer.train import train
from support.in_process import run_here

_CHANGES = ("open", "os.chmod", "os.mkdir", "os.remove", "os.rename", "os.rmdir")
# A little more than each rank makes in one save, so that some attempts complete one.
_CALLS = (110, 12)


def _die_within_a_save(calls, delay):
    def count(event, _):
        nonlocal calls
        if event in _CHANGES and is_saving() and (calls := calls - 1) == 0:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            time.sleep(0)

    sys.addaudithook(count)


def _start(folder, document, attempt, rank, port, death):
    if pid := os.fork():
        return pid
    try:
        names = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        names |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        os.environ.update({name: str(value) for name, value in names.items()})
        if death:
            _die_within_a_save(*death)
        run_here(train, folder, document, attempt)
        os._exit(0)
    finally:
        traceback.print_exc()
        os._exit(1)


def _attempt(folder, document, number, victim=None, death=None):
    """Returns how each rank has ended. One that outlives the other must end by itself."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    pids = [_start(folder, document, number, n, port, death if n == victim else None) for n in (0, 1)]
    return [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]


def main(document, kills):
    """Prints, for each kill, the steps of the checkpoints that it has left, and whether all are whole."""
    gc.freeze()
    chance, folder, found = random.Random(0), Path("killed"), []
    assert _attempt(Path("calm"), document, 1) == [0, 0]
    for number in range(1, kills + 1):
        victim = int(chance.random() < 0.3)
        death = chance.randint(1, _CALLS[victim]), chance.uniform(0, 0.001)
        assert _attempt(folder, document, number, victim, death)[victim] == -signal.SIGKILL
        saved = by_step(folder / "checkpoints")
        found.append((list(saved), all(map(whole_marker, saved.values()))))
    assert _attempt(folder, document, kills + 1) == [0, 0]
    print(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), int(sys.argv[2]))
