"""Signs of life in work that can take hours."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")
_EVERY_SECONDS = 30


def logged(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Passes the items on, and now and then logs how many have come."""
    last = time.monotonic()
    for count, item in enumerate(items, 1):
        if count == total or time.monotonic() - last >= _EVERY_SECONDS:
            logger.info("%d of %d %s.", count, total, what)
            last = time.monotonic()
        yield item
