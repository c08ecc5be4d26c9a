"""What checks say, and how it is put in order and into words."""

import socket
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, get_args

import httpx
from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

from grpo_api.errors import Outage
from grpo_api.preflight import MAX_CHECK_CHARS, Check, CheckName
from grpo_api.redaction import redacted
from grpo_trainer.core.errors import RunFailure, SandboxUnavailable
from grpo_trainer.hub.refusals import refusal_in
from grpo_trainer.runtime.failures import describe

Level = Literal["Passed", "Warning", "Error"]
GIB = 2**30

_GRAVEST_FIRST = ("Error", "Warning", "Passed")
_TRANSIENT_REASONS = ("Outage", "Crashed", "DiskFull")
_OUTAGES = (Outage, SandboxUnavailable, ConnectionError, TimeoutError, socket.gaierror, httpx.TransportError)
_OFFLINE = (LocalEntryNotFoundError, OfflineModeIsEnabled)


def _fitted(message: str) -> str:
    text = " ".join(redacted(message).encode(errors="replace").decode().split())
    if len(text) > MAX_CHECK_CHARS:  # the start has the cause, and the end has the fix
        half = MAX_CHECK_CHARS // 2 - 3
        text = f"{text[:half]} ... {text[-half:]}"
    return text


def verdict(name: CheckName, level: Level, reason: str, message: str) -> Check:
    return Check(name=name, level=level, reason=reason, message=_fitted(message))


def reworded(check: Check, message: str) -> Check:
    return check.model_copy(update={"message": _fitted(message)})


def passed(name: CheckName, message: str) -> Check:
    return verdict(name, "Passed", "Passed", message)


def warning(name: CheckName, reason: str, message: str) -> Check:
    return verdict(name, "Warning", reason, message)


def error(name: CheckName, reason: str, message: str) -> Check:
    return verdict(name, "Error", reason, message)


def is_outage(raised: BaseException | None) -> bool:
    if raised is None or isinstance(raised, RunFailure) or refusal_in(raised):
        return False
    if isinstance(raised, httpx.HTTPError) and hasattr(raised, "response"):
        return bool(raised.response.status_code == 429 or raised.response.status_code >= 500)
    return isinstance(raised, _OUTAGES + _OFFLINE) or is_outage(raised.__cause__ or raised.__context__)


def failed(name: CheckName, raised: Exception) -> Check:
    """Turns an exception into an error, under the reason that the trainer would give."""
    if is_outage(raised):
        cause = (raised.__cause__ or raised) if isinstance(raised, _OFFLINE) else raised
        return error(name, "Outage", f"A service that this check needs is down: {cause}")
    failure = describe(raised, 0)
    if failure.reason != "Crashed":
        return error(name, failure.reason, failure.message)
    traceback.print_exception(raised)
    fix = f"Its log has the traceback. To go on without it, add {name} to spec.preflight.warnOnly."
    return error(name, "Crashed", f"The check broke off with {type(raised).__name__}: {raised}. {fix}")


@contextmanager
def noting(name: CheckName, found: list[Check]) -> Iterator[None]:
    """What the block raises becomes a verdict, so that the checks which do not depend on it still run."""
    try:
        yield
    except Exception as raised:
        found.append(failed(name, raised))


def is_transient(check: Check) -> bool:
    """Whether another try could end otherwise."""
    return check.reason in _TRANSIENT_REASONS


def settle(checks: Iterable[Check], warn_only: Sequence[str] | None) -> list[Check]:
    """Turns the errors of `warn_only` checks into warnings, drops repeats, and puts the gravest first."""
    eased = (
        check.model_copy(update={"level": "Warning"})
        if check.level == "Error" and check.name in (warn_only or ())
        else check
        for check in checks
    )
    return sorted(dict.fromkeys(eased), key=_severity)


def _severity(check: Check) -> tuple[int, bool, int]:
    return _GRAVEST_FIRST.index(check.level), is_transient(check), get_args(CheckName).index(check.name)


def line(check: Check) -> str:
    """Formats a check as one line of the report."""
    reason = "" if check.level == "Passed" else f"{check.reason}: "
    return f"{check.level:<8} {check.name:<12} {reason}{check.message}"


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB / 10 else f"{count / 2**20:,.1f} MiB"


def share(part: int, whole: int) -> str:
    return f"{part:,} of {whole:,} ({part / max(whole, 1):.1%})"
