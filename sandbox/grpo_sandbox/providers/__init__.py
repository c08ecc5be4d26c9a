"""Where jobs run."""

from collections.abc import Sequence
from typing import Protocol

from grpo_sandbox.jail.job import Job, Outcome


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
    if not landlock_abi and any(job.pipes or (job.collect and job.kind != "compiler") for job in jobs):
        raise BadSuiteError("file input and output, and managers, need Landlock, which this sandbox lacks")
