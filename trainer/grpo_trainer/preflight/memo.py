"""Remembers what the checks have read."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from grpo_api.base import ApiModel

T = TypeVar("T")


class Memo:
    """Caches results and failures by what they depend on, so that the runs of a sweep share their reading."""

    def __init__(self) -> None:
        self._known: dict[str, Any] = {}

    def of(self, work: Callable[[], T], *inputs: object) -> T:
        # Relative paths mean something else in another folder.
        key = json.dumps([str(Path.cwd()), *inputs], default=ApiModel.to_json)
        if key not in self._known:
            try:
                self._known[key] = work()
            except Exception as failure:
                self._known[key] = failure
        if isinstance(self._known[key], Exception):
            raise self._known[key]
        result: T = self._known[key]
        return result
