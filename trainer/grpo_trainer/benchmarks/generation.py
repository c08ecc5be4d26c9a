"""Gets a model's completions for a benchmark, and makes none twice."""

import contextlib
import logging
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark
from grpo_trainer.benchmarks import parallel
from grpo_trainer.benchmarks.completions import Completion
from grpo_trainer.benchmarks.engine import Reply, Request
from grpo_trainer.benchmarks.folder import ResultsFolder
from grpo_trainer.benchmarks.problems import Problem
from grpo_trainer.benchmarks.progress import logged
from grpo_trainer.benchmarks.subject import Subject, opened
from grpo_trainer.core.digests import digest
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.template import Template, TemplateFailure

logger = logging.getLogger(__name__)


class Generation:
    """Plans every completion from the tokenizer and the configuration. Weights load only for new ones."""

    def __init__(self, subject: Subject, benchmark: Benchmark, problems: Sequence[Problem]) -> None:
        self._subject, self._benchmark, model = subject, benchmark, subject.model
        self._setup, self._tokenizer, config = opened(subject, benchmark)
        self._template = Template(self._tokenizer, benchmark.chat_template_args)
        self._unclosed: dict[str, str] = {}
        """By problem, what its prompt has begun of the answer."""
        folder = self._setup.folder
        self._groups = parallel.device_groups(subject.devices, self._setup.tensor_parallel)
        self._context: int | None = getattr(config, "max_position_embeddings", None)
        self._weights = _weights_digest(folder) if Path(model.location).is_dir() else folder.name
        self._planned = [planned for problem in problems for planned in self._plan(problem)]
        if all(request.max_tokens < 1 for request, _ in self._planned):
            raise RunFailure(
                "PromptsTooLong",
                f"benchmark {benchmark.label}: no prompt leaves room for an answer in the context of "
                f"{model.location} ({self._context} tokens). Shorten the system prompt or the problems.",
            )

    @property
    def clamped(self) -> int:
        """Completions whose limit is the end of the context, short of the one that was asked for."""
        asked = self._benchmark.max_completion_tokens or 0
        return sum(0 < request.max_tokens < asked for request, _ in self._planned)

    def describe(self) -> Json:
        return {
            "model": self._subject.model.location,
            "weights": self._weights,
            "chatTemplate": digest(self._tokenizer.chat_template),
            "engine": self._subject.engine,
            "dtype": self._setup.dtype,
            "gpus": len(self._groups) * self._setup.tensor_parallel,
            "tensorParallel": self._setup.tensor_parallel,
            "contextTokens": self._context,
            "maxCompletionTokens": max(request.max_tokens for request, _ in self._planned),
            "stopIds": list(self._setup.stop_ids),
        }

    def complete(self, folder: ResultsFolder) -> list[Completion]:
        """All completions: those that the folder has, and the others, which are added as they end."""
        blanks = {request.key: blank for request, blank in self._planned}
        done = {completion.key: completion for completion in folder.resume(blanks)}
        if done:
            logger.info("%d of %d completions are already in %s.", len(done), len(blanks), folder.path)
        missing = [request for request, _ in self._planned if request.key not in done]
        with folder.appending() as append:
            for request in missing:
                if request.max_tokens < 1:
                    done[request.key] = blanks[request.key]
                    append(done[request.key])
            if requests := [request for request in missing if request.key not in done]:
                with contextlib.closing(self._replies(requests)) as replies:
                    for reply in logged(replies, len(requests), "completions generated"):
                        done[reply.key] = self._filled(blanks[reply.key], reply)
                        append(done[reply.key])
        return [done[key] for key in blanks]

    def _plan(self, problem: Problem) -> list[tuple[Request, Completion]]:
        """Each sample's request, and the completion that stands if the prompt is too long to send."""
        benchmark, setup, ids = self._benchmark, self._setup, self._encode(problem)
        limit = benchmark.max_completion_tokens or 0
        if self._context:
            limit = min(limit, self._context - len(ids))
        sampling = (setup.dtype, setup.temperature, setup.top_p, setup.top_k, setup.stop_ids)
        origin = digest(self._weights, self._subject.engine, sampling, ids, limit, benchmark.name == "custom")
        start = self._template.reply_start(ids)
        self._unclosed[problem.id] = start.unclosed
        planned = []
        for sample in range(benchmark.samples or 1):
            seed = int(digest(benchmark.seed, problem.id, sample), 16) >> 1
            key = digest(origin, seed)
            blank = Completion(problem.id, sample, "", "prompt_too_long", None, start.opens_thinking, key)
            planned.append((Request(key, ids, limit, seed), blank))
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

    def _replies(self, requests: Sequence[Request]) -> Generator[Reply, None, None]:
        if self._subject.engine == "transformers":
            from grpo_trainer.benchmarks import transformers_engine

            return transformers_engine.generate(self._setup, requests)
        from grpo_trainer.benchmarks import vllm_engine

        if len(self._groups) > 1:
            return parallel.generate_with_copies(vllm_engine.generate, self._setup, requests, self._groups)
        return vllm_engine.generate(self._setup, requests)

    def _filled(self, blank: Completion, reply: Reply) -> Completion:
        ids = reply.token_ids
        has_stopped = not ids or ids[-1] in self._setup.stop_ids
        text = self._tokenizer.decode(ids[:-1] if has_stopped else ids, skip_special_tokens=True)
        return replace(
            blank,
            completion=self._unclosed[blank.id] + text,
            finish="stop" if has_stopped else "length",
            tokens=len(ids),
            completion_ids=ids if self._benchmark.name == "custom" else [],
        )


def _weights_digest(folder: Path) -> str:
    """By size and time, as reading the weights twice would take minutes."""
    files = [file for pattern in ("*.safetensors", "*.bin", "config.json") for file in folder.glob(pattern)]
    return digest(sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files))
