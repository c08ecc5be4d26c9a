"""A run's life, second by second: the real planner and rank 0's real reporter, beside the true account."""

from collections import Counter
from datetime import timedelta

from controller.world import NOON, World
from grpo_api.reports import Failure, Result
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.timekeeper import Timekeeper

STALL_SECONDS = 100
SPEC = {
    "restarts": {"limit": 100, "backoffSeconds": 0},
    "stalls": {"afterSeconds": STALL_SECONDS, "action": "Report"},
}


class Life:
    def __init__(self, nodes=2):
        self.world, self.nodes = World(**SPEC, workers={"nodes": nodes}), nodes
        self.is_watched, self.truth = True, Counter()
        self.pods, self.reporter = [], None
        # The run's folder.
        self.rows, self.sheet, self.checkpoints = [], None, [0]
        self.step_seconds = []

    @property
    def goodput(self):
        return self.world.status.goodput_at(self.world.now)

    def _clock(self):
        return (self.world.now - NOON).total_seconds()

    def look(self):
        if self.is_watched:
            self.world.report = self.reporter and self.reporter.report()
            self.world.settle()

    def spend(self, seconds, part, *, works=True):
        """The watchdog's thread has its turn every second."""
        self.truth[part] += seconds
        for _ in range(seconds):
            self.world.now += timedelta(seconds=1)
            if self.reporter:
                if works:
                    self.reporter.beat()
                self.reporter.book_time()
        if self.reporter:
            self.reporter.keep_time()
        self.look()

    def idle(self, seconds):
        """With no pods on nodes."""
        self.world.now += timedelta(seconds=seconds)

    def place(self, pull_seconds):
        """Only an operator starts an attempt."""
        was_watched, self.is_watched = self.is_watched, True
        self.look()
        self.pods = self.world.start_pods()
        for pod in self.pods:
            pod["status"]["startTime"] = self.world.now.isoformat()
        self.look()
        self.is_watched = was_watched
        self.spend(pull_seconds, "StartUp")

    def load(self, seconds, *, damaged=0):
        """With the newest checkpoints `damaged`, it resumes from an older one."""
        self.reporter = reporter = Reporter(self.world.status.attempt.number, clock=self._clock)
        reporter.timekeeper = Timekeeper(STALL_SECONDS, self._clock, lambda: self.world.now)
        self.spend(seconds, "StartUp")
        self.checkpoints = self.checkpoints[: max(len(self.checkpoints) - damaged, 1)]
        self._lose_steps()
        reporter.saved([], [], checkpoint_step=self.checkpoints[-1])
        reporter.timekeeper.take_over(self.sheet, self.rows)
        reporter.timekeeper.keep = lambda sheet: setattr(self, "sheet", sheet)
        reporter.started(len(self.rows), 1000)
        reporter.now("updating")
        self.look()

    def _lose_steps(self):
        step = self.checkpoints[-1]
        lost = sum(self.step_seconds[step:])
        self.truth.update(Kept=-lost, Redone=lost)
        del self.rows[step:], self.step_seconds[step:]

    def step(self, seconds, outage=0, hang=0):
        reporter = self.reporter
        with reporter.doing("generating"):
            self.spend(seconds, "Kept")
            if outage:
                reporter.waiting("No server is ready.", lacks="Samplers")
                self.spend(outage, "Stalls")
                reporter.waiting(None, lacks="Samplers")
            if hang:
                self.spend(STALL_SECONDS + hang, "Stalls", works=False)
        number = len(self.rows) + 1
        self.rows.append(reporter.take_times() | reporter.timekeeper.end_step(number))
        self.step_seconds.append(seconds)
        reporter.stepped(number, {"loss": 1.0})
        self.look()

    def save(self, seconds):
        with self.reporter.doing("saving"):
            self.spend(seconds, "Saves")
        if len(self.rows) > self.checkpoints[-1]:
            self.checkpoints.append(len(self.rows))
        self.reporter.saved([], [], checkpoint_step=len(self.rows))
        self.look()

    def _end(self, code, result):
        for pod in self.pods:
            self.world.end(pod, code, result.encode().decode() if result else "")
        self.reporter = None
        self.look()

    def _fail(self, reason):
        failure = Failure(reason=reason, message="", is_retryable=True, rank=0, time=self.world.now)
        self._end(1, Result(failure=failure, report=self.reporter and self.reporter.report()))

    def crash(self):
        self._fail("Crashed")

    def kill(self):
        self._end(137, None)

    def freeze(self, seconds):
        """The node stops, and is reset later."""
        self.reporter = None
        self.look()
        self.spend(seconds, "Stalls")
        self.kill()

    def vanish(self):
        for pod in self.pods:
            self.world.remove(pod)
        self.reporter = None
        self.look()

    def suspend(self, save_seconds, nodes):
        """Then it is resized, and resumed a day later."""
        self.is_watched = True
        job = self.pods[0]["owner"]
        for pod in self.pods:  # they outlast their Job by their grace period
            del pod["owner"]
        self.world.edit(**SPEC, workers={"nodes": self.nodes}, suspend=True)
        self.look()
        assert job not in self.world.objects
        self.save(save_seconds)
        self.vanish()
        self.idle(86400)
        self.nodes = nodes
        self.world.edit(**SPEC, workers={"nodes": nodes})

    def finish(self):
        self.is_watched = True
        self.save(3)
        self._end(0, Result(report=self.reporter.report()))
