"""Keeps tokens out of manifests and messages, which end up in repositories and logs."""

import re
from typing import Any

# Not `eos_token` or `max_new_tokens`, which are about text.
_KEY = re.compile(
    r"^token$|(hub|hf|auth|admin|access|api|wandb)_?token$|secret|passw(or)?d|api_?key|access_?key|credential",
    re.IGNORECASE,
)
_VALUE = re.compile(r"\b(hf_|e2b_|ghp_|sk-)[A-Za-z0-9]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")


def is_secret_key(key: str) -> bool:
    return bool(_KEY.search(key))


def holds_secret(value: Any) -> bool:
    if isinstance(value, dict):
        return holds_secret([*value, *value.values()])
    if isinstance(value, list):
        return any(map(holds_secret, value))
    return isinstance(value, str) and bool(_VALUE.search(value))


def without_secret_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secret_keys(item) for key, item in value.items() if not is_secret_key(key)}
    return list(map(without_secret_keys, value)) if isinstance(value, list) else value


def redacted(text: str) -> str:
    return _VALUE.sub("***", text)
