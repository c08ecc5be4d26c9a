"""A real S3 server on loopback: SeaweedFS, which `make install-seaweedfs` gets from conda-forge."""

import contextlib
import json
import secrets
import shutil
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

BUCKET = "runs"
_INSTALLED = Path(__file__).parents[2] / ".venv-seaweedfs/bin/weed"
_SERVICES = ("master", "volume", "filer", "s3")


def program():
    found = _INSTALLED if _INSTALLED.exists() else shutil.which("weed")
    if not found:
        pytest.skip("needs SeaweedFS: `make install-seaweedfs` gets it with micromamba")
    return found


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


class S3Server:
    """It has one bucket. One key may do everything, and another only read."""

    def __init__(self, folder, address="127.0.0.1"):
        """`address` is where S3 is served. The server's other parts stay on loopback."""
        self._program, self._folder, self._address = program(), folder, address
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.env, self.reader_env = self._key("writer"), self._key("reader")
        self._process = None

    def _key(self, name):
        return {
            "AWS_ACCESS_KEY_ID": name,
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "AWS_ENDPOINT_URL": f"http://{self._address}:{self.port}",
        }

    def secret(self, name="s3", **changes):
        """The Secret that `storage.secretName` names."""
        data = self.env | changes
        return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": data}

    def __enter__(self):
        identities = [
            {
                "name": env["AWS_ACCESS_KEY_ID"],
                "credentials": [
                    {"accessKey": env["AWS_ACCESS_KEY_ID"], "secretKey": env["AWS_SECRET_ACCESS_KEY"]}
                ],
                "actions": actions,
            }
            for env, actions in (
                (self.env, ["Read", "Write", "List", "Tagging"]),
                (self.reader_env, ["Read", "List"]),
            )
        ]
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))
        options = {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": self._address,
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
            **self._ports,
        }
        command = [self._program, "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self._folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                command, cwd=self._folder, env={"HOME": str(self._folder)}, stdout=log, stderr=log
            )
        try:
            self._make_bucket()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _make_bucket(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        folder = f"http://127.0.0.1:{self._ports['filer.port']}/buckets/{BUCKET}"
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                socket.create_connection((self._address, self.port), timeout=5).close()
                # The first write also makes the volumes.
                opener.open(urllib.request.Request(f"{folder}/first", b"1", method="PUT"), timeout=60).close()
                return
            is_starting = self._process.poll() is None and time.monotonic() < deadline
            assert is_starting, (self._folder / "log").read_text()[-3000:]
            time.sleep(0.1)

    @contextlib.contextmanager
    def frozen(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder)
        for service in _SERVICES:  # it has no option for their place
            Path(f"/tmp/seaweedfs-{service}-grpc-{self._ports[f'{service}.port.grpc']}.sock").unlink(
                missing_ok=True
            )
