"""Gets a model's completions for a benchmark, and makes none twice."""

import contextlib
import logging
from collections.abc import Generator, Sequence
from dataclasses import asdict, dataclass, replace

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark
from grpo_trainer.benchmarks import engines
from grpo_trainer.benchmarks.completions import Completion
from grpo_trainer.benchmarks.folder import COMPLETIONS, ResultsFolder
from grpo_trainer.benchmarks.problems import Problem
from grpo_trainer.benchmarks.progress import logged
from grpo_trainer.benchmarks.subject import Subject, fetch_setup
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Request
from grpo_trainer.data.template import Template, TemplateFailure

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Planned:
    """One completion that the benchmark needs."""

    prompt_ids: tuple[int, ...]
    max_tokens: int
    """Less than 1 if the prompt fills the model's context."""
    seed: int
    blank: Completion
    """The completion that stands if the prompt is too long to send."""


class Generation:
    """Plans every completion from the tokenizer and the configuration. Weights load only for new ones."""

    def __init__(self, subject: Subject, benchmark: Benchmark, problems: Sequence[Problem]) -> None:
        self._location, self._benchmark = subject.model.location, benchmark
        self._setup = fetch_setup(subject, benchmark)
        self._template = Template(self._setup.tokenizer, benchmark.chat_template_args)
        self._unclosed: dict[str, str] = {}
        """By problem, what its prompt has begun of the answer."""
        self._planned = [planned for problem in problems for planned in self._plan(problem)]
        if all(planned.max_tokens < 1 for planned in self._planned):
            raise RunFailure(
                "PromptsTooLong",
                f"benchmark {benchmark.label}: no prompt leaves room for an answer in the context of "
                f"{self._location} ({self._setup.context_tokens} tokens). Shorten the system prompt or the "
                "problems.",
            )

    @property
    def clamped(self) -> int:
        """Counts the completions whose limit is the end of the context, short of the one asked for."""
        asked = self._benchmark.max_completion_tokens or 0
        return sum(0 < planned.max_tokens < asked for planned in self._planned)

    def describe(self) -> Json:
        setup = self._setup
        return {
            "model": self._location,
            "weights": setup.weights,
            "chatTemplate": digest(setup.tokenizer.chat_template),
            "engine": setup.engine,
            "dtype": setup.dtype,
            "gpus": len(setup.copies) * setup.tensor_parallel,
            "tensorParallel": setup.tensor_parallel,
            "contextTokens": setup.context_tokens,
            "maxCompletionTokens": max(planned.max_tokens for planned in self._planned),
            "stopIds": list(setup.stop_ids),
        }

    def complete(self, folder: ResultsFolder) -> list[Completion]:
        """Gives all completions: those that the folder has, and the others, which are added as they end."""
        keys = [planned.blank.key for planned in self._planned]
        done = {completion.key: completion for completion in folder.resume(set(keys))}
        if done:
            logger.info("%d of %d completions are already in %s.", len(done), len(keys), folder.path)
        missing = [planned for planned in self._planned if planned.blank.key not in done]
        with (
            folder.appending(COMPLETIONS) as append,
            contextlib.closing(self._generate(missing)) as generated,
        ):
            for completion in generated:
                done[completion.key] = completion
                append(asdict(completion))
        return [done[key] for key in keys]

    def _generate(self, missing: Sequence[_Planned]) -> Generator[Completion, None, None]:
        yield from (planned.blank for planned in missing if planned.max_tokens < 1)
        sendable = [planned for planned in missing if planned.max_tokens >= 1]
        if not sendable:
            return
        # With a group of its own, a rollout tells which it is, and one problem's samples use every copy.
        requests = [
            Request(planned.prompt_ids, position, planned.seed, planned.max_tokens)
            for position, planned in enumerate(sendable)
        ]
        with contextlib.closing(engines.complete(self._setup, requests)) as rollouts:
            for rollout in logged(rollouts, len(requests), "completions generated"):
                yield self._filled(sendable[rollout.group].blank, list(rollout.completion_ids))

    def _plan(self, problem: Problem) -> list[_Planned]:
        benchmark, setup, ids = self._benchmark, self._setup, self._encode(problem)
        limit = benchmark.max_completion_tokens or 0
        if setup.context_tokens:
            limit = min(limit, setup.context_tokens - len(ids))
        origin = digest(*setup.draws, ids, limit, benchmark.name == "custom")
        start = self._template.reply_start(ids)
        self._unclosed[problem.id] = start.unclosed
        planned = []
        for sample in range(benchmark.samples or 1):
            seed = int(digest(benchmark.seed, problem.id, sample), 16) >> 1
            key = digest(origin, seed)
            blank = Completion(problem.id, sample, "", "prompt_too_long", None, start.opens_thinking, key)
            planned.append(_Planned(ids, limit, seed, blank))
        return planned

    def _encode(self, problem: Problem) -> tuple[int, ...]:
        try:
            if ids := self._template.ids(problem.prompt.messages, problem.prompt.tools):
                return tuple(ids)
            cause = "it gives no text"
        except TemplateFailure as error:
            cause = str(error.cause)
        raise RunFailure(
            "InvalidSpec",
            f"{problem.place}: the chat template fails on this prompt: {cause}. Check "
            "spec.model.chatTemplate, and the benchmark's systemPrompt and chatTemplateArgs.",
        )

    def _filled(self, blank: Completion, ids: list[int]) -> Completion:
        has_stopped = not ids or ids[-1] in self._setup.stop_ids
        text = self._setup.tokenizer.decode(ids[:-1] if has_stopped else ids, skip_special_tokens=True)
        return replace(
            blank,
            completion=self._unclosed[blank.id] + text,
            finish="stop" if has_stopped else "length",
            tokens=len(ids),
            completion_ids=ids if self._benchmark.name == "custom" else [],
        )
