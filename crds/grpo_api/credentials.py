"""Keeps tokens out of model cards, imported manifests and messages, which others get to read."""

import re
from typing import Any

# Not `eos_token` or `max_new_tokens`, which are about text.
_KEY = re.compile(
    r"^token$|(hub|hf|auth|admin|access|api|bearer|refresh|session|github|wandb)[-_]?token$|secret"
    r"|passw(or)?d|(api|access|private)[-_]?key|credential|authorization",
    re.IGNORECASE,
)
_VALUE = re.compile(
    r"\b(hf_|e2b_|ghp_|sk-)[A-Za-z0-9]{20,}|\b(sk-(proj|ant)-|github_pat_)[\w-]{20,}"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)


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
