"""The benchmarks whose problems are episodes: an environment, or the run's workflow on held-out rows."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from pydantic.alias_generators import to_snake

from grpo_api.benchmarks import Benchmark
from grpo_api.episodes import Episodes
from grpo_api.rollout import Rollout as Sampling
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks import transformers_engine, vllm_engine
from grpo_trainer.benchmarks.digests import digest
from grpo_trainer.benchmarks.engine import Setup
from grpo_trainer.benchmarks.evaluation import summary_of, versions
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.marking import Graders, Patience
from grpo_trainer.benchmarks.subject import Subject, opened
from grpo_trainer.engines.model_steps import ModelSteps
from grpo_trainer.engines.stepped import SteppedSampler, Steps
from grpo_trainer.engines.vllm_steps import VllmSteps
from grpo_trainer.environments import overlap
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes import metrics, traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.episodes.records import Episode
from grpo_trainer.episodes.selection import grouped
from grpo_trainer.episodes.tries import Job
from grpo_trainer.failures import RunFailure
from grpo_trainer.held_out import held_out_prompts
from grpo_trainer.hub_outages import hub_outages
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.rollout import seed_of

logger = logging.getLogger(__name__)

EPISODES = "episodes.jsonl"
_LOG_SECONDS = 30


@dataclass(frozen=True)
class _Problems:
    jobs: Sequence[Job]
    digests: Sequence[str]
    max_prompt_tokens: int
    counts: dict[str, int] = field(default_factory=dict)
    is_seen: Sequence[bool] = ()
    check_graders: Callable[[], None] = lambda: None
    """Raises Outage. Leaving out the episodes that met one would keep only those with nothing to run."""


def _puzzles(benchmark: Benchmark, spec: GRPORunSpec | None, chat: Chat) -> _Problems:
    rules, numbers = benchmark.environment, range(benchmark.limit or 0)
    assert rules
    try_out(rules, chat, f"benchmark {benchmark.label}: environment")
    looks = [overlap.look_or_name(rules, number) for number in numbers]
    counts, is_seen = {"repeated_puzzles": len(looks) - len(set(looks))}, list[bool]()
    if spec and spec.environment:
        # A benchmark with environments of its own is not given the ConfigMaps of training's.
        with contextlib.suppress(ImportError):
            shared = overlap.with_training(looks, spec)
            counts["puzzles_in_training"], is_seen = sum(shared.is_seen), shared.is_seen
            logger.log(logging.WARNING if any(is_seen) else logging.INFO, "%s: %s.", benchmark.label, shared)
    jobs = [puzzle_job(rules, number, chat) for number in numbers]
    return _Problems(jobs, list(map(digest, looks)), rules.max_prompt_tokens, counts, is_seen)


@contextlib.contextmanager
def _rows(
    benchmark: Benchmark, spec: GRPORunSpec, tokenizer: object, chat: Chat, graders: Graders
) -> Iterator[_Problems]:
    from grpo_trainer.workflows.playing import player_of

    with hub_outages(f"the data of {benchmark.label}"):
        prompts = held_out_prompts(benchmark, spec, tokenizer)
    patience = Patience(graders.max_wait_seconds)
    context = GradingContext(
        benchmark.max_completion_tokens or 0,
        graders.sandbox_url,
        graders.sandbox_token,
        graders.maths_workers,
        on_wait=patience.on_wait,
        retry_seconds=graders.retry_seconds,
    )
    kept, counts = (
        prompts.kept[: benchmark.limit],
        {"empty_prompts": prompts.empty, "dropped_prompts": prompts.too_long + prompts.bad.count},
    )
    with player_of(spec, chat, context, benchmark.system_prompt) as player:
        jobs = [player.job(prompts, index) for index in kept]
        digests = [digest(prompts.rows[index]) for index in kept]
        yield _Problems(jobs, digests, spec.max_prompt_tokens, counts, check_graders=patience.check)


@contextlib.contextmanager
def _steps(subject: Subject, setup: Setup, sampling: Sampling, chat: Chat, longest: int) -> Iterator[Steps]:
    if subject.engine == "transformers":
        yield ModelSteps(transformers_engine.load(setup), sampling, setup.stop_ids, chat.text, 0)
        return
    with vllm_engine.started(setup, longest) as engine:
        yield VllmSteps(engine, sampling, setup.stop_ids, 0)


def _play(benchmark: Benchmark, problems: _Problems, limits: Episodes, steps: Steps) -> list[Episode]:
    orders = [
        Order(job, group, seed_of(benchmark.seed, group, sample))
        for group, job in enumerate(problems.jobs)
        for sample in range(benchmark.samples or 1)
    ]
    logged_at = time.monotonic()

    def on_round(ended: int) -> None:
        nonlocal logged_at
        problems.check_graders()
        if time.monotonic() - logged_at >= _LOG_SECONDS:
            logger.info("%d of %d episodes played.", ended, len(orders))
            logged_at = time.monotonic()

    with contextlib.closing(SteppedSampler(steps)) as sampler:
        episodes = Pool(limits, with_entropy=True, on_round=on_round).play(orders, sampler, 0)
    problems.check_graders()
    return episodes


def _event(episode: Episode) -> str:
    return "unjudged_episodes" if episode.ending == "Done" else f"{to_snake(episode.ending)}_episodes"


def _result(group: Sequence[Episode], problem_digest: str) -> ProblemResult:
    values = [float(each.is_success) if each.is_judged else None for each in group]
    judged = [value for value in values if value is not None]
    events = [_event(each) if each.error else None for each in group]
    return ProblemResult(
        group[0].task, problem_digest, sum(judged) / len(judged) if judged else None, values, events
    )


def _summary(
    benchmark: Benchmark, problems: _Problems, episodes: Sequence[Episode], results: Sequence[ProblemResult]
) -> Summary:
    values = [judged for each in results if (judged := [value for value in each.values if value is not None])]
    if not values:
        raise RunFailure(
            "NothingToScore", f"benchmark {benchmark.label}: every episode failed. {episodes[-1].error}"
        )
    means = metrics.means(episodes)
    unseen = [
        r.score
        for r, is_seen in zip(results, problems.is_seen, strict=False)
        if not is_seen and r.score is not None
    ]
    if unseen and any(problems.is_seen):
        means["success_on_unseen"] = sum(unseen) / len(unseen)
    counts = Counter(problems.counts) + Counter(event for each in results for event in each.events if event)
    counts += Counter(
        unjudged_problems=len(results) - len(values),
        truncated=sum(step.is_cut for each in episodes for step in each.steps),
    )
    return summary_of(benchmark, values, means.get("tokens"), counts, means)


def evaluate(
    benchmark: Benchmark, subject: Subject, folder: ResultsFolder, graders: Graders, spec: GRPORunSpec | None
) -> tuple[list[ProblemResult], Summary]:
    """As `evaluation.evaluate`. The score is the share of episodes that succeed."""
    setup, tokenizer, config = opened(subject, benchmark)
    chat = Chat(tokenizer, benchmark.chat_template_args)
    # Not validated, since only a benchmark may be greedy.
    sampling = Sampling().model_copy(
        update=benchmark.model_dump(
            by_alias=False, include={"temperature", "top_p", "top_k", "max_completion_tokens"}
        )
    )
    with contextlib.ExitStack() as stack:
        if benchmark.environment:
            problems = _puzzles(benchmark, spec, chat)
        else:
            assert spec, "only a run has a workflow"
            problems = stack.enter_context(_rows(benchmark, spec, tokenizer, chat, graders))
        longest = problems.max_prompt_tokens + sampling.max_completion_tokens
        if longest > (context := getattr(config, "max_position_embeddings", None) or longest):
            raise RunFailure(
                "PromptsTooLong",
                f"benchmark {benchmark.label}: a turn may have {longest} tokens, and the model's context is "
                f"{context}. Lower maxPromptTokens or maxCompletionTokens.",
            )
        generation = {"model": subject.model.location, "engine": subject.engine, "dtype": setup.dtype}
        data = [source for source in (benchmark.path, benchmark.split) if source]
        folder.begin(Settings(benchmark=benchmark, data=data, generation=generation, versions=versions()))
        steps = stack.enter_context(_steps(subject, setup, sampling, chat, longest))
        episodes = _play(benchmark, problems, spec.episodes if spec else Episodes(), steps)
    folder.write_rows(EPISODES, map(traces.row, episodes))
    results = [_result(*pair) for pair in zip(grouped(episodes), problems.digests, strict=True)]
    folder.write_results(results)
    return results, _summary(benchmark, problems, episodes, results)
