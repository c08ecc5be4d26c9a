"""One exchange with the sandbox router, by the protocol in `grpo_api.grading`."""

import asyncio
import io
import random
from collections.abc import Sequence
from dataclasses import dataclass

import aiohttp
from pydantic import ValidationError

from grpo_api.contract import Env
from grpo_api.grading import (
    GRADE_PATH,
    HEARTBEAT_SECONDS,
    Grade,
    GradeReply,
    GradeRequest,
    Program,
    Refusal,
    Suite,
)
from grpo_trainer.core.errors import RewardError

CONNECT_SECONDS = 5
SILENCE_SECONDS = 12 * HEARTBEAT_SECONDS
# Past this, a full queue is reported as the reason why grading waits.
_BUSY_SECONDS = 60
_MAX_RETRY_AFTER_SECONDS = 30


@dataclass(frozen=True)
class Job:
    """A program and the tests to run it on. Jobs that hold the same `suite` object send it once."""

    suite: Suite
    source: bytes


class RouterError(Exception):
    """The request was not graded, and is worth sending again."""


class UnreachableError(RouterError):
    """No connection could be made."""


class BusyError(RouterError):
    """The router works, but its queue stays full."""


class Router:
    """Sessions use its address, its headers and its errors too."""

    def __init__(self, url: str, token: str | None) -> None:
        # open-r1's setting is a bare host:port.
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self.headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def bad_address(self) -> RewardError:
        return RewardError(f"{self.url} is not a sandbox router's address. Give http://HOST:PORT.")

    def bad_token(self) -> RewardError:
        return RewardError(
            f"the sandbox router at {self.url} refused the token. "
            f"{Env.SANDBOX_TOKEN} must be the router's own."
        )

    async def grade(self, jobs: Sequence[Job]) -> list[Grade]:
        """A grade for each job. Waits while the queue is full, which is back-pressure and not an outage."""
        body = _request(jobs).model_dump_json().encode()
        clock = asyncio.get_running_loop().time
        deadline = clock() + _BUSY_SECONDS
        while True:
            status, retry_after, reply = await self._post(body)
            if status != 429:
                break
            if clock() > deadline:
                raise BusyError("its queue is full; give it more replicas or CPUs")
            # Ranks that were refused together must not come back together.
            await asyncio.sleep(retry_after * random.Random().uniform(1, 1.5))
        if status == 200:
            return _grades(reply, jobs)
        if status == 401:
            raise self.bad_token()
        if status in (400, 415):
            raise RewardError(
                f"the sandbox router at {self.url} refused a request: {_refusal(reply)}. "
                "Check that it is of the same version as the trainer."
            )
        await asyncio.sleep(retry_after if status == 503 else 0)
        raise RouterError(f"it answered {status} ({_refusal(reply)})")

    async def _post(self, body: bytes) -> tuple[int, float, bytes]:
        # A connection of its own for each request: a Service chooses the replica when one is opened.
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS)
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, headers=self.headers) as session,
                asyncio.timeout(SILENCE_SECONDS + len(body) / 1e6) as upload,
                session.post(self.url + GRADE_PATH, data=_payload(body)) as response,
            ):
                upload.reschedule(None)
                return response.status, _seconds(response.headers.get("Retry-After")), await response.read()
        except (aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError):
            raise self.bad_address() from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise UnreachableError(f"no connection could be made ({error})") from error
        except (aiohttp.ClientError, OSError) as error:
            raise RouterError(f"the connection was lost ({str(error) or 'no answer in time'})") from error


def _payload(body: bytes) -> aiohttp.Payload:
    """Streamed, so that a large body does not hold up the loop."""
    return aiohttp.BytesIOPayload(io.BytesIO(body), content_type="application/json")


def _request(jobs: Sequence[Job]) -> GradeRequest:
    suites = {id(job.suite): job.suite for job in jobs}
    order = list(suites)
    return GradeRequest(
        suites=list(suites.values()),
        programs=[Program(source=job.source, suite=order.index(id(job.suite))) for job in jobs],
    )


def _grades(reply: bytes, jobs: Sequence[Job]) -> list[Grade]:
    try:
        grades = GradeReply.model_validate_json(reply).grades
    except ValidationError:
        raise RouterError("its reply was cut short, or is not a list of grades") from None
    if len(grades) != len(jobs) or any(
        not grade.failure and len(grade.results) != len(job.suite.tests)
        for grade, job in zip(grades, jobs, strict=True)
    ):
        raise RouterError("its reply does not match the request")
    return grades


def _refusal(reply: bytes) -> str:
    try:
        return Refusal.model_validate_json(reply).message.rstrip(".")
    except ValidationError:
        return " ".join(reply[:200].decode(errors="replace").split())


def _seconds(header: str | None) -> float:
    try:
        return max(0.05, min(_MAX_RETRY_AFTER_SECONDS, float(header or 1)))
    except ValueError:
        return 1.0
