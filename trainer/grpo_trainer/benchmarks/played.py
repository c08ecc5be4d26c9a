"""The benchmarks whose problems are episodes: an environment, or the run's workflow on held-out rows."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from pydantic.alias_generators import to_snake

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark
from grpo_api.episodes import Episodes
from grpo_api.errors import Outage
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks.contamination import with_seen
from grpo_trainer.benchmarks.engines import started_sampler
from grpo_trainer.benchmarks.episode_keys import play_digest
from grpo_trainer.benchmarks.folder import EPISODES, ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.marking import Graders, Patience
from grpo_trainer.benchmarks.puzzles import question_keys
from grpo_trainer.benchmarks.questions import question_key, row_text
from grpo_trainer.benchmarks.scoring import NO_VALUE, repeats, result_of, summary_of
from grpo_trainer.benchmarks.subject import Setup, Subject, fetch_setup
from grpo_trainer.benchmarks.versions import versions
from grpo_trainer.core.digests import digest
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import RunFailure, SandboxUnavailable
from grpo_trainer.core.filters import grouped
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.data.held_out import asks_by_prompt, held_out_prompts
from grpo_trainer.environments import overlap
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.services import Services
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes import metrics, traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.hub.outages import hub_outages

logger = logging.getLogger(__name__)

_LOG_SECONDS = 30
_MAX_OUTAGE_SHARE = 0.05


@dataclass(frozen=True)
class _Problems:
    jobs: Sequence[Job]
    digests: Sequence[str]
    questions: Sequence[str]
    max_prompt_tokens: int
    counts: dict[str, int] = field(default_factory=dict)
    is_seen: Sequence[bool] = ()
    check_graders: Callable[[], None] = lambda: None
    """Raises Outage, or a judge's refusal. Leaving out the episodes that met one would be no fair sample."""


@contextlib.contextmanager
def _puzzles(
    benchmark: Benchmark, spec: GRPORunSpec | None, chat: Chat, graders: Graders
) -> Iterator[_Problems]:
    rules, numbers = benchmark.environment, range(benchmark.limit or 0)
    assert rules
    patience = Patience(graders.max_wait_seconds)
    context = graders.context(benchmark, patience)
    with Services(context) as services:
        try_out(rules, chat, f"benchmark {benchmark.label}: environment", services)
        looks = [overlap.look_or_name(rules, number, services) for number in numbers]
        counts, is_seen = dict[str, int](), list[bool]()
        if spec and spec.environments:
            # A benchmark with environments of its own is not given the ConfigMaps of training's, and does not
            # wait for training's servers.
            impatient = replace(context, max_wait_seconds=0)
            with (
                contextlib.suppress(ImportError, Outage, SandboxUnavailable),
                Services(impatient) as trainings,
            ):
                shared = overlap.with_training(looks, spec, trainings)
                counts["puzzles_in_training"], is_seen = sum(shared.is_seen), shared.is_seen
                level = logging.WARNING if any(is_seen) else logging.INFO
                logger.log(level, "%s: %s.", benchmark.label, shared)
        jobs = [puzzle_job(rules, number, chat, services=services) for number in numbers]
        digests, questions = list(map(digest, looks)), question_keys(rules, looks)
        yield _Problems(jobs, digests, questions, rules.max_prompt_tokens, counts, is_seen, patience.check)


@contextlib.contextmanager
def _task_set(benchmark: Benchmark, spec: GRPORunSpec, chat: Chat, graders: Graders) -> Iterator[_Problems]:
    from grpo_trainer.workflows.task_sets.playing import task_set_player

    patience = Patience(graders.max_wait_seconds)
    with task_set_player(spec, chat, graders.context(benchmark, patience), benchmark) as player:
        digests = [task.digest for task in player.loaded.tasks[: benchmark.limit]]
        yield _Problems(
            [player.job(task) for task in range(len(digests))],
            digests,
            digests,
            spec.max_turn_prompt_tokens,
            is_seen=[each in (player.loaded.compared_digests or ()) for each in digests],
            check_graders=patience.check,
        )


@contextlib.contextmanager
def _rows(
    benchmark: Benchmark, spec: GRPORunSpec, tokenizer: object, chat: Chat, graders: Graders
) -> Iterator[_Problems]:
    from grpo_trainer.workflows.playing import player_of

    with hub_outages(f"the data of {benchmark.label}"):
        prompts = held_out_prompts(benchmark, spec, tokenizer)
    patience = Patience(graders.max_wait_seconds)
    context = graders.context(benchmark, patience)
    kept = prompts.kept[: benchmark.limit]
    counts = {"empty_prompts": prompts.empty, "dropped_prompts": prompts.too_long + prompts.bad.count}
    with player_of(spec, chat, context, benchmark.system_prompt) as player:
        jobs = [player.job(prompts, index) for index in kept]
        digests = [digest(prompts.rows[index]) for index in kept]
        if asks_by_prompt(prompts.rows, spec):
            questions = [question_key(prompts.messages(index)) for index in kept]
        else:
            questions = [digest(row_text(prompts.rows[index])) for index in kept]

        def check_graders() -> None:
            patience.check()
            player.services.sandboxed.grader.check()

        yield _Problems(
            jobs, digests, questions, spec.max_turn_prompt_tokens, counts, check_graders=check_graders
        )


def _orders(benchmark: Benchmark, problems: _Problems, origin: str) -> dict[str, Order]:
    """Gives every episode that the benchmark needs, in order, under the key that it is stored with."""
    orders = {}
    for group, (job, problem_digest) in enumerate(zip(problems.jobs, problems.digests, strict=True)):
        for sample in range(benchmark.samples or 1):
            seed = seed_of(benchmark.seed, group, sample)
            orders[digest(origin, job.task, problem_digest, seed)] = Order(job, group, seed)
    return orders


def _row(key: str, episode: Episode) -> Json:
    """Gives an episode's line. One that met an outage has no key, so a second start plays it again."""
    return traces.row(episode) if episode.blame == "service" else traces.row(episode) | {"key": key}


def _stored_episodes(folder: ResultsFolder, keys: Collection[str]) -> dict[str, Episode]:
    found = [row["key"] for row in folder.resume_rows(EPISODES, keys)]
    if found:
        logger.info("%d of %d episodes are already in %s.", len(found), len(keys), folder.path)
    return dict(zip(found, traces.read_episodes(folder.path / EPISODES), strict=True))


def _play(
    orders: Mapping[str, Order],
    problems: _Problems,
    limits: Episodes,
    setup: Setup,
    chat: Chat,
    folder: ResultsFolder,
) -> dict[str, Episode]:
    """Loads the model and plays these episodes. Each is added to the folder as it ends."""
    keys, logged_at = list(orders), time.monotonic()

    def on_round(ended: int) -> None:
        nonlocal logged_at
        problems.check_graders()
        if time.monotonic() - logged_at >= _LOG_SECONDS:
            logger.info("%d of %d episodes played.", ended, len(orders))
            logged_at = time.monotonic()

    def on_episode(position: int, episode: Episode) -> None:
        problems.check_graders()  # first, or an outage could be stored as the episode's own failure
        append(_row(keys[position], episode))

    pool = Pool(limits, with_entropy=True, on_round=on_round, on_episode=on_episode)
    longest, groups = _longest_turn(problems, setup), len({order.group for order in orders.values()})
    with (
        started_sampler(
            setup, chat.text, max_sequence_tokens=longest, groups=groups, for_episodes=True
        ) as sampler,
        folder.appending(EPISODES) as append,
    ):
        return dict(zip(keys, pool.play(list(orders.values()), sampler, 0), strict=True))


def _longest_turn(problems: _Problems, setup: Setup) -> int:
    return problems.max_prompt_tokens + setup.sampling.max_completion_tokens


def _event(episode: Episode) -> str | None:
    if episode.blame == "service":
        return "outages"
    if not episode.is_judged:
        return "unjudged_episodes"
    if episode.error and episode.ending != "Done":
        return f"{to_snake(episode.ending)}_episodes"
    flaws = {each.flaw for each in episode.trajectories}
    if "failed" in flaws:
        return "reward_errors"
    return NO_VALUE if episode.error or any(flaws) else None


def _result(group: Sequence[Episode], problem_digest: str, question: str) -> ProblemResult:
    values = [float(each.is_success) if each.is_judged else None for each in group]
    # A workflow may call an episode a success although one of its replies could not be graded.
    events = [None if each.is_success else _event(each) for each in group]
    return result_of(group[0].task, problem_digest, values, events, question)


def _require_few_outages(episodes: Sequence[Episode]) -> None:
    """Raises Outage if more than a few episodes met one. Those that need no service are no fair sample."""
    lost = [episode for episode in episodes if episode.blame == "service"]
    if len(lost) > _MAX_OUTAGE_SHARE * len(episodes):
        raise Outage(
            f"No score, as {len(lost)} of {len(episodes)} episodes met an outage. The last: {lost[-1].error} "
            "Check that service, then try again."
        )


def _summary(
    benchmark: Benchmark, problems: _Problems, episodes: Sequence[Episode], results: Sequence[ProblemResult]
) -> Summary:
    _require_few_outages(episodes)
    means, counts = metrics.means(episodes), Counter(problems.counts)
    counts["repeated_puzzles" if benchmark.environment else "repeated_problems"] = repeats(results)
    counts["truncated"] = sum(step.is_cut for each in episodes for step in each.steps)
    cause = next((each.error or "" for each in episodes if not each.is_judged), "")
    summary = summary_of(
        benchmark.label, results, counts, mean_tokens=means.get("tokens"), means=means, advice=cause
    )
    seen = {result.problem for result, is_seen in zip(results, problems.is_seen, strict=False) if is_seen}
    summary = with_seen(summary, results, seen)
    if summary.score_on_unseen is None:
        return summary
    return summary.model_copy(update={"means": means | {"success_on_unseen": summary.score_on_unseen}})


def evaluate(
    benchmark: Benchmark, subject: Subject, folder: ResultsFolder, graders: Graders, spec: GRPORunSpec | None
) -> tuple[list[ProblemResult], Summary]:
    """Plays the episodes that the folder lacks, and scores the share of all episodes that succeed."""
    setup = fetch_setup(subject, benchmark)
    chat = Chat(setup.tokenizer, benchmark.chat_template_args)
    with contextlib.ExitStack() as stack:
        if benchmark.environment:
            problems = stack.enter_context(_puzzles(benchmark, spec, chat, graders))
        else:
            assert spec, "only a run has a workflow"
            own = spec.for_benchmark(benchmark)
            problems = stack.enter_context(
                _task_set(benchmark, own, chat, graders)
                if own.taskset
                else _rows(benchmark, own, setup.tokenizer, chat, graders)
            )
        longest, context = _longest_turn(problems, setup), setup.context_tokens
        if context and longest > context:
            raise RunFailure(
                "PromptsTooLong",
                f"benchmark {benchmark.label}: a turn may have {longest} tokens, and the model's context is "
                f"{context}. Lower maxPromptTokens, maxCompletionTokens or, with tools, toolUse.maxTokens.",
            )
        generation = {"model": subject.model.location, "engine": subject.engine, "dtype": setup.dtype}
        data = [source for source in (benchmark.path, benchmark.split) if source]
        folder.begin(Settings(benchmark=benchmark, data=data, generation=generation, versions=versions()))
        orders = _orders(benchmark, problems, play_digest(benchmark, setup, spec))
        played = _stored_episodes(folder, orders)
        if missing := {key: order for key, order in orders.items() if key not in played}:
            played |= _play(missing, problems, spec.episodes if spec else Episodes(), setup, chat, folder)
    folder.write_rows(EPISODES, (_row(key, played[key]) for key in orders))
    episodes = [played[key] for key in orders]
    results = [
        _result(*each) for each in zip(grouped(episodes), problems.digests, problems.questions, strict=True)
    ]
    folder.write_results(results)
    return results, _summary(benchmark, problems, episodes, results)
