"""Watches which addresses a `grpo run` listens on."""

import contextlib
import ipaddress
import subprocess
import time

import psutil

from support.local import GRPO, write_manifest


def listeners_of_run(folder, *documents, env):
    """Runs a manifest to its end. Returns each address that it listened on, with the program that did."""
    command, found = [GRPO, "run", write_manifest(folder, *documents), "--dir", folder / "run"], {}
    with subprocess.Popen(command, env=env) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                parent = psutil.Process(run.pid)
                for process in (parent, *parent.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        for each in process.net_connections("tcp"):
                            if each.status == psutil.CONN_LISTEN:
                                found.setdefault(tuple(each.laddr), " ".join(process.cmdline()))
            time.sleep(0.2)
    logs = (log.read_text()[-3000:] for log in folder.glob("run/logs/*/*/*.log"))
    assert run.returncode == 0, "\n".join(logs)
    return found


def beyond_loopback(listeners):
    return {
        address: who for address, who in listeners.items() if not ipaddress.ip_address(address[0]).is_loopback
    }
