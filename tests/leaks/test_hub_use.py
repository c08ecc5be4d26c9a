"""The Hub's refusals, its rate limit and its storage."""

import queue
from collections import Counter
from dataclasses import dataclass, field

import pytest
from aiohttp import web

from grpo_api.training import Model
from grpo_api.validation import parse_run
from grpo_api.yaml_files import read_documents
from grpo_trainer.core.errors import RewardError, RunFailure
from grpo_trainer.rewards.code import stored_tests
from grpo_trainer.runtime.failures import describe
from preflight.checking import check, said, troubles
from support.hub_standin import Repo, contents
from support.in_process import train_here
from support.local import train
from support.runs import EMPLOYERS, ROOT, SUMS, merged, retriever_manifest, sft_manifest, tiny_manifest

FROM_THE_HUB = [{"model": {"name": "org/tiny"}}, {"dataset": {"name": "org/rows", "path": None}}]
QWEN_7B_BYTES = 2 * 7_615_616_512


@pytest.fixture
def stocked(hub, tiny_model, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    hub.repos["org/tiny"] = Repo(False, contents(tiny_model))
    hub.repos["org/rows"] = Repo(False, {"train.jsonl": SUMS.read_bytes()})
    return hub


async def forbid():
    said = "Please enable access to public gated repositories in your fine-grained token settings"
    return web.Response(status=403, headers={"X-Error-Message": said})


@pytest.mark.parametrize("part", ["/", "/resolve/"])
@pytest.mark.parametrize("spec", FROM_THE_HUB, ids=["model", "data"])
def test_403_is_a_lack_of_access_in_preflight_and_in_training(stocked, tmp_path, tiny_model, spec, part):
    stocked.hooks[part] = forbid
    checks = check(tmp_path, tiny_model, **spec)
    ((name, level, reason),) = troubles(checks)
    assert (level, reason, "spec.hub.readSecretName" in said(checks, name)) == ("Error", "HubDenied", True)
    with pytest.raises(Exception) as raised:  # noqa: PT011
        train_here(tmp_path / "run", tiny_model, **spec)
    failure = describe(raised.value, 0)
    assert (failure.reason, failure.is_retryable) == ("HubDenied", False)
    assert "fine-grained token settings" in failure.message


@pytest.mark.parametrize("name", ["math_500", "aime24"])
def test_403_for_a_benchmark_is_a_lack_of_access(hub, name):
    from grpo_api.benchmarks import Benchmark
    from grpo_trainer.data.benchmark_files import data_files

    hub.hooks["/"] = forbid
    with pytest.raises(RunFailure, match=r"denies access.*readSecretName"):
        list(data_files(Benchmark(name=name)))


def test_403_for_a_contests_tests_is_no_outage(hub):
    hub.hooks["/"] = forbid
    with pytest.raises(RewardError, match=r"denies access.*readSecretName"):
        stored_tests.ioi(None, 2024, "nile", ["1-01"])


def test_403_in_a_users_reward_is_no_outage(hub):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    from grpo_trainer.rewards.custom.exceptions import failure_of

    hub.hooks["/"] = forbid
    with pytest.raises(LocalEntryNotFoundError) as raised:
        hf_hub_download("org/judge", "config.json")
    assert failure_of(raised.value).kind == "error"


@dataclass
class TakingTurns:
    """Two ranks in one thread: the first does all its work, and then the second."""

    rank: int = 0
    told: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)

    def gather(self, share):
        if self.rank:
            return self.told.get_nowait()
        self.told.put(share)
        return share


@pytest.mark.parametrize("split", ["train", "train[3:9]", "train[:10%]+train[-2:]", "all"])
def test_second_rank_reads_the_same_rows_with_no_call(stocked, split):
    from grpo_trainer.hub.downloads import download_table, downloading_together

    repo, ranks = stocked.repos["org/rows"], TakingTurns()
    repo.branches["other"] = Repo(False, {"train.jsonl": b'{"prompt": "other"}\n'}).branches["main"]
    with downloading_together(ranks):
        first = download_table("org/rows", None, split=split, revision=None)
    download_table("org/rows", None, split="train", revision="other")  # another run, with the same cache
    ranks.rank, stocked.requests = 1, []
    with downloading_together(ranks):
        second = download_table("org/rows", None, split=split, revision=None)
    assert (second.to_list(), second.features, stocked.requests) == (first.to_list(), first.features, [])


@pytest.mark.parametrize("shares_the_cache", [True, False])
def test_second_rank_gets_the_same_commit_of_the_model(stocked, monkeypatch, tmp_path, shares_the_cache):
    from grpo_trainer.hub.downloads import downloading_together
    from grpo_trainer.storage.model_files import fetch_description, fetch_weights

    def fetch():
        with downloading_together(ranks):
            fetch_weights(model, folder := fetch_description(model))
        return folder.name, contents(folder)

    model, ranks, branches = Model(name="org/tiny"), TakingTurns(), stocked.repos["org/tiny"].branches
    first = fetch()
    branches["old"], branches["main"] = branches["main"], Repo(False).branches["main"]
    ranks.rank, stocked.requests = 1, []
    if not shares_the_cache:
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "another"))
    assert (fetch(), not stocked.requests) == (first, shares_the_cache)


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", ["GRPORun", "SFTRun", "RetrieverRun"])
def test_two_ranks_make_no_more_calls_than_one(stocked, tmp_path, tiny_encoder, kind):
    stocked.repos["org/encoder"] = Repo(False, contents(tiny_encoder))
    stocked.repos["org/questions"] = Repo(False, {"train.jsonl": EMPLOYERS.read_bytes()})
    make, model, data = {
        "GRPORun": (tiny_manifest, "org/tiny", "org/rows"),
        "SFTRun": (sft_manifest, "org/tiny", "org/rows"),
        "RetrieverRun": (retriever_manifest, "org/encoder", "org/questions"),
    }[kind]

    def calls(nodes):
        stocked.requests, folder = [], tmp_path / str(nodes)
        spec = {"dataset": {"name": data, "path": None}, "workers": {"nodes": nodes}}
        document = make(model, **spec, training={"maxSteps": 1})
        train(folder, document, env={"HF_ENDPOINT": stocked.url, "HF_HOME": str(folder / "hf")})
        print(kind, nodes, "ranks:", len(stocked.requests), "calls")
        return Counter(stocked.requests)

    assert calls(2) == calls(1)


@pytest.mark.parametrize(
    ("changes", "reason", "words"),
    [
        ({}, "Passed", "30.5 GB: 2 x 15.2 GB"),
        ({"benchmarks": None}, "Passed", "1 x 15.2 GB"),
        ({"hub": {"publish": None}}, "LargeUpload", "304.6 GB: 20 x 15.2 GB"),
        ({"hub": {"publish": None, "private": False}}, "LargeUpload", "BestAndLast (30.5 GB)"),
        ({"hub": {"publish": None}, "checkpoints": {"every": "20%"}}, "Passed", "5 x"),
    ],
)
@pytest.mark.parametrize("steps", [400, None])
def test_example_fits_a_free_account_and_would_be_warned_if_not(changes, reason, words, steps):
    from grpo_trainer.preflight.uploads import check_uploads

    (document,) = read_documents(ROOT / "examples/qwen-code.yaml")
    spec = parse_run(merged(document, {"spec": changes}), "test").spec
    (found,) = check_uploads(spec, QWEN_7B_BYTES, steps)
    assert (found.reason, words in found.message) == (reason, True), found.message


def test_preflight_counts_the_models_own_size(tmp_path, tiny_model):
    steps = 10**7
    spec = {"hub": {"repo": "org/model"}, "training": {"maxSteps": steps}, "checkpoints": {"every": 1}}
    checks = check(tmp_path, tiny_model, **spec)
    assert ("hub", "Warning", "LargeUpload") in troubles(checks)
    gigabytes = float(said(checks, "hub").split()[4].replace(",", ""))
    size = (tiny_model / "model.safetensors").stat().st_size
    assert gigabytes == pytest.approx(steps * size / 1e9, rel=0.05)
