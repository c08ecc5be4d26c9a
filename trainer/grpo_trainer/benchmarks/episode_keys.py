"""Tells whether a stored episode was played as a benchmark would play it now."""

import contextlib
import importlib.util
from pathlib import Path

from grpo_api import VERSION
from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks.protocols import decisive_settings
from grpo_trainer.benchmarks.subject import Setup
from grpo_trainer.core.digests import digest


def _source_digest(importable: str) -> str | None:
    """Gives a digest of the file that `module:attribute` is in, if there is one."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        found = importlib.util.find_spec(importable.partition(":")[0])
        if found and found.origin:
            return digest(Path(found.origin).read_bytes().hex())
    return None


def play_digest(benchmark: Benchmark, setup: Setup, spec: GRPORunSpec | None) -> str:
    """Gives a digest of all that decides an episode, but for its task and its seed.

    Unlike a completion, a stored episode holds its rewards. So the code that gave them counts too.
    """
    of_run: Json = {}
    if benchmark.environment:
        importables = [game.factory for game in benchmark.environment.mix]
    else:
        assert spec, "only a run has a workflow"
        importables = (
            [spec.workflow.function] if spec.workflow else [tool.function for tool in spec.all_tools]
        )
        importables += [reward.function for reward in spec.rewards]
        if taskset := spec.for_benchmark(benchmark).taskset:  # it is found only if a ConfigMap has it
            importables.append(taskset.id.replace("-", "_"))
        stored = without_literal_secrets(spec.to_json())
        of_run = {name: stored.get(name) for name in ("workflow", "rewards", "dataset")}
        of_run |= {name: stored[name] for name in ("tools", "toolUse") if spec.tools}
    limits = (spec.episodes.timeout_seconds, spec.episodes.tries) if spec else None
    sources = [_source_digest(importable) for importable in importables if importable]
    return digest(
        VERSION,
        setup.draws,
        setup.tokenizer.chat_template,
        decisive_settings(benchmark),
        of_run,
        limits,
        sources,
    )
