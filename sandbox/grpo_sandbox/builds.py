"""Compiles C++ in the jail, and says why a job failed."""

import hashlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

from grpo_api.grading import Verdict
from grpo_sandbox.jail.job import MIB, Job, Outcome
from grpo_sandbox.providers import BadSuiteError
from grpo_sandbox.sharing import Shared

RunJobs = Callable[[Sequence[Job]], Awaitable[list[Outcome]]]

# The image precompiles <bits/stdc++.h>, which the compiler uses only with the same flags.
FLAGS = ("-std=gnu++17", "-O2", "-pthread", "-DONLINE_JUDGE", "-DEVAL")

VERDICT_OF_EXCESS = {
    "time": Verdict.TIME_LIMIT,
    "memory": Verdict.MEMORY_LIMIT,
    "output": Verdict.OUTPUT_LIMIT,
}

_BINARY = "program.out"
_CACHE_BYTES = 32 * MIB


def compile_job(files: Mapping[str, bytes], sources: Sequence[str]) -> Job:
    return Job(
        "compiler",
        args=["g++", *FLAGS, "-pipe", "-s", "-w", "-fmax-errors=5", "-o", _BINARY, "-x", "c++", *sources],
        files=list(files.items()),
        collect=_BINARY,
        seconds=30,
        file_bytes=64 * MIB,
    )


def explain(outcome: Outcome) -> str:
    """Why a process failed, for people."""
    if outcome.exceeded:
        return f"exceeded its {outcome.exceeded} limit"
    return outcome.stderr[-1000:].decode(errors="replace").strip() or f"exit status {outcome.status}"


class Tools:
    """Checkers and managers, each compiled once for all the programs that need it."""

    def __init__(self, run: RunJobs) -> None:
        self._run = run
        self._built = Shared[Outcome](_CACHE_BYTES, lambda outcome: len(outcome.product or outcome.stderr))

    async def build(self, role: str, source: bytes, files: Mapping[str, bytes]) -> bytes:
        job = compile_job({**files, f"{role}.cpp": source}, [f"{role}.cpp"])

        async def compile_it() -> Outcome:
            return (await self._run([job]))[0]

        outcome = await self._built.get(hashlib.sha256(repr(job.files).encode()).digest(), compile_it)
        if not outcome.succeeded or outcome.product is None:
            raise BadSuiteError(f"the {role} does not compile: {explain(outcome)}")
        return outcome.product
