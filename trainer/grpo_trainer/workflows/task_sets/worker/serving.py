"""Loads the task set, and plays the episodes that the trainer asks for until it closes the pipe."""

import asyncio
import os
import traceback
from contextlib import AsyncExitStack
from typing import Any

import verifiers.v1 as vf

from grpo_trainer.workflows.task_sets.protocol import Cancel, Failure, Load, Loaded, Play, Played
from grpo_trainer.workflows.task_sets.worker import results, settings, tasks
from grpo_trainer.workflows.task_sets.worker.link import PLAYING, Link, Playing
from grpo_trainer.workflows.task_sets.worker.relay import Relay
from grpo_trainer.workflows.task_sets.worker.runtime import use_sessions_for_containers
from grpo_trainer.workflows.task_sets.worker.watchdog import watch_loop


class _Server:
    def __init__(self, link: Link, load: Load, relay: Relay, url: str) -> None:
        self._link, self._relay = link, relay
        declared = settings.declared_config(load, load.selection.split)
        taskset = vf.load_taskset(declared.taskset)
        self.env = vf.load_environment(settings.confined_config(declared, taskset, load))
        results.keep_errors(self.env)
        compared = tasks.compared_digests(load)
        self._tasks = tasks.selected(self.env.taskset, load.selection, load)
        runs_commands = settings.runs_commands(self.env.config, self._tasks[0])
        names_images = any(task.data.image for task in self._tasks)
        self.loaded = Loaded(list(map(tasks.listed, self._tasks)), runs_commands, names_images, compared)
        self._model = vf.ModelContext("policy", vf.EvalClientConfig(base_url=f"{url}/v1", api_key_var=""))
        self._running: dict[int, tuple[Playing, asyncio.Task[None]]] = {}
        self._is_closed = asyncio.Event()

    async def _play(self, playing: Playing, task: Any) -> None:
        PLAYING.set(playing)
        trace_ids = []

        def on_trace(trace: Any) -> None:
            trace_ids.append(trace.id)
            self._relay.traces[trace.id] = playing, trace

        try:
            result = results.played(await self.env.run_episode(task, self._model, on_trace=on_trace), playing)
        except BaseException as error:  # as when a reward calls sys.exit
            result = Played(playing.number, [], results.failure_of(error))
        for trace_id in trace_ids:
            del self._relay.traces[trace_id]
        del self._running[playing.number]
        playing.is_over = True
        self._link.send(result)

    def _take(self, message: object) -> None:
        if isinstance(message, Play):
            playing = Playing(self._link, message.episode)
            task = asyncio.create_task(self._play(playing, self._tasks[message.task]))
            self._running[message.episode] = playing, task
        elif isinstance(message, Cancel):
            self._cancel(message.episode)
        else:
            self._is_closed.set()

    def _cancel(self, episode: int) -> None:
        if episode in self._running:
            playing, task = self._running[episode]
            playing.is_over = True
            task.get_loop().call_soon(task.cancel)  # not before it has begun, or it could not clean up

    async def run(self) -> None:
        self._link.listen(self._take)
        await self._is_closed.wait()
        for episode in self._running:
            self._cancel(episode)
        await asyncio.gather(*(task for _, task in self._running.values()), return_exceptions=True)


def _refusal(error: Exception, load: Load) -> Failure:
    if isinstance(error, settings.Unfit):
        return Failure(str(error))
    traceback.print_exception(error)
    cause = results.failure_of(error)
    fix = "Check what it reads" if cause.is_outage else "Check it, and its settings in spec.workflow.options"
    message = f"spec.workflow.taskset.id: {load.taskset} failed to load, with {cause.message}. {fix}."
    return Failure(message, cause.is_outage)


async def serve(link: Link, load: Load) -> None:
    use_sessions_for_containers()
    relay = Relay()
    async with relay.listening() as url, AsyncExitStack() as stack:
        os.environ.setdefault(settings.DEFAULT_URL_VARIABLE, url + settings.UNNAMED_PATH)
        try:
            server = _Server(link, load, relay, url)
            await stack.enter_async_context(server.env.serving())
        except Exception as error:
            link.send(_refusal(error, load))
            return
        link.send(server.loaded)
        watching = asyncio.create_task(watch_loop(link, load.block_seconds))
        await server.run()
        watching.cancel()
