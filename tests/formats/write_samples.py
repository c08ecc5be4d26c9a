"""Writes what this release stores into a new folder of samples. Those of a release are never edited.

PYTHONPATH=tests .venv/bin/python -m formats.write_samples tests/formats/VERSION
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import transformers
import yaml

from controller.busy_world import HUB, MATH, Busy
from controller.sweep_board import Board
from controller.world import World
from episodes.players import lake_manifest
from formats import field_list
from grpo_api.reports import ProgressReport, Result
from grpo_api.validation import parse_object, parse_run
from grpo_operator.local.folders import save_run
from grpo_trainer import train
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.publishing.revisions import STAMP, Stamp
from grpo_trainer.retriever import job as retriever_job
from grpo_trainer.retriever import train as retriever_train
from support.in_process import run_here
from support.runs import EMPLOYERS, ROOT, SUMS, UID, manifest, retriever_manifest, sft_manifest, tiny_manifest
from support.tiny_encoder import write_tiny_encoder
from support.tiny_model import write_tiny_model

_LEAST = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}


def _write_inputs():
    for write, name, auto, sizes in (
        (write_tiny_model, "model", transformers.AutoModelForCausalLM, {"head_dim": 4}),
        (write_tiny_encoder, "encoder", transformers.AutoModel, {"max_position_embeddings": 64}),
    ):
        config = transformers.AutoConfig.from_pretrained(write(Path(name)), **_LEAST, **sizes)
        torch.manual_seed(0)
        auto.from_config(config).save_pretrained(name)
    for source in (SUMS, EMPLOYERS):
        Path(source.name).write_text("".join(source.read_text().splitlines(keepends=True)[:8]))


def _world_of(document):
    world = World()
    document["metadata"] |= {"namespace": "team", "uid": UID}
    world.run = parse_run(document, "")
    return world


def _train_to_step_2(trainer, name, document):
    run_here(trainer.train, Path(name), document, 1)
    return _cut_to_step_2(name, document)


def _cut_to_step_2(name, document):
    """Leaves a run of 4 steps as a kill before its last save would."""
    folder = Path(name)
    for part in ("checkpoints", "exports"):
        shutil.rmtree(folder / part / "step-000000004")
    (folder / "exported.json").write_text("[2]")
    (world := _world_of(document)).start()
    world.progress(2, 4, exports=[2])
    save_run(folder, (run := world.settle().run).to_json())
    return run.spec


def _write_runs():
    held_out = {"name": "custom", "path": SUMS.name, "limit": 3, "samples": 2}
    held_out["reward"] = {"name": "format", "pattern": "[a-zA-Z].*"}
    document = tiny_manifest("model", dataset={"path": SUMS.name}, benchmarks=[held_out])
    spec = _train_to_step_2(train, "grpo", document)
    for step in (0, 2):
        score_step(spec, Path("grpo"), label="custom", step=step, devices=(), graders=Graders(None, None))
    document = retriever_manifest(
        "encoder",
        dataset={"path": EMPLOYERS.name},
        retrieval={"maxPassageTokens": 32, "maxPieceTokens": 16},
        benchmarks=[{"name": "fact_f1", "path": EMPLOYERS.name, "limit": 3}],
    )
    spec = _train_to_step_2(retriever_train, "retriever", document)
    retriever_job.score_step(spec, Path("retriever"), label="fact_f1", step=2, on_gpu=False)
    document = lake_manifest("model", training={"maxSteps": 1}, algorithm={"generations": 2})
    run_here(train.train, Path("lake"), document, 1)
    for part in ("checkpoints", "exports"):
        shutil.rmtree(Path("lake", part))


def _write_other_checkpoints():
    data = {"path": SUMS.name}
    _train_to_step_2(train, "sft", sft_manifest("model", dataset=data))
    _train_to_step_2(train, "lora", tiny_manifest("model", dataset=data, training={"lora": {"rank": 2}}))
    document = tiny_manifest("model", dataset=data, workers={"nodes": 2}, training={"sharding": "ZeRO3"})
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "formats.sharded_rank", "sharded", json.dumps(document)]
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=env, check=True, timeout=900)
    _cut_to_step_2("sharded", document)
    # DeepSpeed copies scripts of its own into each checkpoint. Resuming does not use them.
    checkpoint = Path("sharded/checkpoints/step-000000002")
    marker = json.loads((checkpoint / "complete.json").read_text())
    for script in list(checkpoint.glob("*.py")):
        script.unlink()
        del marker["sizes"][script.name]
    (checkpoint / "complete.json").write_text(json.dumps(marker))


def _running(document):
    world = _world_of(document)
    world.fail(world.start()[0])
    world.settle().wait(3600).start()
    world.progress(2, 4, exports=[2], metrics={"loss": 0.5})
    return world.settle().run


def _write_objects():
    busy = Busy(scores=lambda step: 0.2 + step / 20, hub=HUB, benchmarks=MATH).save(5, 10).complete()
    while busy.settle().status.phase != "Succeeded":
        for task, job in busy.jobs().items():
            busy.work(task, job)
    board = Board(2, halving={"firstStep": 10}, maxConcurrent=2).settle()
    board.report(1, scores=[0.5]).report(2, scores=[0.1])
    retried = {"restarts": {"limit": 3}, "dataset": {"path": "data.jsonl"}}
    objects = [
        busy.run,
        _running(manifest("running", preflight={"enabled": False})),
        _running(sft_manifest(**retried)),
        _running(retriever_manifest(**retried)),
        parse_object(board.document, ""),
    ]
    Path("objects.yaml").write_text(yaml.safe_dump_all([each.to_json() for each in objects], sort_keys=False))


def main():
    (root := Path(sys.argv[1]).absolute()).mkdir()
    os.chdir(root)
    _write_objects()
    Path("fields.txt").write_text("".join(f"{line}\n" for line in field_list.lines()))
    _write_inputs()
    _write_runs()
    _write_other_checkpoints()
    report = ProgressReport.model_validate_json(Path("grpo/progress.json").read_bytes())
    Path("termination-message.json").write_bytes(Result(report=report).encode())
    Path(STAMP).write_text(Stamp(run="tiny", uid=UID, step=2, has_scores=True).model_dump_json())
    for hidden in list(root.rglob(".*")):
        shutil.rmtree(hidden) if hidden.is_dir() else hidden.unlink()
    for settings in root.glob("*/benchmarks/*/*/settings.json"):
        settings.write_text(settings.read_text().replace(f"{root}/", ""))


if __name__ == "__main__":
    main()
