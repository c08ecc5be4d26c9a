"""Opens a run's task set, and makes the jobs that play its tasks."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from functools import partial

from grpo_api.benchmarks import Benchmark
from grpo_api.errors import Outage
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.digests import digest
from grpo_trainer.core.episode import Verdict
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job, LiveEpisode
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.runtime.event_loop import BackgroundLoop
from grpo_trainer.workflows.endpoint import Endpoint
from grpo_trainer.workflows.playing import play_on_own_loop, shares_loop
from grpo_trainer.workflows.task_sets.launching import launch_of, selection_of
from grpo_trainer.workflows.task_sets.process import RestartingWorker, WorkerLost
from grpo_trainer.workflows.task_sets.protocol import Load, Loaded
from grpo_trainer.workflows.task_sets.requests import Requests, ToolCheck
from grpo_trainer.workflows.task_sets.verdicts import verdict_of

_SPLIT_FIELD = "spec.workflow.taskset.split"
_MOST_BLOCK_SECONDS = 300
OTHER_TASKS = "lists other tasks each time that it is loaded. Give what it draws at random a seed."


def _load_of(spec: GRPORunSpec, benchmark: Benchmark | None) -> Load:
    workflow, taskset = spec.workflow, spec.taskset
    assert workflow
    assert taskset
    own = selection_of(taskset.split, _SPLIT_FIELD)
    field = f"benchmark {benchmark.label}: split" if benchmark else _SPLIT_FIELD
    return Load(
        taskset.id,
        workflow.options or {},
        selection_of(benchmark.split, field) if benchmark else own,
        field,
        taskset.unconfined,
        min(_MOST_BLOCK_SECONDS, spec.episodes.timeout_seconds / 2),
        compared_with=own if benchmark else None,
    )


def _require_sandbox(spec: GRPORunSpec, load: Load, loaded: Loaded) -> None:
    if loaded.names_images and not (spec.sandbox.pods or spec.sandbox.existing_router):
        field, need = "pods", "names images, so its sessions must be pods"
    elif loaded.runs_commands and not (spec.uses_sessions or load.is_unconfined):
        field, need = "sessions", "runs commands, which need a sandbox session"
    else:
        return
    raise RunFailure(
        "InvalidSpec", f"spec.sandbox.{field}: the task set {load.taskset} {need}. Set this, if only to {{}}."
    )


def prompts_digest(loaded: Loaded) -> str:
    """Other data may differ from one load to the next, as the path of a temporary file does."""
    return digest([task.prompt_digest for task in loaded.tasks])


class TaskSetPlayer:
    """One worker plays all episodes of a rank.

    If it dies, those whose code was running are tried again one at a time, in a second worker. One that ends
    this too is the model's doing.
    """

    def __init__(
        self, spec: GRPORunSpec, load: Load, chat: Chat, context: GradingContext, stack: contextlib.ExitStack
    ) -> None:
        assert spec.workflow
        assert spec.taskset
        self._workflow, self._load, self._context = spec.workflow, load, context
        launch = launch_of(spec.taskset, os.environ)
        self._loop = stack.enter_context(contextlib.closing(BackgroundLoop()))
        self._worker, self._lone_worker = RestartingWorker(launch, load), RestartingWorker(launch, load)
        for worker in (self._worker, self._lone_worker):
            stack.callback(self._close, worker)
        _, self.loaded = self._loop.wait(self._worker.started())
        self._same_tasks = [self.loaded]
        self._endpoint = stack.enter_context(
            Endpoint(chat, spec.max_turn_prompt_tokens, context.max_completion_tokens)
        )
        self._check_tools, self._alone = ToolCheck(chat), asyncio.Lock()
        self._suspects: set[tuple[int, int]] = set()
        """Each is a task and a seed, which all tries of an episode share."""

    def _close(self, worker: RestartingWorker) -> None:
        self._loop.wait(worker.close())

    def _require_same_tasks(self, loaded: Loaded) -> None:
        if any(loaded is each for each in self._same_tasks):
            return
        if prompts_digest(loaded) != prompts_digest(self.loaded):
            raise Outage(f"The task set {self._load.taskset} {OTHER_TASKS}")
        self._same_tasks = [*self._same_tasks[-1:], loaded]

    async def _play_in(self, restarting: RestartingWorker, task: int, episode: LiveEpisode) -> Verdict:
        with episode.waiting():
            episode.wait_reason = "Episodes wait for the task set's worker to start."
            try:
                worker, loaded = await restarting.started()
            except RunFailure as failure:  # it has loaded before
                raise Outage(str(failure)) from None
        self._require_same_tasks(loaded)
        requests = Requests(episode, self._endpoint, self._check_tools, self._context)
        async with contextlib.aclosing(requests):
            played = await worker.play(task, requests.serve, episode.stopwatch)
        return verdict_of(played, requests.conversations, self._workflow.success_reward)

    async def _play_alone(self, task: int, episode: LiveEpisode) -> Verdict:
        with episode.waiting():
            await self._alone.acquire()
        try:
            return await self._play_in(self._lone_worker, task, episode)
        except WorkerLost as lost:
            if not lost.may_be_cause:
                raise
            return Verdict("Error", error=f"{lost} It played no other episode.")
        finally:
            self._alone.release()

    async def _play(self, task: int, episode: LiveEpisode) -> Verdict:
        if (task, episode.seed) in self._suspects:
            return await self._play_alone(task, episode)
        try:
            return await self._play_in(self._worker, task, episode)
        except WorkerLost as lost:
            if lost.may_be_cause:
                self._suspects.add((task, episode.seed))
            raise

    async def _play_from_any_loop(self, task: int, episode: LiveEpisode) -> Verdict:
        return await asyncio.wrap_future(self._loop.start(self._play(task, episode)))

    def job(self, task: int) -> Job:
        load, play = self._load, partial(self._play_from_any_loop, task)
        name = " ".join(filter(None, (load.taskset, load.selection.split)))
        return Job(
            f"{name}, task {self.loaded.tasks[task].position}",
            load.taskset,
            partial(play_on_own_loop, play),
            play if shares_loop(self._workflow) else None,
        )


@contextlib.contextmanager
def task_set_player(
    spec: GRPORunSpec, chat: Chat, context: GradingContext, benchmark: Benchmark | None = None
) -> Iterator[TaskSetPlayer]:
    """Loads the tasks of training or of a benchmark, for one source. Raises RunFailure or Outage."""
    load = _load_of(spec, benchmark)
    with contextlib.ExitStack() as stack:
        player = TaskSetPlayer(spec, load, chat, context, stack)
        _require_sandbox(spec, load, player.loaded)
        if (count := len(player.loaded.tasks)) < spec.fewest_prompts and not benchmark:
            raise RunFailure(
                "TooFewPrompts",
                f"A batch needs {spec.fewest_prompts} tasks, and {load.taskset} has {count}. Lower "
                f"spec.episodes.groups, or select more with {_SPLIT_FIELD}.",
            )
        yield player
