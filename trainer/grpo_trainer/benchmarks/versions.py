"""The versions of what a score depends on, which are stored with it."""

import contextlib
import importlib.metadata
import platform

from grpo_api import VERSION

_LIBRARIES = ("torch", "transformers", "tokenizers", "vllm", "math-verify", "sympy")


def versions() -> dict[str, str]:
    found = {"grpo-operator": VERSION, "python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found
