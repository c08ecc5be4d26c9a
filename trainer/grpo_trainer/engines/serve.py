"""Runs the sidecar's command, keeps its log on the volume, and says why it ended."""

import os
import signal
import sys
import time
from pathlib import Path

from grpo_api import pins
from grpo_api.contract import FETCHED_FILE, Env
from grpo_trainer.engines.vllm_process import VllmProcess


def at_pinned_commit(command: list[str], run_dir: Path) -> list[str]:
    """Makes vLLM load the commit that the trainer is held to. A reader's model is another, and has no pin."""
    pin = pins.read_pin(run_dir, pins.MODEL) if "--served-model-name=policy" in command else None
    if not (pin and pin.commit and pins.is_binding(run_dir, pins.MODEL)):
        return command
    return [f"--revision={pin.commit}" if each.startswith("--revision=") else each for each in command]


def main() -> None:
    log_file, *command = sys.argv[1:]
    if Env.STORAGE_URL in os.environ:  # the trainer fetches the pins, and another run's export
        while not Path(os.environ[Env.RUN_DIR], FETCHED_FILE).exists():
            time.sleep(0.2)
    if Env.RUN_DIR in os.environ:
        command = at_pinned_commit(command, Path(os.environ[Env.RUN_DIR]))
    Path(log_file).parent.mkdir(parents=True, exist_ok=True)
    vllm = VllmProcess(command, Path(log_file))
    signal.signal(signal.SIGTERM, lambda *_: vllm.process.terminate())
    code = vllm.process.wait()
    Path(os.environ[Env.RESULT_FILE]).write_text(vllm.cause())
    sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    main()
