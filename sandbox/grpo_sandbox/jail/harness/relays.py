"""Passes the program's warnings and log records to the tester, for `pytest.warns`, `caplog` and the like."""

import logging
import warnings
from typing import Any


class Receiver:
    """Stays with the tester, and raises there what the program raised."""

    def warn(self, warning: Warning) -> None:
        warnings.warn(warning, stacklevel=1)

    def log(self, name: str, level: int, message: str, is_enabled: bool) -> None:
        logger = logging.getLogger(name)
        if is_enabled or logger.isEnabledFor(level):
            logger.handle(logger.makeRecord(logger.name, level, "solution.py", 0, message, (), None))


def relay_warnings(receiver: Receiver) -> None:
    def relay(message: Any, *_: object, **__: object) -> None:
        receiver.warn(message)

    warnings.simplefilter("always")
    warnings.showwarning = relay


def relay_logs(receiver: Receiver) -> None:
    """Records of every level are made, since the tests may have lowered a logger's level on their side."""
    handle = logging.Logger.handle

    def relay(logger: logging.Logger, record: logging.LogRecord) -> None:
        is_enabled = record.levelno >= logger.getEffectiveLevel()
        receiver.log(logger.name, record.levelno, record.getMessage(), is_enabled)
        if is_enabled:
            handle(logger, record)

    logging.Logger.isEnabledFor = lambda self, level: True  # type: ignore[method-assign]
    logging.Logger.handle = relay  # type: ignore[assignment]
