"""Changes to a spec by field path, for `--set` and for sweeps."""

import copy
import re
from typing import Any

from grpo_api.base import Json


class NoSuchPlace(Exception):
    def __str__(self) -> str:
        return "the spec has no such place. Lists count from 0"


def parts_of(path: str) -> list[str]:
    """Splits a path, written as `rewards.0.weight`, `rewards[0].weight` or `spec.rewards.0.weight`."""
    return re.sub(r"\[(\d+)\]", r".\1", path).removeprefix("spec.").split(".")


def assign(spec: Json, path: str, value: Any) -> None:
    """Sets the value at a path, in place. None unsets a field, or removes the item of a list."""
    *parents, last = parts_of(path)
    node: Any = spec
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                if value is None:
                    return
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        key: Any = int(last) if isinstance(node, list) else last
        node[key] = copy.deepcopy(value)
        if value is None:
            del node[key]
    except (IndexError, TypeError, ValueError):
        raise NoSuchPlace from None
