"""The pytest plug-in in the pod. It prints each outcome, and a failure's details, at once."""

import pytest

from grpo_cli.gpu_check.outcomes import Outcome, State

_DETAIL_CHARS = 20_000


def _tell(node_id: str, state: State, reason: str = "") -> None:
    file, colons, name = node_id.partition("::")
    outcome = Outcome(test=file.rpartition("/")[2] + colons + name, state=state, reason=reason)
    print(outcome.to_line(), flush=True)


def _cause(details: str) -> str:
    """The last line that names an exception. A run that fails is reported with its logs, which end in one."""
    lines = [line.removeprefix("E ").strip() for line in details.splitlines() if line.startswith("E ")]
    named = [line for line in lines if "Error: " in line and "ChildFailedError" not in line]
    return (named[-1:] or lines or details.splitlines() or [""])[0]


def _report(report: pytest.TestReport | pytest.CollectReport) -> None:
    if report.failed:
        print(report.longreprtext[-_DETAIL_CHARS:])
        _tell(report.nodeid, "failed", _cause(report.longreprtext))
    elif report.skipped:
        reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is known to fail"
        _tell(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
    elif report.when == "call":
        _tell(report.nodeid, "passed")


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        _tell(item.nodeid, "not run")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    _report(report)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    _report(report)


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus() -> tuple[str, str, str]:
    """Leaves out pytest's own dots, which would start our lines."""
    return "", "", ""
