"""The entry point of the tests' process. It runs them as plain statements, or with pytest."""

import importlib.machinery
import os
import random
import sys
from pathlib import Path
from typing import Any, NoReturn

from .tester import Plan, Tester, explain

# Tests may patch it.
_exit = os._exit

_RECURSION_LIMIT = 50_000


def _import_nothing_from(folder: Path) -> None:
    """The program can write modules there, and tests often put their own folder on `sys.path`."""

    def find_nothing(path: str) -> importlib.machinery.FileFinder:
        if not Path(path).resolve().is_relative_to(folder):
            raise ImportError(path)
        return importlib.machinery.FileFinder(path)

    sys.path_hooks.insert(0, find_nothing)


def main(fields: dict[str, Any]) -> NoReturn:
    _import_nothing_from(Path.cwd())
    random.seed()
    sys.set_int_max_str_digits(0)
    sys.setrecursionlimit(_RECURSION_LIMIT)
    tester = Tester(Plan(**fields))
    try:
        if tester.plan.runner == "Pytest":
            # Where pytest is missing, this says so.
            importlib.import_module("pytest")
            from .pytest_file import Session

            Session(tester).run()
        else:
            tester.start()
            tester.run_statements()
    except BaseException as error:
        tester.end(explain(error))
    _exit(0)
