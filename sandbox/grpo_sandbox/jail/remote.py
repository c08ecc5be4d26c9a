"""Serves jobs from inside a remote notebook kernel, and encodes them for the way there and back."""

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any

from . import linux, probe, usage
from .job import CannotIsolateError, JailError, Job, Outcome
from .warden import Isolation, Warden

_BEGIN, _END = "<grpo>", "</grpo>"

_warden = Warden(Isolation(needs_landlock=False))


def pack(value: object) -> str:
    """JSON with bytes, compressed, in characters that need no quoting in source code or in a stream."""
    text = json.dumps(value, default=lambda data: {"bytes": base64.b64encode(data).decode()})
    return base64.b64encode(zlib.compress(text.encode(), 1)).decode()


def unpack(text: str) -> Any:
    def revive(value: dict[str, Any]) -> Any:
        return base64.b64decode(value["bytes"]) if "bytes" in value else value

    return json.loads(zlib.decompress(base64.b64decode(text)), object_hook=revive)


def reply(**fields: object) -> None:
    print(_BEGIN + pack(fields) + _END, flush=True)


def read_reply(stdout: str) -> Any:
    """The value that a call below printed. Raises what it raised, or `JailError` if it was cut short."""
    text, end, _ = stdout.partition(_BEGIN)[2].partition(_END)
    if not end:
        raise JailError("the sandbox sent an empty or incomplete stream")
    fields = unpack(text)
    if "error" in fields:
        raise (CannotIsolateError if fields["lasting"] else JailError)(fields["error"])
    return fields["value"]


def start() -> None:
    """Prints the Landlock ABI in use, and the machine's memory in bytes."""
    try:
        linux.hide_memory()
        probe.verify(_warden)
    except CannotIsolateError as error:
        reply(error=str(error), lasting=True)
    else:
        reply(value=(_warden.landlock_abi, usage.machine_memory()))


def run(packed_jobs: str) -> None:
    """Prints the outcomes."""
    try:
        outcomes: Sequence[Outcome] = _warden.run([Job(*fields) for fields in unpack(packed_jobs)])
    except JailError as error:
        reply(error=str(error), lasting=False)
    else:
        reply(value=outcomes)
