"""What benchmark Jobs and the progress document make of object storage."""

import pytest

from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.storage.objects.pod_stores import PodStores
from objects.saves import bucket, content, save, taken_over

RESULTS = "benchmarks/sums/step-000000001"


def job(url, env, folder):
    return PodStores.of({"GRPO_STORAGE_URL": url, "GRPO_RUN_DIR": str(folder), **env})


def write(folder, **files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.mark.slow
@pytest.mark.xdist_group("s3")
def test_benchmark_goes_on_from_a_failed_try_and_sends_its_summary_last(url, s3, relay, tmp_path):
    trainer, _ = taken_over(url, s3.env, tmp_path, 1)
    save(trainer, 1)

    def fail():
        with job(url, s3.env, first := tmp_path / "first").benchmarking("sums", 1):
            write(trainer.root, **{"pins/model.json": "the trainer's"})
            trainer.exchange_records()
            write(first, **{f"{RESULTS}/completions.jsonl": "some", "pins/model.json": "the Job's"})
            raise MemoryError

    with pytest.raises(MemoryError):
        fail()
    writes = []
    relay.on_request = lambda method, path: (
        writes.append(path.rpartition("/")[2]) if method == "PUT" else None
    )
    with job(url, relay.env, second := tmp_path / "second").benchmarking("sums", 1):
        weights = (second / "exports/step-000000001/model.safetensors").read_bytes()
        assert weights == content("export/model.safetensors", 1, 1)
        assert (second / RESULTS / "completions.jsonl").read_text() == "some"
        write(second / RESULTS, **{"summary.json": "{}", "unseen.jsonl": "all"})
    assert writes == ["unseen.jsonl", "summary.json"]
    assert bucket(url, s3.env).read("pins/model.json")[0] == b"the trainer's"


@pytest.mark.parametrize(("activity", "waits"), [("saving", True), ("loading", True), ("updating", False)])
def test_store_that_is_away_excuses_only_a_rank_that_needs_it(activity, waits):
    time = [0]
    reporter = Reporter(1, clock=lambda: time[0])
    reporter.now(activity)
    time[0] = 100
    reporter.waiting_for_storage("It does not answer.")
    report = reporter.report()
    assert (report.progress.waiting_for, report.idle_seconds) == (("Storage", 0) if waits else (None, 100))
    reporter.waiting_for_storage(None)
    assert reporter.report().progress.waiting is None
