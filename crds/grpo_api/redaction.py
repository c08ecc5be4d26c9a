"""Hides secrets in text that others get to read: messages, logs, traces and cards.

Redact before cutting a text short, since a part of a secret is no longer recognised.
"""

import functools
import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import quote, quote_plus

from pydantic import AfterValidator

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.credentials import HIDDEN, is_dummy, is_secret, without_secret_shapes
from grpo_api.literal_secrets import literal_secrets, variables_from_secrets


def _spellings(values: Iterable[str]) -> tuple[str, ...]:
    """Lists each secret as it is, and as a URL, `repr` or JSON has it.

    The longest comes first, as it may hold another.
    """
    found = set()
    for value in map(str.strip, values):  # a Secret made with `echo` ends in a line break
        if not is_dummy(value):
            data = value.encode(errors="replace")
            found |= {value, quote(data), quote_plus(data), repr(value)[1:-1], json.dumps(value)[1:-1]}
    return tuple(sorted(found, key=len, reverse=True))


def secrets_of(spec: Json) -> tuple[str, ...]:
    """Lists the secrets that are written into the spec."""
    return _spellings(secret.value for secret in literal_secrets(spec))


@functools.lru_cache(maxsize=1)
def _secrets_among(variables: tuple[tuple[str, str], ...]) -> tuple[str, ...]:
    try:
        spec = json.loads(Path(dict(variables)[Env.RUN_FILE]).read_bytes())["spec"]
    except (KeyError, OSError, ValueError):  # this is no process of a run
        spec = {}
    from_secrets = set(variables_from_secrets(spec))
    values = [value for name, value in variables if name in from_secrets or is_secret(name, value)]
    return _spellings([*values, *(secret.value for secret in literal_secrets(spec))])


def known_secrets() -> tuple[str, ...]:
    """Lists the secrets in this process's spec and in its variables, which users' code may add to."""
    return _secrets_among(tuple(os.environ.items()))


def without_values(value: Any, secrets: Collection[str]) -> Any:
    """A text, or JSON, with exactly these secrets hidden. It suits users' and models' own text."""
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, HIDDEN)
    elif isinstance(value, dict):
        return {key: without_values(item, secrets) for key, item in value.items()}
    elif isinstance(value, list):
        return [without_values(item, secrets) for item in value]
    return value


def redacted(text: str) -> str:
    """Hides this process's secrets, and whatever has the shape of one. The text never gets longer."""
    return without_secret_shapes(without_values(text, known_secrets()))


Redacted = AfterValidator(redacted)
"""For the fields of documents that hold messages, so that none is made or read with a secret in it."""


def redact_stream(stream: TextIO) -> None:
    """Redacts all that Python writes to the stream from now on: prints, logs, warnings and tracebacks."""
    write = stream.write

    def write_redacted(text: str) -> int:
        write(redacted(text) if isinstance(text, str) else text)
        return len(text)

    # On the object itself, which handlers of logs may hold already.
    stream.write = write_redacted  # type: ignore[method-assign]
