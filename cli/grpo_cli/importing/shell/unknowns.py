"""Marks the stretches of a text that only a running script could fill in.

A mark travels through assignments as any text does, so it becomes an error only where its value is needed.
"""

import re

_MARK = re.compile("\0([0-9a-f]+)\0")


def unknown(reason: str) -> str:
    """`reason` gives the cause and the fix. It is encoded so that splitting at blanks keeps it whole."""
    return f"\0{reason.encode(errors='replace').hex()}\0"


def why_unknown(text: str) -> str | None:
    return bytes.fromhex(found[1]).decode() if (found := _MARK.search(text)) else None
