"""Where jobs run."""

from collections.abc import Sequence
from typing import Protocol

from grpo_sandbox.jail.job import MIB, Job, Outcome


class BadSuiteError(Exception):
    """The suite is broken, or asks for what this router cannot give. Trying again will not help."""


class Provider(Protocol):
    workers: int
    """How many calls of `run` may be in progress."""

    async def start(self) -> None:
        """Raises `CannotIsolateError` if this provider can never run a program safely."""

    async def run(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Runs the jobs side by side. Raises `JailError` in an outage, or `BadSuiteError`."""

    async def check(self) -> None:
        """Raises `JailError` unless programs run now."""

    async def close(self) -> None:
        """Ends everything that it started."""


def require_writing(jobs: Sequence[Job], landlock_abi: int) -> None:
    """Refuses jobs that would fail, through no fault of theirs, where programs cannot write."""
    opens_pipes = any(job.pipes and job.kind == "binary" for job in jobs)
    if not landlock_abi and (opens_pipes or any(job.collect and job.kind != "compiler" for job in jobs)):
        raise BadSuiteError("file input and output, and managers, need Landlock, which this sandbox lacks")


def fit(jobs: Sequence[Job], memory_bytes: int) -> Sequence[Job]:
    """Lowers limits that the machine cannot honour, so that the jail ends a job before the kernel does."""
    if sum(job.memory_bytes for job in jobs) <= memory_bytes:
        return jobs
    # What a small job, such as a tester, leaves of its equal share goes to the larger ones.
    share = memory_bytes // len(jobs)
    small = [job.memory_bytes for job in jobs if job.memory_bytes <= share]
    most = (memory_bytes - sum(small)) // (len(jobs) - len(small))
    return [job._replace(memory_bytes=min(job.memory_bytes, most)) for job in jobs]


def require_memory(jobs: Sequence[Job], fitted: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
    """Refuses the outcome of a job that ran into a limit that `fit` had lowered."""
    for job, given, outcome in zip(jobs, fitted, outcomes, strict=True):
        if outcome.exceeded == "memory" and given.memory_bytes < job.memory_bytes:
            raise BadSuiteError(
                f"a program may use {job.memory_bytes // MIB} MiB, but could be given only "
                f"{given.memory_bytes // MIB}: give the router or its E2B template more memory, or lower "
                "the limit"
            )
