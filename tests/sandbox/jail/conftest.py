import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from grpo_sandbox.jail.landlock import kernel_abi
from grpo_sandbox.jail.syscalls import SUPPORTED
from sandbox.jail.harness import TOKEN, Jail

KERNELS = {
    "landlock": [],
    "first-abi": ["--max-landlock-abi", "1"],
    "no-landlock": ["--max-landlock-abi", "0", "--isolation", "Runtime"],
}


@pytest.fixture(scope="module", params=KERNELS)
def jail(request):
    has_landlock = request.param != "no-landlock"
    if not SUPPORTED or (has_landlock and not kernel_abi()):
        pytest.skip("needs Linux with Landlock")
    command = [sys.executable, "-m", "grpo_sandbox", "--port", "0", "--workers", "2", *KERNELS[request.param]]
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "GRPO_SANDBOX_TOKEN": TOKEN, "TMPDIR": folder}
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield Jail(process, Path(folder), has_landlock=has_landlock)
            finally:
                process.terminate()
