"""Describes what a user's function raised."""

import sysconfig
import traceback
from pathlib import Path

from grpo_api.redaction import redacted
from grpo_trainer.hub.refusals import refusal_in
from grpo_trainer.rewards.custom.outages import is_network_outage
from grpo_trainer.rewards.custom.protocol import Failure

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_MAX_SUMMARY_CHARS, _MAX_TRACEBACK_CHARS = 500, 4000


def _is_shown(frame: traceback.FrameSummary) -> bool:
    is_ours = Path(frame.filename).parent == Path(__file__).parent
    is_importing = frame.filename.startswith("<frozen") or frame.name in ("resolve_name", "import_module")
    return not is_ours and not is_importing


def location_in(frames: list[traceback.FrameSummary]) -> str:
    """Names the innermost line of the user's own, or else of a library, for the end of a message."""
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
    return f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""


def failure_of(error: BaseException, verb: str = "raised") -> Failure:
    """Describes an exception, with the innermost line of the user's own code, or else of a library."""
    described = traceback.TracebackException.from_exception(error)
    described.stack[:] = frames = list(filter(_is_shown, described.stack))
    where = location_in(frames)
    summary = f"{verb} {type(error).__name__}: {redacted(str(described)):.{_MAX_SUMMARY_CHARS}}{where}"
    text = redacted("".join(described.format())).rstrip()[-_MAX_TRACEBACK_CHARS:]
    return Failure("outage" if is_network_outage(error, refusal_in) else "error", summary, text)
