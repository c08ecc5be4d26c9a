"""Whole passes, against an API server and a pod that are played here."""

import asyncio

import pytest

from controller.busy_world import MATH, Busy
from controller.passes import ApiServer, reconcile
from controller.world import World
from grpo_operator.cache import Cache
from grpo_operator.cluster import Key
from grpo_operator.kube import KubeCluster
from grpo_operator.sweeps.reconcile import SweepReconciler
from histories.store import Api, Store
from support.runs import manifest, merged, sweep_manifest


def test_progress_of_a_newer_format_is_refused_in_the_status_and_restarts_nothing():
    world = World()
    world.start()
    answer = world.progress(3).to_json()
    status = reconcile(ApiServer(world), answer | {"formatVersion": 99})
    stalled = status.condition("Stalled")
    assert (status.phase, status.progress) == ("Running", None)
    assert (stalled.status, stalled.reason, "Upgrade" in stalled.message) == ("Unknown", "NewerFormat", True)
    status = reconcile(ApiServer(world), answer)
    assert (status.progress.step, status.condition("Stalled").status) == (3, "False")


def test_webhook_that_is_down_holds_up_no_status_and_costs_no_benchmark():
    world = Busy(benchmarks=MATH, restarts={"limit": 0}).save(1)
    world.step()
    status = reconcile(ApiServer(world, is_webhook_down=True), world.progress(2, exports=[1]).to_json())
    assert (status.progress.step, status.failed_benchmarks) == (2, 0)
    assert status.condition("Benchmarked").reason == "WebhookUnavailable"


def test_many_new_sweeps_take_turns_at_the_api_server():
    class SlowApi(Api):
        under_way = most = 0

        async def _once(self, *args, **options):
            self.under_way += 1
            self.most = max(self.most, self.under_way)
            await asyncio.sleep(0)
            self.under_way -= 1
            return await super()._once(*args, **options)

    store, cache = Store(lambda _: None), Cache()
    keys = [Key("team", f"tune-{number}", "GRPOSweep") for number in range(20)]
    sweep = sweep_manifest(manifest(), grid={"training.seed": [1]})
    for key in keys:
        own = merged(sweep, {"metadata": {"namespace": key.namespace, "name": key.name}})
        cache.note(store.create(own), is_deleted=False)
    api = SlowApi(store, lambda: None, lambda: None)
    reconciler = SweepReconciler(KubeCluster(api, cache, ("Job",)))

    async def all_at_once():
        await asyncio.gather(*map(reconciler.reconcile, keys))

    asyncio.run(all_at_once())
    assert (api.most, len(store.all("GRPORun"))) == (16, 20)


@pytest.mark.parametrize(("phase", "is_refused"), [("Running", True), ("Succeeded", False)])
def test_only_an_unfinished_sweep_is_refused_for_its_spec(phase, is_refused):
    store, cache = Store(lambda _: None), Cache()
    sweep = sweep_manifest(manifest(), grid={"training.learningRate": [-1]})
    stored = store.create(merged(sweep, {"metadata": {"namespace": "team", "name": "tune"}}))
    cache.note(stored | {"status": {"phase": phase}}, is_deleted=False)
    cluster = KubeCluster(Api(store, lambda: None, lambda: None), cache, ("Job",))
    asyncio.run(SweepReconciler(cluster).reconcile(Key("team", "tune", "GRPOSweep")))
    assert ("InvalidSpec" in str(store.all("GRPOSweep"))) == is_refused
