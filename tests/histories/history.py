"""One run's life under two replicas of the operator, whose watches are late, lose news and repeat it.

PYTHONPATH=tests python -m histories.history FIRST_SEED COUNT
"""

import asyncio
import gc
import logging
import random
import sys
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import product

from grpo_operator import discovery, naming
from grpo_operator.backends import WORKLOADS
from grpo_operator.cache import Cache
from grpo_operator.cluster import Key, Outdated
from grpo_operator.kube import KubeCluster
from grpo_operator.reconcile import Reconciler
from grpo_operator.settings import Settings
from histories.ranks import Ranks
from histories.store import Api, Store, is_deleting, is_over, labels_of, with_metadata
from histories.surroundings import Surroundings, component, owner_uid
from support.runs import manifest, merged

KEY = Key("team", "demo")
_EXTRAS = (
    {},
    {},
    {"preflight": {"enabled": True}},
    {"scheduling": {"queueName": "team"}},
    {"rewards": [{"name": "binary_code"}]},
    {"rollout": {"engine": "Pool", "pool": {"replicas": 1}}},
    {"hub": {"repo": "org/model", "secretName": "hf"}},
    {"benchmarks": [{"name": "math_500"}]},
)
_RUNS = [
    merged(
        manifest(
            preflight={"enabled": False},
            workers={"backend": backend, "nodes": nodes},
            restarts={"limit": 1},
            stalls={"afterSeconds": 60, "loadingSeconds": 60},
        ),
        {"metadata": {"namespace": "team"}, "spec": extra},
    )
    for backend, nodes, extra in product(WORKLOADS, (1, 2), _EXTRAS)
]


def _attempt(pod):
    return labels_of(pod)[naming.UID_LABEL], int(labels_of(pod)[naming.ATTEMPT_LABEL])


class Replica:
    """It passes over the run only when a watch or its own timer says so, as the queue has it."""

    def __init__(self, store, api, ranks):
        self._store, self._api, self._cache, self._told = store, api, Cache(), {}
        cluster = KubeCluster(api, self._cache, tuple(WORKLOADS))
        self.kinds = ["GRPORun", *cluster.kinds]
        self._reconciler = Reconciler(cluster, Settings(), ranks, lambda: store.now)
        self.due = None

    def _tell(self, news):
        if KEY in news.keys:
            self.due = self._store.now

    def list_again(self, kind):
        """As a watch starts: it repeats what is there, and what it has missed is lost."""
        self._told[kind] = len(self._store.events[kind])
        for obj in self._store.all(kind):
            self._tell(self._cache.note(obj, is_deleted=False))

    def hear(self, kind, most=10**6):
        if kind not in self._told:
            self.list_again(kind)
        for obj, is_last in self._store.events[kind][self._told[kind] :][:most]:
            self._told[kind] += 1
            self._tell(self._cache.note(obj, is_deleted=is_last))

    def catch_up(self):
        for kind in self.kinds:
            self.hear(kind)

    async def resync(self):
        await discovery.forget_the_gone(self._api, self._cache, self.kinds, ["team"], self._tell)

    async def pass_if_due(self):
        if self.due is None or self.due > self._store.now:
            return False
        self.due, delay = None, 0
        with suppress(Outdated, TimeoutError):
            delay = await self._reconciler.reconcile(KEY)
        self.due = None if delay is None else self._store.now + timedelta(seconds=delay)
        return True


class History:
    def __init__(self, seed):
        self._random, self.seen = random.Random(seed), Counter()
        self._store = Store(self._check_new)
        self._world = Surroundings(self._store, self._check_start)
        self._api = Api(self._store, self._before_request, self._after_request)
        self._ranks = Ranks(self._random, self.seen)
        self._leader, self._standby = (Replica(self._store, self._api, self._ranks) for _ in range(2))
        self._is_rough, self._ran_before = True, set()
        self._manifest = self._random.choice(_RUNS)
        self._store.create(self._manifest)
        self._standby.catch_up()

    def _attempts(self, obj):
        """The workloads of the run that this belongs to."""
        own = labels_of(obj)[naming.UID_LABEL]
        workloads = self._store.all(*WORKLOADS)
        return [w for w in workloads if component(w) == "trainer" and labels_of(w)[naming.UID_LABEL] == own]

    def _check_new(self, obj):
        if obj["kind"] in WORKLOADS and component(obj) == "trainer":
            self.seen["attempts"] += 1
            name, (run, _) = obj["metadata"]["name"], _attempt(obj)
            assert not self._attempts(obj), f"{name} is made beside another attempt"
            for pod in self._store.all("Pod"):
                if component(pod) == "trainer" and _attempt(pod)[0] == run and not is_deleting(pod):
                    # One that was made or started while the pass ran is the garbage collector's.
                    assert is_over(pod) or pod["metadata"]["uid"] not in self._ran_before, (
                        f"{name} is made while a pod trains"
                    )

    def _check_start(self, pod):
        """The folder shuts out an attempt by its number, so one that is ending must have a lower one."""
        if component(pod) != "trainer":
            return
        run, number = _attempt(pod)
        if str(number) not in [labels_of(workload)[naming.ATTEMPT_LABEL] for workload in self._attempts(pod)]:
            return  # the garbage collector is late, and this pod is the one to be shut out
        for other in self._store.all("Pod"):
            is_rival = owner_uid(other) != owner_uid(pod) and component(other) == "trainer"
            if is_rival and other["status"]["phase"] == "Running" and _attempt(other)[0] == run:
                assert _attempt(other)[1] < number, f"attempt {number} starts after one that is not older"
                self.seen["starts beside pods that are ending"] += 1

    def _move(self, moves):
        if moves := list(moves):
            self._random.choice(moves)()
        return bool(moves)

    def _before_request(self):
        if self._is_rough and (draw := self._random.random()) < 0.03:
            if draw < 0.01:
                self.seen["lost requests"] += 1
                raise TimeoutError
            self._move(self._world.upkeep())

    def _after_request(self):
        if self._is_rough and self._random.random() < 0.01:
            self.seen["lost answers"] += 1
            raise TimeoutError

    def _user(self):
        run = self._store.objects["GRPORun"].get("demo")
        if run is None:
            self._store.create(self._manifest)
        elif self._random.random() < 0.2:
            self._store.delete(run)
        else:
            self._suspend(run, not run["spec"].get("suspend"))

    def _suspend(self, run, value):
        run = with_metadata(run, generation=run["metadata"]["generation"] + 1)
        self._store.put(run | {"spec": run["spec"] | {"suspend": value}})

    def _settle_the_world(self):
        while self._move(self._world.upkeep()):
            pass

    async def _pass(self):
        self._ran_before = {
            pod["metadata"]["uid"] for pod in self._store.all("Pod") if pod["status"]["phase"] == "Running"
        }
        has_passed = await self._leader.pass_if_due()
        self.seen["passes"] += has_passed
        return has_passed

    async def _turn(self):
        choose, leader = self._random.choice, self._leader
        (what,) = self._random.choices(list(_ODDS), list(_ODDS.values()))
        self.seen[what] += 1
        match what:
            case "calm":
                self._settle_the_world()
                leader.catch_up()
            case "late news":
                for kind in self._random.sample(leader.kinds, 4):
                    choose((leader, leader, self._standby)).hear(kind, choose((1, 2, 9)))
            case "lost news":
                leader.list_again(
                    choose(("GRPORun", "Pod", "ConfigMap", self._manifest["spec"]["workers"]["backend"]))
                )
            case "upkeep":
                for _ in range(3):
                    self._move(self._world.upkeep())
            case "work":
                self._move(self._world.work())
            case "fault":
                self._move(self._world.faults())
            case "user":
                self._user()
            case "time":
                self._store.now += timedelta(seconds=choose((1, 11, 61, 400)))
            case "handover":
                self._leader, self._standby = self._standby, leader
            case "restart":
                self._leader = Replica(self._store, self._api, self._ranks)
                self._leader.hear("GRPORun")
        if self._random.random() < 0.6:
            await self._pass()

    async def _calm_down(self):
        """With no more faults, everything ends by itself, and the operator then has nothing to do."""
        self._is_rough, leader = False, self._leader
        if (run := self._store.objects["GRPORun"].get("demo")) and run["spec"].get("suspend"):
            self._suspend(run, False)
        leader.catch_up()
        await leader.resync()
        for _ in range(200):
            while self._move(self._world.upkeep()) or self._move(self._world.work()):
                pass
            leader.catch_up()
            if await self._pass():
                continue
            if leader.due is None:
                return
            self._store.now = leader.due + timedelta(seconds=30)
        raise AssertionError("the run never comes to rest")

    def _check_end(self):
        run = self._store.objects["GRPORun"].get("demo")
        status = run["status"] if run else {"phase": "Deleted"}
        self.seen[status["phase"]] += 1
        assert status["phase"] in ("Succeeded", "Failed", "Deleted"), f"the run is stuck: {status}"
        last = str(status.get("attempt", {}).get("number"))
        for obj in self._store.all():
            if obj is run or obj["kind"] == "PersistentVolumeClaim":
                continue
            what = f"{obj['kind']} {obj['metadata']['name']} has leaked"
            if obj["kind"] == "Pod" and not is_over(obj):
                # The garbage collector leaves a deleted pod on a lost node until that node is removed.
                assert is_deleting(obj), what
                assert obj["metadata"]["uid"] in self._world.lost, what
                continue
            assert labels_of(obj)[naming.UID_LABEL] == (run and run["metadata"]["uid"]), what
            # What is kept for its log or its policy. The operator may delete no Secret.
            is_log = labels_of(obj).get(naming.ATTEMPT_LABEL) == last and component(obj) in (
                "trainer",
                "node",
            )
            is_log |= component(obj) == "preflight" and status["phase"] == "Failed"
            assert is_log or component(obj) == "network" or obj["kind"] == "Secret", what

    async def play(self):
        for _ in range(self._random.randrange(10, 40)):
            await self._turn()
        await self._calm_down()
        self._check_end()


_ODDS = {
    "calm": 8,
    "late news": 4,
    "lost news": 2,
    "upkeep": 3,
    "work": 1,
    "fault": 4,
    "user": 1,
    "time": 3,
    "handover": 1,
    "restart": 1,
}


def play(seeds):
    """Returns how often each kind of thing has happened."""

    async def main():
        seen = Counter()
        for seed in seeds:
            history = History(seed)
            try:
                await history.play()
            except Exception as error:
                error.add_note(f"In the history with seed {seed}.")
                raise
            seen += history.seen
        return seen

    return asyncio.run(main())


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    gc.freeze()
    first, count = map(int, sys.argv[1:])
    print(dict(play(range(first, first + count))))
