"""Sessions at a real router, and what is left of them."""

from pathlib import Path

import psutil

from grpo_trainer.sessions import open_blocking_session, open_session
from support.router import TOKEN

MEMORY_MIB, DISK_MIB = 96, 4
SMALL = ("--workers", "1", "--session-memory-mib", str(MEMORY_MIB), "--session-disk-mib", str(DISK_MIB))

# Sleeps in a process that has done all it can to get away from its parent, and prints its pid.
DAEMON = """python -S -c '
import os, signal, time
if not os.fork():
    os.setsid()
    if pid := os.fork():
        print(pid, flush=True)
    else:
        os.setpgid(0, 0)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(120)
else:
    os.wait()
'"""


def session_at(router, **options):
    return open_blocking_session(url=router.url, token=TOKEN, **options)


def async_session_at(router, **options):
    return open_session(url=router.url, token=TOKEN, **options)


def traces_of(session):
    """Starts a daemon, and returns a function that says whether it or the session's folder still exists."""
    daemon = psutil.Process(int(session.run(DAEMON).output))
    folder = Path(session.run("pwd").output.strip()).parent

    def remain():
        return folder.exists() or daemon.is_running()

    assert daemon.is_running()
    assert remain()
    return remain
