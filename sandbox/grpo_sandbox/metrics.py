"""The router's Prometheus metrics."""

from typing import get_args

from prometheus_client import Counter, Gauge, Histogram

from grpo_api.grading import Verdict
from grpo_api.sessions import Reason

_SECONDS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 5, 15, 60, 300)

REQUESTS = Counter("grpo_sandbox_requests", "Requests, by route and HTTP status.", ["route", "status"])
PROGRAMS = Counter(
    "grpo_sandbox_programs", "Programs whose grade was not reused, by how they ended.", ["result"]
)
TESTS = Counter("grpo_sandbox_tests", "Tests of those programs, by verdict.", ["verdict"])
REUSED = Counter("grpo_sandbox_reused_grades", "Programs answered with the grade of identical work.")
RETRIES = Counter("grpo_sandbox_retries", "Jobs that were run again after the provider failed.")
CPU_SECONDS = Counter("grpo_sandbox_test_cpu_seconds", "CPU time that programs used in tests.")
QUEUED = Gauge("grpo_sandbox_queued_programs", "Programs that wait for a worker.")
REQUEST_BYTES = Gauge("grpo_sandbox_request_bytes", "Size of the requests in progress.")
BUSY = Gauge("grpo_sandbox_busy_workers", "Programs that are being run.")
WORKERS = Gauge("grpo_sandbox_workers", "Programs that can run at once.")
LANDLOCK_ABI = Gauge("grpo_sandbox_landlock_abi", "The Landlock ABI around programs; 0 without Landlock.")
QUEUE_SECONDS = Histogram("grpo_sandbox_queue_seconds", "A program's wait for a worker.", buckets=_SECONDS)
RUN_SECONDS = Histogram("grpo_sandbox_run_seconds", "A program's time on a worker.", buckets=_SECONDS)
E2B_SANDBOXES = Gauge("grpo_sandbox_e2b_sandboxes", "E2B sandboxes that this replica holds.")
E2B_CALLS = Counter("grpo_sandbox_e2b_calls", "Calls to E2B, by kind and result.", ["call", "result"])
SESSIONS = Gauge("grpo_sandbox_sessions", "Sessions that are open or opening.")
SESSION_SLOTS = Gauge("grpo_sandbox_session_slots", "Sessions that can be open at once.")
QUEUED_SESSIONS = Gauge("grpo_sandbox_queued_sessions", "Clients that wait here for a slot.")
SESSION_PODS = Gauge("grpo_sandbox_session_pods", "Pods that this replica has ordered.", ["stage"])
SESSIONS_ENDED = Counter("grpo_sandbox_sessions_ended", "Sessions that ended or were refused.", ["reason"])
SESSION_CALLS = Counter(
    "grpo_sandbox_session_calls", "Calls, by kind and by the limit that stopped them.", ["kind", "exceeded"]
)
SESSION_OPEN_SECONDS = Histogram("grpo_sandbox_session_open_seconds", "The time to open.", buckets=_SECONDS)
SESSION_CALL_SECONDS = Histogram("grpo_sandbox_session_call_seconds", "A call's time.", buckets=_SECONDS)

# A series that is born with its first event hides that event from `increase()`.
for _result in ("Passed", "Failed", "Outage", "BadSuite"):
    PROGRAMS.labels(_result)
for _reason in ("Closed", *get_args(Reason)):
    SESSIONS_ENDED.labels(_reason)
TESTS_BY_VERDICT = {verdict: TESTS.labels(verdict.value) for verdict in Verdict}
