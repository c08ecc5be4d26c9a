"""A child comes and goes while the watches are closed, so that only the operator's own timer can notice."""

import asyncio

import pytest

from grpo_operator.cache import Cache
from grpo_operator.cluster import Key
from grpo_operator.kube import KubeCluster
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings
from grpo_operator.sweeps.reconcile import SweepReconciler
from histories.store import Api, Store
from support.runs import manifest, merged, sweep_manifest


def passes(document):
    """The store, and a function that makes one pass with a cache that knows no child."""
    store, cache = Store(lambda _: None), Cache()
    cache.note(store.create(merged(document, {"metadata": {"namespace": "team"}})), is_deleted=False)
    cluster = KubeCluster(Api(store, lambda: None, lambda: None), cache, ("Job",))
    key = Key("team", document["metadata"]["name"], document["kind"])
    reconciler = (
        SweepReconciler(cluster)
        if key.kind == "GRPOSweep"
        else Reconciler(cluster, Settings(), None, lambda: store.now)
    )
    return store, lambda: asyncio.run(reconciler.reconcile(key))


@pytest.mark.parametrize(("count", "phase", "runs"), [(1, "Waiting", 1), (2, "Deleted", 0)])
def test_sweep_notices_a_run_that_its_cache_never_had(count, phase, runs):
    """One that its status has not had yet is made again."""
    store, one_pass = passes(sweep_manifest(manifest(), grid={"training.learningRate": [1e-6]}))
    assert all(one_pass() for _ in range(count))
    store.delete(*store.all("GRPORun"))
    one_pass()
    assert [entry["phase"] for entry in store.all("GRPOSweep")[0]["status"]["leaderboard"]] == [phase]
    assert len(store.all("GRPORun")) == runs


@pytest.mark.parametrize("count", [1, 2, 3])
def test_run_makes_a_job_again_that_its_cache_never_had(count):
    trained = {
        "phase": "Finishing",
        "trainingEndTime": "2026-01-01T00:00:00Z",
        "checkpoints": [{"step": 1, "path": "exports/step-000000001"}],
        "exportListFinal": True,
        "storage": {"claimName": "data", "folder": "demo"},
    }
    run = manifest(preflight={"enabled": False}, hub={"repo": "org/model", "secretName": "hf"})
    store, one_pass = passes(run | {"status": trained})
    assert all(one_pass() for _ in range(count))
    store.delete(*store.all("Job"))
    assert all(one_pass() for _ in range(2))
    assert len(store.all("Job")) == 1
