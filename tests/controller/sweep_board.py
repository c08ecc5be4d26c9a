"""A sweep that is planned pass by pass, with no cluster."""

from controller.world import NOON
from grpo_api.sweep import GRPOSweep
from grpo_api.validation import parse
from grpo_api.variants import members_of
from grpo_operator.sweeps.plan import plan
from support.runs import manifest, merged, sweep_manifest


class Board:
    """A sweep and its runs as values."""

    def __init__(self, count, benchmarks=({"name": "aime24"},), grid=None, **spec):
        grid = grid or {"training.seed": list(range(count))}
        self.document = sweep_manifest(manifest(benchmarks=list(benchmarks)), grid=grid, **spec)
        self.members = members_of(parse(GRPOSweep, self.document, ""), "")
        self.runs, self.created = {}, []

    def step(self, *, writes_status=True):
        planned = plan(parse(GRPOSweep, self.document, ""), self.members, list(self.runs.values()), now=NOON)
        for run in planned.create:
            self.runs[number := int(run["metadata"]["name"].split("-")[1])] = run
            self.created.append(number)
        for run, patch in planned.patch:
            run["metadata"].setdefault("annotations", {})
            run |= merged(run, patch)
            run["status"] = run.get("status", {}) | {
                "phase": "Suspended" if run["spec"]["suspend"] else "Running"
            }
        if writes_status:
            self.status, self.document["status"] = planned.status, planned.status.to_json()

    def settle(self):
        for _ in range(4):
            self.step()
        return self

    def report(self, number, phase="Running", scores=(), stderr=0.01, reward=None):
        """`scores` are those of steps 10, 20 and so on. None is one that has not come yet."""
        checkpoints = [
            {
                "step": 10 * n,
                "benchmarks": [] if s is None else [{"name": "aime24", "score": s, "stderr": stderr}],
            }
            for n, s in enumerate(scores, 1)
        ]
        status = {
            "phase": phase,
            "checkpoints": checkpoints,
            "progress": {"reward": number, "meanReward": reward},
        }
        if known := [score for score in scores if score is not None]:
            top = {"step": 10 * (scores.index(max(known)) + 1), "score": max(known), "benchmark": "aime24"}
            status["best"] = top | {"compared": 1, "throughStep": 1, "sinceRecord": 0}
        self.runs[number]["status"] = status
        return self.settle()

    @property
    def phases(self):
        return [entry.phase for entry in sorted(self.status.leaderboard, key=lambda entry: entry.run)]
