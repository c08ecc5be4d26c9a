"""The E2B provider, with the real SDK, against a stand-in on loopback."""

import contextlib
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from grpo_api.grading import Harness, Limits
from grpo_sandbox.jail import remote
from support.e2b_standin import API_KEY, e2b_standin
from support.router import refusal, request_for, running_router, suite, verdicts, wait_until

# Each router of these tests takes seconds to import the SDK, so one worker runs them all.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("e2b")]

FLAGS = ("--provider", "E2B", "--e2b-creations-per-second", "50")


@contextlib.contextmanager
def routed(e2b, *flags):
    """Every test that uses this also shows that no sandbox is left behind."""
    with running_router(*FLAGS, *flags, **e2b.variables) as router:
        yield router
    assert (router.process.returncode, e2b.alive) == (0, {})


@pytest.fixture
def e2b():
    with e2b_standin() as server:
        yield server


@pytest.fixture(scope="module")
def single():
    with (
        e2b_standin() as e2b,
        routed(e2b, "--e2b-max-concurrent", "1", "--e2b-request-seconds", "3") as router,
    ):
        yield e2b, router
        assert e2b.most_alive == 1


def test_a_sandbox_is_reused_keeps_nothing_and_never_sees_answers_or_the_key(single):
    e2b, router = single
    source = "import os\nprint(os.listdir(), input()[::-1])\nopen('left', 'w')"
    router.grade(suite(), "")
    created, cells = len(e2b.creations), len(e2b.cells)
    grade = router.grade(suite(("terces", "[] secret"), ("ba", "[] ab"), ("x", "y")), source)
    assert verdicts(grade) == ["Passed", "Passed", "WrongAnswer"]
    assert len(e2b.creations) == created
    sent = repr([remote.unpack(re.search("'(.*)'", cell)[1]) for cell in e2b.cells[cells:]])
    assert ("terces" in sent, "secret" in sent, API_KEY in sent) == (True, False, False)
    settings = e2b.creations[0][1]
    assert (settings["allow_internet_access"], settings["timeout"]) == (False, 900)
    assert settings["network"] == {"allowPublicTraffic": False}
    assert API_KEY not in repr(settings)


def test_a_program_with_a_pool_passes_assertions(single):
    _, router = single
    source = "import multiprocessing\ndef sizes(items): return multiprocessing.Pool(2).map(abs, items)"
    tests = [("assert sizes([-1, 2]) == [1, 2]", ""), ("assert sizes([-1]) == [-1]", "")]
    harness = Harness(runner="Statements", names=["sizes"])
    assert verdicts(router.grade(suite(*tests, harness=harness), source)) == ["Passed", "WrongAnswer"]


def test_memory_that_the_template_lacks_is_not_the_programs_fault(single):
    e2b, router = single
    source = "data = b'x' * (160 << 20)"
    assert verdicts(router.grade(suite(limits=Limits(memory_mib=64)), source)) == ["MemoryLimit"]
    created = len(e2b.creations)
    failure = router.grade(suite(), source).failure
    assert (failure.reason, "only 128" in failure.message) == ("BadSuite", True)
    assert len(e2b.creations) == created


@pytest.mark.parametrize("fault", [429, 502, "empty", "cut"])
def test_a_failed_call_is_retried_in_a_new_sandbox(single, fault):
    e2b, router = single
    router.grade(suite(), f"'before {fault}'")
    used = set(e2b.alive)
    e2b.faults["execute"].append(fault)
    assert router.grade(suite(), f"'after {fault}'").passed
    assert not used & set(e2b.alive)


@pytest.mark.parametrize("fault", [429, "empty"])
def test_a_lasting_failure_is_an_outage_and_unready_until_it_ends(single, fault):
    e2b, router = single
    e2b.faults["execute"] += [fault] * 100
    grade = router.grade(suite(), f"'outage {fault}'")
    assert (grade.failure.reason, grade.score) == ("Outage", None)
    assert router.get("/readyz").status_code == 503
    e2b.faults.clear()
    wait_until(lambda: router.grade(suite(), f"'outage {fault}'").passed)
    assert router.get("/readyz").status_code == 200


@pytest.mark.parametrize("fault", ["lost", "slow"])
def test_a_sandbox_whose_id_never_arrived_is_found_and_killed(single, fault):
    e2b, router = single
    router.grade(suite(), f"'before {fault}'")
    e2b.faults.update(execute=[502], create=[fault])
    assert router.grade(suite(), f"'stray {fault}'").failure.reason == "Outage"
    wait_until(lambda: not e2b.alive)


def test_a_sandbox_keeps_its_place_until_a_kill_succeeds(single):
    e2b, router = single
    router.grade(suite(), "'before the kill'")
    e2b.faults.update(execute=[502], kill=[500])
    wait_until(lambda: router.grade(suite(), "'after the kill'").passed)
    assert (e2b.faults["kill"], e2b.most_alive) == ([], 1)


def test_a_replica_keeps_to_its_share_of_the_account_and_gives_back_idle_sandboxes(e2b):
    share = ("--replicas", "2", "--e2b-max-concurrent", "7", "--e2b-creations-per-second", "8")
    with routed(e2b, *share, "--e2b-idle-seconds", "0.3") as router:
        sources = [f"import time; time.sleep(0.3)  # {n}" for n in range(10)]
        sent = time.monotonic()
        assert all(grade.passed for grade in router.send(request_for(suite(), *sources)))
        # Only a lower bound, which a slow machine cannot break: this replica may create four a second.
        later = [when - sent for when, _ in e2b.creations if when > sent]
        assert all(seconds >= number / 4 for number, seconds in enumerate(later))
        wait_until(lambda: not e2b.alive)
        assert e2b.most_alive == 3


@pytest.mark.acceptance
def test_a_sandbox_is_replaced_before_its_kernel_fills_with_old_cells(e2b):
    noise = random.Random(0).randbytes(8 << 20).hex()  # compressed, a cell of some 14 MiB
    with routed(e2b, "--e2b-max-concurrent", "1") as router:
        created = []
        for number in range(7):
            assert router.grade(suite((noise, "")), f"'{number}'").passed
            created.append(len(e2b.creations))
    assert (created[:3], created[-1]) == ([1, 1, 1], 2)


def test_it_starts_unready_while_rate_limited_and_recovers_by_itself(e2b):
    e2b.faults["create"].append(429)
    with routed(e2b) as router:
        reply = router.get("/readyz")
        assert (reply.status_code, "RateLimit" in reply.text) == (503, True)
        wait_until(lambda: router.get("/readyz").status_code == 200)
        assert len(e2b.creations) == 2
        assert router.metric("e2b_calls_total", call="create", result="RateLimited") == 1


def test_stopping_kills_sandboxes_that_are_busy_or_still_being_created(e2b):
    with ThreadPoolExecutor() as pool, routed(e2b, "--drain-seconds", "0.05") as router:
        e2b.faults["create"].append("slow")
        sources = [f"import time; time.sleep(20)  # {n}" for n in range(2)]
        work = pool.submit(router.send, request_for(suite(), *sources))
        wait_until(lambda: len(e2b.alive) == 2)
        router.process.terminate()
        assert work.exception()
        e2b.release.set()
        router.process.wait(30)


def test_a_wrong_key_stops_the_router(e2b):
    assert "Authentication" in refusal(*FLAGS, **{**e2b.variables, "E2B_API_KEY": "e2b_wrong"})


def test_an_unknown_template_stops_the_router(e2b):
    assert "template 'typo'" in refusal(*FLAGS, "--e2b-template", "typo", **e2b.variables)


def test_a_flag_of_the_other_provider_is_refused(e2b):
    assert "--workers is for the provider Builtin" in refusal(*FLAGS, "--workers=3", **e2b.variables)
    assert "--replicas is for the provider E2B" in refusal("--replicas", "1")


def test_an_abbreviated_flag_is_refused_since_a_later_one_could_change_its_meaning():
    assert "unrecognized arguments: --work" in refusal("--work", "1")


def test_impossible_settings_stop_the_router(e2b):
    assert "E2B_API_KEY" in refusal(*FLAGS, **{**e2b.variables, "E2B_API_KEY": ""})
    assert "fewer replicas" in refusal(
        *FLAGS, "--replicas", "3", "--e2b-max-concurrent", "2", **e2b.variables
    )
