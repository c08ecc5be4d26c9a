"""A run's folder on a real S3 server: saving, resuming, pruning, fencing, kills and outages."""

import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpo_api.errors import Outage
from grpo_api.formats import NewerFormat
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes import traces
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.bucket import PART_BYTES
from grpo_trainer.storage.objects.run_store import RunStore
from grpo_trainer.storage.run_folder import Superseded
from objects.saves import SHARES, author, bucket, content, pod, save, stage, taken_over
from support.local import grpo
from support.runs import ROOT, make_spec

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]


def saves_in(url, s3):
    """The folders of checkpoints and exports that have any object."""
    names = (name.split("/") for name in bucket(url, s3.env).sizes())
    found = {(shelf, int(rest[0][5:]), int(rest[1][8:])) for shelf, *rest in names if len(rest) > 2}
    return sorted(found)


def trained(url, s3, tmp_path, *steps, **options):
    folder, _ = taken_over(url, s3.env, tmp_path, 1, **options)
    for step in steps:
        save(folder, step)
    return folder


def test_pods_that_share_no_folder_save_and_each_fetches_only_its_share(url, s3, tmp_path):
    size = 2 * PART_BYTES + 1
    first, nothing = taken_over(url, s3.env, tmp_path, 1)
    second = pod(url, s3.env, tmp_path, 1)
    save(first, 1, second, size)
    first.log_metrics(2, {"loss": 1})
    first.exchange_records()
    assert not [path for each in (first, second) for path in each.staging.rglob("*") if path.is_file()]
    again, checkpoint = taken_over(url, s3.env, tmp_path, 2)
    assert (nothing, checkpoint.step, list(again.metrics())) == (None, 1, [{"step": 1, "loss": 1}])
    local = pod(url, s3.env, tmp_path, 2).local_copy(checkpoint, later=lambda name: name in SHARES)
    with ThreadPoolExecutor() as ranks:
        list(ranks.map(local.fetch, [SHARES[1:]] * 3))
    assert sorted(path.name for path in (local.path / "state").iterdir()) == [".metadata", "__1_0.distcp"]
    assert (local.path / SHARES[1]).read_bytes() == content(SHARES[1], 1, 1, size)


def test_only_the_newest_saves_and_the_spared_one_are_kept(url, s3, tmp_path):
    folder = trained(url, s3, tmp_path, 1, 2)
    for step in (3, 4):
        save(folder, step, spared=1)
    assert saves_in(url, s3) == [
        *(("checkpoints", step, 1) for step in (1, 3, 4)),
        *(("exports", step, 1) for step in (3, 4)),
    ]
    assert (folder.checkpoint_steps(), folder.exports.present()) == ([1, 3, 4], [3, 4])
    assert folder.exports.ever() == [1, 2, 3, 4]


def test_tidying_removes_exports_and_leaves_a_save_that_is_under_way(url, s3, tmp_path):
    folder = trained(url, s3, tmp_path, 1, 2, 3, spec=make_spec(hub={"repo": "team/model"}))
    staged = stage(folder, 4, ["export/model.safetensors", SHARES[0]])
    sizes = folder.hand_over(staged, 4, ["export/model.safetensors", SHARES[0]])
    tidier = RunStore(url, tmp_path / "job", Access(s3.env))
    assert tidier.prune_exports(through=3, spared=[2]).exported == [1, 2, 3]
    folder.commit(staged, 4, 1000, sizes)
    assert [step for shelf, step, _ in saves_in(url, s3) if shelf == "exports"] == [2, 4]
    tidier.fetch_export(4)
    fetched = tidier.root / "exports/step-000000004/model.safetensors"
    assert fetched.read_bytes() == content("export/model.safetensors", 4, 1)
    with pytest.raises(RunFailure, match="has no export of step 3"):
        tidier.fetch_export(3)


@pytest.mark.parametrize("name", [SHARES[1], "complete.json"])
def test_damaged_checkpoint_is_set_aside_and_its_export_never_changes(url, s3, tmp_path, name):
    trained(url, s3, tmp_path, 1, 2)
    bucket(url, s3.env).delete([f"checkpoints/step-000000002/attempt-1/{name}"])
    again, checkpoint = taken_over(url, s3.env, tmp_path, 2)
    save(again, 2)
    assert checkpoint.step == 1
    assert saves_in(url, s3) == [
        *(("checkpoints", *each) for each in ((1, 1), (2, 1), (2, 2))),
        *(("exports", step, 1) for step in (1, 2)),
    ]


@pytest.mark.parametrize(
    ("index", "error"),
    [(None, "is missing"), (b"{", "cannot be read"), (b'{"formatVersion": 9}', "has format 9")],
)
def test_run_whose_index_is_lost_or_newer_is_left_as_it_is(url, s3, tmp_path, index, error):
    trained(url, s3, tmp_path, 1)
    (objects := bucket(url, s3.env)).delete(["index.json"])
    if index:
        objects.write("index.json", index, replaces=None)
    before = objects.sizes()
    with pytest.raises((RunFailure, NewerFormat), match=error):
        taken_over(url, s3.env, tmp_path, 2)
    assert objects.sizes() == before


def test_records_follow_the_folder_but_for_links_and_hidden_files(url, s3, tmp_path):
    folder, objects = trained(url, s3, tmp_path), bucket(url, s3.env)
    (kept := folder.root / "traces").mkdir()
    (tmp_path / "private").write_text("key")
    (kept / "link").symlink_to(tmp_path / "private")
    for name in ("old", "new", ".draft"):
        (kept / name).write_text(name)
    folder.exchange_records()
    assert objects.sizes("traces").keys() == {"old", "new"}
    again, _ = taken_over(url, s3.env, tmp_path, 2)
    (again.root / "traces/old").unlink()
    again.exchange_records()
    assert objects.sizes("traces").keys() == {"new"}


def test_benchmarks_are_listed_the_more_seldom_the_more_records_they_have(
    url, s3, relay, tmp_path, monkeypatch
):
    objects, now, lists = bucket(url, s3.env), [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    for number in range(20):
        objects.write(f"benchmarks/sums/step-{number:09d}/completions.jsonl", b"", replaces=None)
    folder, _ = taken_over(url, relay.env, tmp_path, 1, spec=make_spec(benchmarks=[{"name": "math_500"}]))
    objects.write(summary := "benchmarks/sums/step-000000001/summary.json", b"{}", replaces=None)
    relay.on_request = lambda _, path: lists.append(now[0]) if "list-type" in path else None
    for now[0] in (1, 2, 3):
        folder.exchange_records(is_urgent=False)
    assert (lists, (folder.root / summary).exists()) == ([2], True)


def test_each_file_that_is_uploaded_is_a_sign_of_life(url, s3, tmp_path):
    folder, signs = trained(url, s3, tmp_path), []
    folder.on_file = lambda: signs.append(1)
    folder.hand_over(stage(folder, 1, SHARES), 1, SHARES)
    assert len(signs) == len(SHARES)


def test_export_that_cannot_be_fetched_whole_leaves_nothing_behind(url, s3, tmp_path):
    trained(url, s3, tmp_path, 1)
    bucket(url, s3.env).delete(["exports/step-000000001/attempt-1/grpo-export.json"])
    with pytest.raises(Outage, match="has been removed"):
        RunStore(url, tmp_path, Access(s3.env)).fetch_export(1, tmp_path / "downloads/model")
    assert list((tmp_path / "downloads").iterdir()) == []


@pytest.mark.parametrize(("step", "fetched"), [(None, 9), (8, 5), (2, 3)])
def test_traces_command_fetches_only_the_batch_that_it_shows(url, s3, relay, tmp_path, step, fetched):
    folder, read = trained(url, s3, tmp_path), []
    for number in (3, 5, 9):
        traces.keep(folder.root, number, [], newest=3)
    folder.exchange_records()
    relay.on_request = lambda _, path: read.append(path.rpartition("/")[2]) if "/traces/s" in path else None
    done = grpo("traces", url, *(["--step", step] if step else []), env=relay.env)
    assert read == [f"step-{fetched:09d}.jsonl.gz"]
    assert ("are of step 3" in done.stderr, done.returncode) == ((True, 2) if step == 2 else (False, 0))


def test_old_attempt_that_wakes_up_at_any_request_of_a_save_changes_none_of_the_new_ones_work(
    s3, relay, tmp_path, url
):
    """Its requests are held from the nth on, while a new attempt saves the same step and the next."""
    for held_from in itertools.count():
        place, count = f"{url}/{held_from}", itertools.count()
        is_held, goes_on = threading.Event(), threading.Event()

        def hold(method, path, held_from=held_from, count=count, is_held=is_held, goes_on=goes_on):
            if next(count) >= held_from:
                is_held.set()
                goes_on.wait()

        old, _ = taken_over(place, relay.env, tmp_path, 1)
        for step in (1, 2):
            save(old, step)
        relay.on_request = hold
        with ThreadPoolExecutor() as threads:
            saving = threads.submit(save, old, 3)
            saving.add_done_callback(lambda _, is_held=is_held: is_held.set())
            is_held.wait()
            if saving.done():
                saving.result()
                break
            new, resumed = taken_over(place, s3.env, tmp_path, 2)
            for step in range(resumed.step + 1, 5):
                save(new, step)
            objects = bucket(place, s3.env)
            before = {name: objects.read(name)[0] for name in objects.sizes()}
            goes_on.set()
            with contextlib.suppress(Superseded):
                saving.result()
        assert {name: objects.read(name)[0] for name in before} == before, held_from
        assert author(*taken_over(place, s3.env, tmp_path, 3)) == 2
        assert {step for _, step, _ in saves_in(place, s3)} == {3, 4}
        with pytest.raises(Superseded):
            save(old, 5)
        with pytest.raises(Superseded):
            old.log_metrics(6, {})
    assert held_from > 12


@pytest.mark.parametrize("kills", [3, pytest.param(40, marks=pytest.mark.acceptance)])
def test_kills_at_random_points_of_a_save_lose_no_checkpoint(url, s3, tmp_path, kills):
    chance, size, cut_short = random.Random(kills), PART_BYTES + 1, 0
    for attempt in range(1, 2 * kills, 2):
        command = [sys.executable, "-m", "objects.saves", url, tmp_path, str(attempt), str(size)]
        env = os.environ | s3.env | {"PYTHONPATH": str(ROOT / "tests")}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            started, steps = time.monotonic(), [saver.stdout.readline()]
            time.sleep(chance.random() * (time.monotonic() - started))
            saver.kill()
            told = int([*steps, *saver.stdout][-1])
        left = saves_in(url, s3)
        folder, checkpoint = taken_over(url, s3.env, tmp_path, attempt + 1)
        assert checkpoint.step in (told, told + 1)
        assert author(folder, checkpoint, size) == attempt
        assert [row["step"] for row in folder.metrics()] == list(range(1, checkpoint.step + 1))
        kept = [checkpoint.step - 1, checkpoint.step]
        assert saves_in(url, s3) == [
            (shelf, step, attempt) for shelf in ("checkpoints", "exports") for step in kept
        ]
        cut_short += left != saves_in(url, s3)
        for each in tmp_path.iterdir():
            shutil.rmtree(each)
    print(f"{cut_short} of {kills} kills left objects to clear")
    assert cut_short or kills < 10


@pytest.mark.parametrize("fate", ["cut", "busy", "unrouted"])
def test_save_waits_through_an_outage_and_says_so(url, s3, relay, tmp_path, fate):
    waits = []

    def on_wait(reason):
        waits.append(reason)
        relay.on_request = lambda *_: None

    folder, _ = taken_over(url, relay.env, tmp_path, 1, on_wait=on_wait)
    relay.on_request = lambda *_: fate
    folder.log_metrics(1, {})  # a step does not wait
    assert not waits
    save(folder, 2)
    assert (waits[0].startswith(f"{url} does not answer"), waits[-1]) == (True, None)
    assert taken_over(url, s3.env, tmp_path, 2)[1].step == 2


def test_conditional_write_whose_answer_is_lost_counts_once(url, s3, relay, tmp_path):
    folder, _ = taken_over(url, relay.env, tmp_path, 1)
    losing = {"index.json", "metrics.jsonl"}

    def lose(method, path):
        if method == "PUT" and (name := path.rpartition("/")[2]) in losing:
            losing.remove(name)
            return "lose"
        return None

    relay.on_request = lose
    save(folder, 1)
    index = json.loads(bucket(url, s3.env).read("index.json")[0])
    assert (losing, index["exported"], list(index["exports"])) == (set(), [1], ["1"])
    assert saves_in(url, s3) == [("checkpoints", 1, 1), ("exports", 1, 1)]


def test_upload_in_parts_whose_last_answer_is_lost_is_whole(url, s3, relay, tmp_path):
    folder, _ = taken_over(url, relay.env, tmp_path, 1)
    fates = ["lose"]
    relay.on_request = lambda method, path: (
        method == "POST" and "uploadId" in path and bool(fates) and fates.pop()
    )
    save(folder, 1, size=PART_BYTES + 1)
    assert (fates, author(*taken_over(url, s3.env, tmp_path, 2), PART_BYTES + 1)) == ([], 1)


def test_file_that_has_gone_is_no_outage(url, s3, tmp_path):
    objects = bucket(url, s3.env, wait_seconds=0)
    with pytest.raises(FileNotFoundError):
        objects.upload("log", tmp_path / "gone")
    with pytest.raises(FileNotFoundError):
        objects._call(lambda: objects._client.put("log", tmp_path / "gone"))


def test_erasing_a_run_leaves_its_neighbours(url, s3, tmp_path):
    for name in ("run", "run-2"):
        trained(f"{url}/{name}", s3, tmp_path, 1)
    before = bucket(url, s3.env).sizes()
    assert RunStore(f"{url}/run", tmp_path, Access(s3.env)).erase() == len(before) / 2
    assert bucket(url, s3.env).sizes() == {name: n for name, n in before.items() if name.startswith("run-2/")}
