"""Finds the settings in which runs differ. No secret gets past this module."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.redaction import redacted, secrets_of, without_values
from grpo_api.run_spec import RunSpec

NOT_SET = "not set"


def _names(items: Sequence[dict[str, Any]]) -> Sequence[str | int]:
    """By name where they have one, so that a reward added in front does not make all the others differ."""
    names = [str(item.get("alias") or item.get("name") or "") for item in items]
    return names if all(names) and len(set(names)) == len(names) else range(len(items))


def _leaves(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}" if path else key)
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        for name, item in zip(_names(value), value, strict=True):
            yield from _leaves(item, f"{path}[{name}]")
    else:
        yield path, value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _settings(spec: RunSpec) -> dict[str, str]:
    # A run.json that kubectl wrote has its secrets still, and one may be repeated in another field.
    written = spec.to_json()
    hidden = without_values(without_literal_secrets(written), secrets_of(written))
    return {redacted(path): redacted(text) for path, text in _leaves(hidden, "")}


def differences(specs: Sequence[RunSpec | None]) -> dict[str, list[str | None]]:
    """Each run's value of each field that differs, defaults included. A run without a spec has None."""
    each = [_settings(spec) if spec else None for spec in specs]
    known = [settings for settings in each if settings is not None]
    return {
        path: [None if settings is None else settings.get(path, NOT_SET) for settings in each]
        for path in sorted({path for settings in known for path in settings})
        if len({settings.get(path) for settings in known}) > 1
    }
