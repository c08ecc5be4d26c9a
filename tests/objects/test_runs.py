"""`grpo run` with object storage. Each pod has a folder of its own, as on a cluster."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from episodes.players import lake_manifest
from objects.saves import bucket
from support.hub_standin import WRITE_TOKEN, download, running_hub
from support.local import (
    GRPO,
    condition,
    distance,
    eventually,
    grpo,
    metrics_of,
    status_of,
    train,
    weights_of,
    write_manifest,
)
from support.runs import ROOT, merged, retriever_manifest, sft_manifest, sweep_manifest, tiny_manifest
from support.vllm import BIN, spied_sidecar, steps_out_of_sync

pytestmark = pytest.mark.xdist_group("s3")

HELD_OUT = {
    "name": "custom",
    "path": str(ROOT / "examples/data/sums-held-out.jsonl"),
    "reward": {"name": "format", "pattern": "[a-zA-Z].*"},
    "limit": 8,
}


def stored(document, url):
    return merged(document, {"spec": {"storage": {"url": url, "secretName": "s3"}}})


def fetched(run_dir, s3, *options):
    folder = run_dir.with_name(f"{run_dir.name}-model")
    done = grpo("fetch", status_of(run_dir)["storage"]["url"], folder, *options, env=s3.reader_env)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.acceptance
def test_two_pods_finish_publish_and_are_benchmarked(tmp_path, tiny_model, s3, url):
    document = tiny_manifest(
        tiny_model,
        workers={"nodes": 2},
        checkpoints={"every": 2, "keep": 1},
        hub={"repo": "tester/tiny"},
        benchmarks=[HELD_OUT],
        preflight={"enabled": True},
        logging={"tensorboard": True},
    )
    with running_hub() as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN}
        run_dir = train(tmp_path, stored(document, url), s3.secret(), env=env)
        published = download(hub, "tester/tiny", "main", tmp_path / "published")
    status = status_of(run_dir)
    place = status["storage"]["url"]
    scores = {entry["step"]: entry["benchmarks"][0] for entry in status["checkpoints"]}
    assert (list(scores), "gain" in scores[4], status["release"]["revision"]) == ([0, 2, 4], True, "main")
    assert published["model.safetensors"] == (fetched(run_dir, s3) / "model.safetensors").read_bytes()
    assert b"transformers" in published["README.md"]
    assert not {"checkpoints", "exports"} & {path.name for path in run_dir.iterdir()}
    assert [row["step"] for row in metrics_of(run_dir)] == [1, 2, 3, 4]

    objects = bucket(place, s3.env)
    names = objects.sizes()
    kept = {entry["path"] for entry in status["checkpoints"] if "path" in entry}
    assert {name.partition("/attempt")[0] for name in names if name.startswith("exports/")} == kept
    assert {name.split("/")[2] for name in names if name.startswith("logs/")} >= {"pod-0", "pod-1", "stacks"}
    assert {"pins/model.json", "benchmarks/custom/step-000000004/results.jsonl"} <= names.keys()
    assert any(name.startswith("tensorboard/") for name in names)
    everything = [objects.read(name)[0] for name in names]
    everything += [path.read_bytes() for path in run_dir.rglob("*") if path.is_file()]
    assert not any(s3.env["AWS_SECRET_ACCESS_KEY"].encode() in each for each in everything)

    assert grpo("doctor", place, env=s3.reader_env).stdout.startswith("Step 4 of 4")
    for source in (place, run_dir):
        assert grpo("report", source, "-o", tmp_path / "page.html", env=s3.reader_env).returncode == 0
        assert "custom" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_run_waits_through_an_outage_for_longer_than_a_stall_and_finishes(
    tmp_path, tiny_model, s3, relay, url
):
    document = stored(sft_manifest(tiny_model, stalls={"afterSeconds": 5}), url)
    manifest = write_manifest(tmp_path, document, s3.secret(**relay.env))
    is_away = []

    def go_away(method, path):
        if not is_away and "/step-000000002/" in path:
            is_away.append(True)
        return "cut" if is_away == [True] else None

    def waits():
        assert run.poll() is None
        status = status_of(tmp_path / "run") if is_away else {}
        return condition(status, "Stalled").get("reason") == "WaitingForStorage" and status

    relay.on_request = go_away
    with subprocess.Popen([GRPO, "run", manifest, "--dir", tmp_path / "run"]) as run:
        try:
            assert "does not answer" in eventually(waits, 300)["progress"]["waiting"]
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(8)
            is_away.append(False)
            assert run.wait(300) == 0
        finally:
            run.terminate()
    status = status_of(tmp_path / "run")
    assert (status["attempt"]["number"], [entry["step"] for entry in status["checkpoints"]]) == (1, [2, 4])
    assert distance(weights_of(fetched(tmp_path / "run", s3)), weights_of(tiny_model)) > 0


@pytest.mark.acceptance
@pytest.mark.parametrize("sharding", ["DDP", "FSDP2", "ZeRO2", "ZeRO3"])
def test_two_pods_that_are_killed_during_a_save_end_at_the_weights_of_a_run_on_a_volume(
    tmp_path, tiny_model, s3, relay, url, sharding
):
    document = tiny_manifest(tiny_model, workers={"nodes": 2}, training={"sharding": sharding, "maxSteps": 6})
    expected = weights_of(train(tmp_path / "volume", document) / "exports/step-000000006")
    document = merged(stored(document, url), {"spec": {"restarts": {"limit": 1, "backoffSeconds": 0}}})
    manifest, killed = write_manifest(tmp_path, document, s3.secret(**relay.env)), []

    def kill(method, path):
        if path.endswith("/step-000000004/attempt-1/complete.json") and not killed:
            killed.extend(
                p
                for p in psutil.Process(run.pid).children(recursive=True)
                if p.cmdline()[-1:] == ["grpo_trainer"]
            )
            for process in killed:
                process.send_signal(signal.SIGKILL)

    relay.on_request = kill
    with subprocess.Popen([GRPO, "run", manifest, "--dir", tmp_path / "run"]) as run:
        assert run.wait() == 0
    starts = [json.loads(line) for line in (tmp_path / "run/attempts.jsonl").read_text().splitlines()]
    assert [start["resumedStep"] for start in starts] == [0, 2]
    assert [row["attempt"] for row in metrics_of(tmp_path / "run")] == [1, 1, 2, 2, 2, 2]
    assert distance(weights_of(fetched(tmp_path / "run", s3)), expected) < 1e-6


@pytest.mark.acceptance
def test_later_runs_start_from_an_export_and_from_a_checkpoint_in_the_store(tmp_path, tiny_model, s3, url):
    two = {"workers": {"nodes": 2}}
    warm = stored(sft_manifest(tiny_model, **two), url)
    source = {"name": None, "fromRun": {"kind": "SFTRun", "name": "warm"}}
    checked = {"preflight": {"enabled": True}}
    later = tiny_manifest(
        tiny_model, model=source, training={"maxSteps": 2, "learningRate": 1e-9}, **two, **checked
    )
    runs = train(
        tmp_path, warm, merged(stored(later, url), {"spec": {"benchmarks": [HELD_OUT]}}), s3.secret()
    )
    start = weights_of(fetched(runs / "warm", s3))
    assert (
        distance(weights_of(fetched(runs / "tiny", s3)), start)
        < 1e-6
        < distance(start, weights_of(tiny_model))
    )
    assert [entry["step"] for entry in status_of(runs / "tiny")["checkpoints"] if entry["benchmarks"]] == [
        0,
        2,
    ]

    resume = {"folder": status_of(runs / "warm")["storage"]["url"], "step": 2}
    again = merged(warm, {"metadata": {"name": "again"}, "spec": {"resumeFrom": resume, **checked}})
    run_dir = train(tmp_path / "again", again, s3.secret())
    assert [row["step"] for row in metrics_of(run_dir)] == [3, 4]
    assert distance(weights_of(fetched(run_dir, s3)), start) < 1e-6
    checks = json.loads(grpo("preflight", tmp_path / "again/run.yaml", "--json").stdout)["checks"]
    assert any("goes on after step 2" in check["message"] for check in checks)


@pytest.mark.vllm
@pytest.mark.acceptance
def test_sidecar_starts_from_an_export_in_the_store(tmp_path, tiny_model, s3, url):
    warm = stored(sft_manifest(tiny_model, training={"maxSteps": 2}), url)
    source = {"name": None, "fromRun": {"kind": "SFTRun", "name": "warm"}}
    later = tiny_manifest(tiny_model, model=source, training={"maxSteps": 2}, rollout=spied_sidecar())
    with_vllm = {"PATH": f"{os.environ['PATH']}{os.pathsep}{BIN}"}
    metrics = metrics_of(train(tmp_path, warm, stored(later, url), s3.secret(), env=with_vllm) / "tiny")
    assert (len(metrics), steps_out_of_sync(metrics)) == (2, [])


@pytest.mark.acceptance
def test_retriever_trains_on_two_pods_and_is_benchmarked(tmp_path, tiny_encoder, s3, url):
    held_out = {"name": "fact_f1", "path": str(ROOT / "examples/data/employers-held-out.jsonl"), "limit": 8}
    document = retriever_manifest(
        tiny_encoder, workers={"nodes": 2}, benchmarks=[held_out], checkpoints={"every": 4}
    )
    run_dir = train(tmp_path, stored(document, url), s3.secret())
    assert [entry["step"] for entry in status_of(run_dir)["checkpoints"] if entry["benchmarks"]] == [0, 4]
    longer = {"resumeFrom": {"folder": status_of(run_dir)["storage"]["url"]}, "training": {"maxSteps": 6}}
    document = merged(stored(document, url), {"spec": {**longer, "benchmarks": []}})
    assert [row["step"] for row in metrics_of(train(tmp_path / "longer", document, s3.secret()))] == [5, 6]
    assert (fetched(run_dir, s3) / "retriever.json").exists()


@pytest.mark.acceptance
def test_each_run_of_a_sweep_has_its_folder_and_its_traces(tmp_path, player, s3, url):
    run = lake_manifest(player, training={"maxSteps": 2})
    sweep = sweep_manifest(stored(run, url), grid={"training.learningRate": [1e-3, 1e-4]})
    folder = train(tmp_path, sweep, env=s3.env)  # with no Secret in the file, the shell's variables serve
    places = [
        status_of(folder / entry["run"])["storage"]["url"] for entry in status_of(folder)["leaderboard"]
    ]
    assert len(set(places)) == 2
    assert grpo("traces", places[0], "--limit", 1, env=s3.reader_env).stdout.startswith("=== ")
    assert grpo("report", folder, "-o", tmp_path / "page.html").returncode == 0


@pytest.mark.acceptance
@pytest.mark.parametrize(
    ("bucket_name", "changes", "reason"),
    [
        ("runs", {"AWS_SECRET_ACCESS_KEY": "wrong-0123456789"}, "StorageDenied"),
        ("none", {}, "BucketNotFound"),
    ],
)
def test_store_that_refuses_fails_the_run_before_any_attempt(
    tmp_path, tiny_model, s3, bucket_name, changes, reason
):
    document = stored(tiny_manifest(tiny_model, preflight={"enabled": True}), f"s3://{bucket_name}/team")
    status = status_of(train(tmp_path, document, s3.secret(**changes), exits=1))
    assert (condition(status, "Failed")["reason"], status.get("attempt")) == (reason, None)
    done = grpo("preflight", tmp_path / "run.yaml", "--json")
    assert (done.returncode, json.loads(done.stdout)["checks"][0]["reason"]) == (1, reason)
