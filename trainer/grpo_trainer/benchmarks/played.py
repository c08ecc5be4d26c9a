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
from grpo_api.errors import Outage
from grpo_api.rollout import Rollout as Sampling
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks import transformers_engine, vllm_engine
from grpo_trainer.benchmarks.contamination import with_seen
from grpo_trainer.benchmarks.engine import Setup
from grpo_trainer.benchmarks.folder import ProblemResult, ResultsFolder, Settings, Summary
from grpo_trainer.benchmarks.marking import Graders, Patience
from grpo_trainer.benchmarks.puzzles import question_keys
from grpo_trainer.benchmarks.questions import question_key, row_text
from grpo_trainer.benchmarks.scoring import NO_VALUE, repeats, result_of, summary_of
from grpo_trainer.benchmarks.subject import Subject, opened
from grpo_trainer.benchmarks.versions import versions
from grpo_trainer.core.digests import digest
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.filters import grouped
from grpo_trainer.core.rollout import seed_of
from grpo_trainer.data.held_out import asks_by_prompt, held_out_prompts
from grpo_trainer.environments import overlap
from grpo_trainer.environments.playing import puzzle_job
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes import metrics, traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.episodes.play import Job
from grpo_trainer.episodes.pool import Order, Pool
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.sampling.local import LocalSampler, Steps
from grpo_trainer.sampling.model_steps import ModelSteps
from grpo_trainer.sampling.vllm_steps import VllmSteps

logger = logging.getLogger(__name__)

EPISODES = "episodes.jsonl"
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
    """Raises Outage. Leaving out the episodes that met one would keep only those with nothing to run."""


def _puzzles(benchmark: Benchmark, spec: GRPORunSpec | None, chat: Chat) -> _Problems:
    rules, numbers = benchmark.environment, range(benchmark.limit or 0)
    assert rules
    try_out(rules, chat, f"benchmark {benchmark.label}: environment")
    looks = [overlap.look_or_name(rules, number) for number in numbers]
    counts, is_seen = dict[str, int](), list[bool]()
    if spec and spec.environment:
        # A benchmark with environments of its own is not given the ConfigMaps of training's.
        with contextlib.suppress(ImportError):
            shared = overlap.with_training(looks, spec)
            counts["puzzles_in_training"], is_seen = sum(shared.is_seen), shared.is_seen
            logger.log(logging.WARNING if any(is_seen) else logging.INFO, "%s: %s.", benchmark.label, shared)
    jobs = [puzzle_job(rules, number, chat) for number in numbers]
    return _Problems(
        jobs, list(map(digest, looks)), question_keys(rules, looks), rules.max_prompt_tokens, counts, is_seen
    )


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
        if asks_by_prompt(prompts.rows, spec):
            questions = [question_key(prompts.messages(index)) for index in kept]
        else:
            questions = [digest(row_text(prompts.rows[index])) for index in kept]
        yield _Problems(
            jobs, digests, questions, spec.max_prompt_tokens, counts, check_graders=patience.check
        )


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

    with contextlib.closing(LocalSampler(steps)) as sampler:
        episodes = Pool(limits, with_entropy=True, on_round=on_round).play(orders, sampler, 0)
    problems.check_graders()
    return episodes


def _event(episode: Episode) -> str | None:
    if episode.blame == "service":
        return "outages"
    if not episode.is_judged:
        return "unjudged_episodes"
    if episode.error and episode.ending != "Done":
        return f"{to_snake(episode.ending)}_episodes"
    flaws = {each.flaw for each in episode.trajectories}
    return "reward_errors" if "failed" in flaws else NO_VALUE if episode.error or any(flaws) else None


def _result(group: Sequence[Episode], problem_digest: str, question: str) -> ProblemResult:
    values = [float(each.is_success) if each.is_judged else None for each in group]
    # A workflow may call an episode a success although one of its replies could not be graded.
    events = [None if each.is_success else _event(each) for each in group]
    return result_of(group[0].task, problem_digest, values, events, question)


def _require_few_outages(episodes: Sequence[Episode]) -> None:
    """The episodes that need a service are not a fair sample of all, so only a few may be left out."""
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
    results = [
        _result(*each) for each in zip(grouped(episodes), problems.digests, problems.questions, strict=True)
    ]
    folder.write_results(results)
    return results, _summary(benchmark, problems, episodes, results)
