"""Runs the test functions of a file with pytest, in one session. The file is never on disk."""

import contextlib
import importlib
import inspect
import io
import itertools
import os
import sys
from collections import defaultdict
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from .tester import FILE_NAME, Tester

# The program can write to the folder, so nothing is read from it: no settings, plugin or conftest.py.
_OPTIONS = (
    *("-c", os.devnull, "--rootdir=.", "--noconftest", "--basetemp=tmp", "--capture=sys", "--assert=plain"),
    *("--tb=no", "--quiet"),
)
_UNUSED_PLUGINS = (
    *("cacheprovider", "stepwise", "faulthandler", "doctest", "junitxml", "pastebin"),
    *("setuponly", "setupplan", "unraisableexception", "threadexception"),
)

# pytest imports these as a session starts. Here the zygote does it, once for all sessions.
for _name in ("pdb", "unittest.mock", "_pytest.helpconfig", "_pytest.skipping", "_pytest.unittest"):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)


class Session:
    """A pytest plugin. A function passes if it ran and passed with each of its sets of parameters."""

    def __init__(self, tester: Tester) -> None:
        self._tester = tester
        self._items: dict[str, list[pytest.Item]] = defaultdict(list)
        self._errors: list[BaseException | None] = []
        self._skipped = False
        self._passed = False

    def run(self) -> None:
        os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        complaints = sys.stderr = io.StringIO()
        # The logging plugin opens a file to write, which fails without Landlock.
        unused = _UNUSED_PLUGINS if b"caplog" in self._tester.source else (*_UNUSED_PLUGINS, "logging")
        status = pytest.main([*_OPTIONS, *(f"-pno:{name}" for name in unused)], [self])
        self._tester.end(f"pytest ended with {status!r}. {complaints.getvalue()}")

    @pytest.fixture
    def capfd(self, capsys: Any) -> Any:
        """What the program prints arrives through `sys.stdout`."""
        return capsys

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        self._tester.start()
        module = self._tester.module

        class File(pytest.Module):
            def _getobj(self) -> Any:
                return module

        file = File.from_parent(session, path=Path(FILE_NAME).absolute(), nodeid=FILE_NAME)
        for item in session.genitems(file):
            if not _is_left_out(item):
                self._items[item.nodeid.partition("::")[2].partition("[")[0]].append(item)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        names = [test.decode() for test in self._tester.plan.tests]
        items = [item for name in names for item in self._items[name]]
        following = dict(itertools.pairwise(items))
        for name in names:
            self._errors, self._skipped, self._passed = [], False, False
            for item in self._items[name]:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following.get(item))
            if self._errors or (self._skipped and name not in self._tester.plan.may_skip):
                self._tester.fail(name, next(filter(None, self._errors), None))
            elif self._passed:
                self._tester.report("Passed")
            elif self._skipped:
                self._tester.report("Excluded")
            else:
                self._tester.fail(name, None)
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if report.failed:
            self._errors.append(call.excinfo.value if call.excinfo else None)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._errors.append(None)
        self._skipped |= report.skipped
        self._passed |= report.passed and report.when == "call"

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Runs `async def` tests, for which pytest itself needs a plugin."""
        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        import asyncio

        wanted = inspect.signature(pyfuncitem.obj).parameters
        asyncio.run(
            pyfuncitem.obj(**{name: value for name, value in pyfuncitem.funcargs.items() if name in wanted})
        )
        return True


def _is_left_out(item: pytest.Item) -> bool:
    """Whether these are parameters that the file marks as skipped or as expected to fail."""
    marks = item.callspec.marks if isinstance(item, pytest.Function) and hasattr(item, "callspec") else ()
    return any(
        mark.name in ("skip", "xfail") or (mark.name == "skipif" and mark.args[:1] == (True,))
        for mark in marks
    )
