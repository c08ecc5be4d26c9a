"""Keeps secrets out of a container's log."""

import sys

from grpo_api.redaction import redact_stream


def redact_output() -> None:
    """Every process that may meet a secret calls this first."""
    for stream in (sys.stdout, sys.stderr):
        redact_stream(stream)
