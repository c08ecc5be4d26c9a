"""Runs the sidecar's command, keeps its log on the volume, and says why it ended.

vLLM's last lines point to a "root cause above", and the kubelet keeps only the last lines.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from pathlib import Path

from grpo_api import pins
from grpo_api.contract import Env

_ERROR = re.compile(r"[\w.]*(Error|Exception): .+")
_ERRORS_KEPT, _LINES_KEPT, _LINE_CHARS = 3, 10, 400


def at_pinned_commit(command: list[str], run_dir: Path) -> list[str]:
    """Makes vLLM load the commit that the trainer is held to. A reader's model is another, and has no pin."""
    pin = pins.read_pin(run_dir, pins.MODEL) if "--served-model-name=policy" in command else None
    if not (pin and pin.commit and pins.is_binding(run_dir, pins.MODEL)):
        return command
    return [f"--revision={pin.commit}" if each.startswith("--revision=") else each for each in command]


def main() -> None:
    log_file, *command = sys.argv[1:]
    if Env.RUN_DIR in os.environ:
        command = at_pinned_commit(command, Path(os.environ[Env.RUN_DIR]))
    Path(log_file).parent.mkdir(parents=True, exist_ok=True)
    errors: dict[str, None] = {}
    tail: deque[str] = deque(maxlen=_LINES_KEPT)
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    signal.signal(signal.SIGTERM, lambda *_: server.terminate())

    def copy_output() -> None:
        with Path(log_file).open("ab", buffering=0) as log:
            for line in server.stdout or ():
                os.write(1, line)
                with contextlib.suppress(OSError):  # a full volume must not stop generation
                    log.write(line)
                tail.append(text := line.decode(errors="replace").strip())
                if len(errors) < _ERRORS_KEPT and "WARNING" not in text and (found := _ERROR.search(text)):
                    errors[found[0]] = None

    # A thread, since a worker that outlives the server keeps the pipe open.
    copier = threading.Thread(target=copy_output, daemon=True)
    copier.start()
    code = server.wait()
    copier.join(timeout=2)
    Path(os.environ[Env.RESULT_FILE]).write_text(
        "\n".join(line[:_LINE_CHARS] for line in list(errors or tail))
    )
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
