"""Completions that are graded as they end get the grades that they would get with their batch."""

from rewards.harness import ADD, SUMS, fenced, make_grader, sample, service, tagged
from support.local import eventually

REWARDS = ["binary_code", "accuracy", "code_format"]
SAMPLES = [
    sample(tagged(f"{fenced(f'{code}  # {n}')} \\boxed{{{n}}}"), verification_info=SUMS, solution="1")
    for n, code in enumerate([ADD, "print(2)"] * 3)
]
WANTED = [[1 - n % 2, n == 1, 1] for n in range(6)]


def graded(grader, early, samples=SAMPLES):
    return grader.settle(grader.grade(samples, early=early)).values


def test_program_runs_before_its_batch_is_complete_and_only_once(router):
    seen = []
    with (
        service(lambda request: seen.extend(request["programs"]) or router.port) as url,
        make_grader(REWARDS, sandbox_url=url) as grader,
    ):
        early = grader.begin()
        for count, at in enumerate((4, 1), 1):
            early.add(at, SAMPLES[at])
            eventually(lambda count=count: len(seen) == count, pause=0.01)
        assert graded(grader, early) == WANTED
    assert len(seen) == 6


def test_outage_while_generating_costs_nothing_once_the_router_is_back(router):
    is_up = False
    with (
        service(lambda _: router.port if is_up else b"") as url,
        make_grader(REWARDS, sandbox_url=url) as grader,
    ):
        early = grader.begin()
        for at, each in enumerate(SAMPLES):
            early.add(at, each)
        assert early.result() == {}
        is_up = True
        assert graded(grader, early) == WANTED


def test_bad_row_that_is_met_early_costs_only_itself():
    samples = [sample("1", solution="1"), sample("1", solution={"a": 1}), sample("1", solution="1")]
    with make_grader(["accuracy"]) as grader:
        early = grader.begin()
        for at in (0, 1):
            early.add(at, samples[at])
            early.result()
        assert graded(grader, early, samples) == [[1], [None], [1]]
