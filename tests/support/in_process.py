"""Trains in the test's own process, which spares each run the seconds that importing torch takes."""

import json
import os
import signal

from grpo_api.validation import parse_run
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.train import train
from support.local import weights_of
from support.runs import tiny_manifest


def train_here(folder, model_dir, attempt=1, **spec):
    return train_manifest(folder, tiny_manifest(model_dir, **spec), attempt)


def train_manifest(folder, document, attempt=1):
    run_here(train, folder, document, attempt)
    return weights_of(max(folder.glob("exports/step-*")))


def run_here(train, folder, document, attempt):
    run = parse_run(document, "test")
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}
    environment = {name: os.environ.get(name, value) for name, value in alone.items()}
    file = folder / f".run-{environment['RANK']}.json"
    environment |= {
        "GRPO_ATTEMPT": str(attempt),
        "GRPO_RUN_FILE": str(file),
        "GRPO_RUN_DIR": str(folder),
        "GRPO_POD_IP": "127.0.0.1",
        "GRPO_PROGRESS_PORT": "0",
        "GRPO_LEADER_PORT": "0",
        "MASTER_ADDR": "127.0.0.1",
        **({"GRPO_RESUME_DIR": run.spec.resume_from.folder} if run.spec.resume_from else {}),
    }
    folder.mkdir(exist_ok=True)
    file.write_text(json.dumps(run.to_json()))
    handler = signal.getsignal(signal.SIGTERM)
    try:
        train(Pod.from_environment(environment), Reporter(attempt))
    finally:
        signal.signal(signal.SIGTERM, handler)
