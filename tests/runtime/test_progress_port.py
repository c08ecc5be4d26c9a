"""Who may write to rank 0's progress port."""

import contextlib
import http.client
import stat

import pytest

from grpo_api.reports import PROGRESS_PATH, PULSE_PATH
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.progress_server import serve
from grpo_trainer.runtime.progress_token import ensure_token, read_token


def is_heard(token, header):
    """Whether a rank that waits is then in the report, which must stay open to the operator."""
    first, second = Reporter(1, 0), Reporter(1, 1)
    second.waiting("the router is down")
    with serve(first, ("127.0.0.1", 0), 2, token) as server, contextlib.ExitStack() as stack:
        stack.callback(server.shutdown)
        connection = stack.enter_context(
            contextlib.closing(http.client.HTTPConnection(*server.server_address))
        )
        headers = {} if header is None else {"Authorization": header}
        connection.request("POST", PULSE_PATH, second.pulse().model_dump_json(), headers)
        status = connection.getresponse().status
        connection.request("GET", PROGRESS_PATH)
        report = connection.getresponse().read().decode()
    assert (status, "the router is down" in report) in ((200, True), (401, False))
    return status == 200


@pytest.mark.parametrize(
    ("token", "header", "expected"),
    [
        ("secret", "Bearer secret", True),
        ("secret", None, False),
        ("secret", "Bearer secrét", False),
        (None, "Bearer None", False),
    ],
)
def test_only_a_pulse_with_the_runs_token_is_heard(token, header, expected):
    assert is_heard(token, header) == expected


def test_each_run_has_its_own_token_in_a_private_file(tmp_path):
    assert read_token(tmp_path / "a") is None
    token = ensure_token(tmp_path / "a")
    assert read_token(tmp_path / "a") == ensure_token(tmp_path / "a") == token != ensure_token(tmp_path / "b")
    (file,) = (tmp_path / "a").iterdir()
    assert (stat.S_IMODE(file.stat().st_mode), len(token) >= 32) == (0o600, True)
