"""Keeps a spec's literal secrets out of its status. The end of a log may hold what no Python code wrote."""

from collections.abc import Collection
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from grpo_api.base import Json
from grpo_api.redaction import secrets_of, without_values
from grpo_api.status import Status
from grpo_operator.stored_runs import KEPT_SPECS

_MESSAGE_KEYS = ("message", "error", "waiting")


def _hidden(value: Any, secrets: Collection[str]) -> Any:
    if isinstance(value, dict):
        return {
            key: (without_values if key in _MESSAGE_KEYS else _hidden)(item, secrets)
            for key, item in value.items()
        }
    return [_hidden(item, secrets) for item in value] if isinstance(value, list) else value


@lru_cache(KEPT_SPECS)
def _secrets_in(spec: bytes) -> tuple[str, ...]:
    return secrets_of(from_json(spec))


def redacted_status(status: Status, spec: Json) -> Status:
    secrets = _secrets_in(to_json(spec))
    return Status.model_validate(_hidden(status.to_json(), secrets)) if secrets else status
