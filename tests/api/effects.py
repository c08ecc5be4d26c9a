"""What follows from a spec, short of running it. Each function's results are compared between two specs."""

import json
from datetime import timedelta
from pathlib import Path

from controller.sweep_board import Board
from controller.world import NOON, World
from episodes.players import Script, play_jobs
from grpo_api.benchmarks import Benchmark
from grpo_api.contract import export_path
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.logprobs import gap_limit
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.session_pods import PodOrder
from grpo_api.sources import sources_of
from grpo_api.status import BenchmarkResult, Best, Checkpoint, Location, Status
from grpo_api.variants import members_of
from grpo_operator import ledger, naming, origin, parsing
from grpo_operator.plan import first_objects, plan
from grpo_operator.resources import jobs, preflight, session_pods
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task, due
from grpo_trainer.benchmarks.protocols import reward_of, with_defaults
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.learner.config import learner_config
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.rewards import shaping
from grpo_trainer.workflows.playing import function_of, shares_loop

SETTINGS = Settings()


def _without_specs(objects):
    """A ConfigMap holds the whole spec, and an annotation its digest. Both would differ for any field."""
    for obj in objects:
        obj["metadata"].get("annotations", {}).pop(naming.SPEC_ANNOTATION, None)
    return [obj["data"] | {"run.json": None} if obj["kind"] == "ConfigMap" else obj for obj in objects]


def learner_settings(run, _):
    if isinstance(spec := run.spec, LanguageRunSpec):
        loss = spec.kind == "GRPORun" and loss_config(spec)
        return learner_config(spec, Path(), has_flash_attention=True), loss
    return None


def training_objects(run, _):
    return _without_specs(first_objects(run, "Job", SETTINGS))


def session_pod(run, _):
    router = parsing.pod({"metadata": {"name": "router", "uid": "1"}, "status": {"podIP": "10.0.0.1"}})
    order = PodOrder(id="0" * 12, image="app:1", ticket="0" * 32)
    return session_pods.sandbox_of(run) and session_pods.pod(run, router, order, SETTINGS)


def side_jobs(run, _):
    tasks = [Task("push", 1)] * bool(run.spec.hub.repo) + [Task("bench", 1)] * bool(run.spec.benchmarks)
    status = Status(checkpoints=[Checkpoint(step=1)])
    built = [jobs.objects(run, status, task, "job", SETTINGS, is_on_one_node=False) for task in tasks]
    built.append(preflight.job_objects(run, "check", "job", SETTINGS, ()))
    return [_without_specs(objects) for objects in built]


def _rewards(spec):
    scored = (reward_of(each) for each in spec.benchmarks if isinstance(each, Benchmark))
    return [*spec.training_rewards, *filter(None, scored)]


def shaped_rewards(run, _):
    return [
        (
            (reward.label, reward.data_column),
            [shaping.cosine(reward, 100, correct=correct) for correct in (False, True)],
            shaping.repetition_penalty(reward, "a b c d a b c d a b"),
            [shaping.soft_overlong_punishment(reward, tokens, 100) for tokens in (1, 90, 100)],
        )
        for reward in _rewards(run.spec)
    ]


def played_episodes(run, tokenizer):
    spec = run.spec
    own = (with_defaults(each, spec) for each in spec.benchmarks if each.name == "environment")
    played = [each.environment for each in own] or [getattr(spec, "environment", None)]
    replies = iter(["Down||Right", "?", "Right", "Down", "Up", "Left"] * 100)
    script = Script(tokenizer, lambda _: f"{next(replies)}</answer>")
    episodes = [
        play_jobs([puzzle_job(rules, number, Chat(tokenizer, None))], script)
        for rules in filter(None, played)
        for number in (0, 1)
    ]
    return script.prompts, [(each.tag, each.ending, each.reward, each.is_success) for (each,) in episodes]


def sources(run, _):
    """A source's fields become those of a run with that source alone, which are looked at by themselves."""
    return sources_of(run.spec)


def benchmark_limits(run, _):
    return [with_defaults(each, run.spec).max_completion_tokens for each in run.spec.benchmarks]


def chosen_export(run, _):
    model = run.spec.model
    best = Best(step=1, benchmark="b", score=1, compared=2, through_step=2, since_record=1)
    status = Status(
        phase="Succeeded",
        storage=Location(claim_name="data", folder="other"),
        checkpoints=[Checkpoint(step=step, path=export_path(step)) for step in (1, 2)],
        best=best,
    )
    source = {"kind": model.from_run.kind, "metadata": {"name": "other"}, "status": status.to_json()}
    return origin.choose(model, source)


def built_in_workflow(run, _):
    workflow = run.spec.workflow
    return workflow.name not in ("custom", "verifiers") and function_of(workflow, None).keywords


def workflow_concurrency(run, _):
    return shares_loop(run.spec.workflow)


def derived(run, _):
    """What the API works out for the trainer."""
    spec = run.spec
    passages = isinstance(spec, RetrieverRunSpec) and spec.retrieval.positions.most_passages
    interval = spec.checkpoints.interval(1000)
    gap = spec.kind == "GRPORun" and gap_limit(spec)
    passes = getattr(spec, "pass_tokens", None), getattr(spec, "passes_per_batch", None)
    staleness = getattr(spec, "max_staleness", None)
    return interval, staleness, passes, passages, spec.model.location, spec.dtype, gap


def _outcome(world):
    planned = world.plan()
    kinds = [[obj["kind"] for obj in objects] for objects in (planned.create, *planned.jobs)]
    kinds.append([obj.kind for obj in planned.delete])
    return planned.status.model_dump(exclude={"preflight"}), kinds


def plans(run, _):
    """Of a run that starts, stalls, crashes, and has ended long ago."""
    world = World()
    world.run = run
    seen = [_outcome(world)]
    if not world.settle().of("Job", "trainer"):
        return seen
    pods = world.start()
    world.now += timedelta(seconds=5)
    for activity, idle in (("loading", 20), ("updating", 20), ("updating", 901)):
        world.progress(1, idle=idle, activity=activity)
        seen.append(_outcome(world))
    world.fail(pods[0])
    seen.append(_outcome(world))
    world.run = run.model_copy(update={"status": Status(phase="Succeeded", completion_time=NOON)})
    return [*seen, _outcome(world)]


def side_job_plans(run, _):
    """Of a run whose scores set no record, and of one whose Jobs then fail or cannot start."""
    world = World()
    world.run = run
    pods = world.start()
    best = Best(step=1, benchmark="b", score=1, compared=9, through_step=9, since_record=9)
    behind = run.model_copy(update={"status": world.status.model_copy(update={"best": best})})
    ended = plan(behind, world.observed(), SETTINGS, now=world.now).status.training_end_time
    world.finish(pods)
    running = len(world.settle().of("Job", "job"))
    world.now += timedelta(seconds=5)
    if run.spec.hub.repo:
        world.fail(world.start_pods(world.of("Job", "job")[0])[0], "HubUnavailable")
    saved = Status(checkpoints=[Checkpoint(step=1, path="export")])
    failed = [BenchmarkResult(name=each.label, error="Outage") for each in run.spec.benchmarks]
    unscored = [Checkpoint(step=step, path=export_path(step), benchmarks=failed) for step in range(1, 9)]
    removed = ledger.spent(Status(checkpoints=unscored), run.spec)
    return ended, running, due(saved, run.spec), run.spec.best_by, world.settle().status, removed


def sweep_plans(sweep, _):
    board = Board(2)
    board.document, board.members = sweep.to_json(), members_of(sweep, "")
    board.settle()
    made = json.dumps(board.runs)
    for number, score in zip(list(board.runs), (0.5, 0.465), strict=False):
        board.report(number, scores=[score] * 4)
    return made, board.status


# By the first pattern that fits a field's path: where to look, since looking everywhere takes minutes.
PLACES = {
    "GRPOSweep.*": [sweep_plans],
    "*.configMap": [training_objects, side_jobs],
    "*.mixture.*": [sources],
    "*.benchmarks.0.source": [benchmark_limits],
    "*.environment.*": [played_episodes],
    "*.reward*": [shaped_rewards],
    "*.model.fromRun.*": [chosen_export],
    "*.benchmarks.*": [side_jobs],
    "*.evaluation.*": [side_jobs, side_job_plans],
    "*.hub.*": [side_jobs, side_job_plans],
    "*.workflow.taskset.maxPromptTokens": [training_objects],
    "*.workflow.*": [built_in_workflow, workflow_concurrency],
    "*.preflight.*": [side_jobs, plans],
    "*.reader.*": [side_jobs],
    "*.sandbox.pods.*": [session_pod, training_objects],
    "*.sandbox.*": [training_objects, side_jobs],
    "*": [learner_settings, training_objects, derived, plans],
}
