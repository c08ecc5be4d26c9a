"""The two runs that a campaign disturbs, and what each must still have at its end."""

import json
import random

from safetensors.torch import load, load_file

from campaign.pacing import STALL_SECONDS
from cluster.inputs import secret
from grpo_api.contract import export_path
from grpo_trainer.storage.disk import by_step
from grpo_trainer.storage.objects.access import Access
from grpo_trainer.storage.objects.run_store import RunStore
from support.hub_standin import WRITE_TOKEN
from support.local import distance
from support.runs import ROOT, merged, write_rows
from support.s3_server import BUCKET
from support.tiny_model import write_tiny_model
from support.vllm import spied_pool

REPO = "tester/campaign"
# One token each. They differ, so that few verdicts come from a cache.
_PROGRAMS = [f"```python\nprint(int(input()) {'+-'[n % 2]} 1)  # {n}\n```" for n in range(200)]


class Subject:
    """Its checkpoints are noted before each round, and held against what later attempts resumed from."""

    name: str

    def __init__(self, team, pacer, steps, every):
        self._team, self._pacer, self.steps, self._every = team, pacer, steps, every
        self.pace, self._noted = pacer.paces[self.name], []

    @property
    def _exports(self):
        return [*range(self._every, self.steps, self._every), self.steps]

    def _manifest(self, **spec):
        common = {
            "training": {"maxSteps": self.steps, "learningRate": 1e-4, "perDeviceBatchSize": 4},
            "checkpoints": {"every": self._every, "keep": 1, "maxIntervalSeconds": 20},
            "restarts": {"limit": 10, "backoffSeconds": 0},
        }
        return self._team.manifest(self.name, **merged(common, spec))

    def note(self, status):
        newest = max(self._checkpoints(status), default=0)
        assert newest >= max([0, *(step for _, step in self._noted)]), f"{self.name} has lost a checkpoint"
        self._noted.append((self._team.status(self.name)["attempt"]["number"], newest))

    def check(self, status):
        starts, metrics = (
            list(map(json.loads, self._read(status, name).splitlines()))
            for name in ("attempts.jsonl", "metrics.jsonl")
        )
        for start in starts:
            saved = max([0, *(step for attempt, step in self._noted if attempt < start["attempt"])])
            assert start["resumedStep"] >= saved, f"step {saved} of {self.name} was saved before {start}"
        assert [row["step"] for row in metrics] == list(range(1, self.steps + 1))


class Pooled(Subject):
    """One learner on a volume, which overlaps its steps with sampling by two real vLLM servers."""

    name = "pooled"

    def start(self):
        self._team.share(ROOT)
        code, reward = self._pacer.reward(self.name)
        rollout = spied_pool(2) | {"overlap": True, "maxStaleness": 1}
        rollout["pool"] |= self._team.mounts
        self._team.apply(code, self._manifest(rollout=rollout, rewards=[reward]))

    def _checkpoints(self, status):
        return by_step(self._team.run_dir(status) / "checkpoints")

    def _read(self, status, name):
        return (self._team.run_dir(status) / name).read_text()


class LockStep(Subject):
    """Two pods that sample for themselves, use the sandbox, save to S3, publish and are scored."""

    name = "lockstep"

    def start(self, s3, hub):
        team, self._s3, self._hub, self._scores = self._team, s3, hub, {}
        model, chance = write_tiny_model(team.folder / "coder", _PROGRAMS), random.Random(0)
        tests = ({"input": str(n), "output": str(n + 1)} for n in chance.sample(range(10**4), 64))
        rows = [{"prompt": test["input"], "verification_info": {"test_cases": [test]}} for test in tests]
        data = write_rows(model / "code.jsonl", rows)
        team.share(model)
        (code, pacing), (marking_code, marking) = map(self._pacer.reward, (self.name, "benchmark"))
        self._spec = {
            "model": {"name": str(model)},
            "dataset": {"path": str(data)},
            "workers": {"nodes": 2},
            "rewards": [{"name": "binary_code", "timeoutSeconds": 30}, pacing],
            "rollout": {"maxCompletionTokens": 1},
            "sandbox": {"replicas": 1, "workers": 1, "resources": {"requests": {"cpu": "100m"}}},
        }
        to_hub = [{"name": "HF_ENDPOINT", "value": hub.url}, {"name": "HF_HUB_DISABLE_XET", "value": "1"}]
        run = self._manifest(
            **self._spec,
            stalls={"afterSeconds": STALL_SECONDS},
            hub={"repo": REPO, "revision": "v1", "secretName": "hf", "publisher": {"env": to_hub}},
            benchmarks=[
                {"name": "custom", "path": "data/sums-held-out.jsonl", "reward": marking, "limit": 4}
            ],
        )
        run["spec"]["storage"] = {"url": f"s3://{BUCKET}/team", "secretName": "s3"}
        team.apply(s3.secret(), secret("hf", HF_TOKEN=WRITE_TOKEN), code, marking_code, run)

    def start_undisturbed(self):
        self._team.add_volume()
        run = self._manifest(**self._spec, checkpoints={"keep": 50, "maxIntervalSeconds": 3600})
        self._team.apply(merged(run, {"metadata": {"name": "calm"}}))

    def _store(self, status):
        access = Access(self._s3.env, wait_seconds=60)
        return RunStore(status["storage"]["url"], self._team.folder / "copy", access)

    def _checkpoints(self, status):
        return self._store(status).index().checkpoints

    def _read(self, status, name):
        return self._store(status).bucket.read(name)[0]

    def note(self, status):
        super().note(status)
        results = {entry["step"]: entry.get("benchmarks", ()) for entry in status.get("checkpoints", ())}
        scores = {step: each["score"] for step in results for each in results[step] if "score" in each}
        assert self._scores.items() <= scores.items(), "a score is lost, or has changed"
        self._scores = scores

    def check(self, status):
        super().check(status)
        assert list(self._scores) == [0, *self._exports]
        stored = [name for name in self._store(status).bucket.sizes() if name.endswith("/summary.json")]
        assert len(stored) == len(self._scores)
        calm = self._team.run_dir(self._team.until_phase("Succeeded", "calm", 3600))
        branches = dict(self._hub.repos[REPO].branches)
        revisions = {f"v1-step-{step:09d}": step for step in self._exports} | {"v1": self.steps}
        assert branches.keys() == {"main", *revisions}
        for revision, step in revisions.items():
            titles = [commit.title for commit in branches[revision].history()][:-1]
            assert len(set(titles)) == len(titles) <= 2, f"{revision} was published twice: {titles}"
            files, undisturbed = branches[revision].files, calm / export_path(step) / "model.safetensors"
            assert distance(load(files["model.safetensors"]), load_file(undisturbed)) == 0, revision
            assert json.loads(files["grpo-run.json"])["hasScores"], revision
        # The comparison can fail: training has moved the weights.
        assert distance(load_file(undisturbed), load_file(self._team.folder / "coder/model.safetensors")) > 0
