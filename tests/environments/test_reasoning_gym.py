"""The tasks of Reasoning Gym, made and graded at a real router."""

import contextlib
import itertools
import json
import os
import subprocess
import sys

import pytest
import yaml

from environments.elsewhere import play
from episodes.players import batches_of, lake_manifest
from grpo_api.environments import Environment, Game
from grpo_api.validation import parse_object
from grpo_operator.resources import sandbox
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.environments.catalogue import opened
from grpo_trainer.environments.reasoning.examiner import Puzzle
from grpo_trainer.environments.reasoning.screening import FORMS, may_be_graded
from grpo_trainer.environments.services import Services
from grpo_trainer.environments.trial import try_out
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight.episodes import check_environment
from grpo_trainer.rewards.samples import GradingContext
from support.local import grpo, status_of, train
from support.router import TOKEN, running_router, wait_until
from support.runs import ROOT, manifest, merged

pytestmark = pytest.mark.xdist_group("reasoning-gym")

# Countdown's target, from the grader's frame. It has no digits, since the grader counts those.
_PEEK = "__import__('sys')._getframe(True + True + True).f_locals['entry']['metadata']['target']"


def context_of(router, **fields):
    return GradingContext(0, router.url, TOKEN, **{"max_wait_seconds": 0} | fields)


@pytest.fixture(scope="module")
def router():
    pytest.importorskip("reasoning_gym", reason="needs `make install-reasoning-gym`")
    with running_router("--workers", "1") as started:
        yield started


@pytest.fixture(scope="module")
def services(router):
    with Services(context_of(router)) as opened_services:
        yield opened_services


def task(name, **options):
    return Game(name="reasoning_gym", id=name, options=options or None)


def entry_of(name, seed=0, **options):
    from reasoning_gym import create_dataset

    return create_dataset(name, seed=seed, size=1, **options)[0]


def spec_of(*games):
    return parse_object(lake_manifest("model", environment={"mix": [g.to_json() for g in games]}), "").spec


@pytest.mark.parametrize(
    ("name", "answer", "is_graded"),
    [
        ("countdown", "(12 - 3.5) * 4 / 2", True),
        ("countdown", _PEEK, False),
        ("countdown", "len('aaaa') # 1 2 3", False),
        ("n_queens", "Q _\n_ Q", True),
        ("n_queens", "valid_solutions[0]", False),
        ("spiral_matrix", "[1, 2, 3]", True),
        ("string_insertion", "oracle_answer", False),
        ("simple_integration", "2.5*x**2 - sqrt(x)*atan(x) + C", True),
        ("simple_integration", "integrate(5*x, x)", False),
        ("polynomial_multiplication", "((x + 1)*(x - 1)). n()", False),
        ("polynomial_multiplication", "\N{FULLWIDTH LATIN SMALL LETTER E}xpand(x)", False),
        ("word_sorting", "any(text)", True),
    ],
)
def test_grader_that_evaluates_text_gets_no_program(name, answer, is_graded):
    assert may_be_graded(name, answer) == is_graded


def test_run_gets_a_router_for_training_or_for_a_benchmark_alone():
    rules = {"mix": [task("countdown").to_json()]}
    trains = parse_object(lake_manifest("model", environment=rules), "")
    tests = parse_object(manifest(benchmarks=[{"name": "environment", "environment": rules}]), "")
    assert [(sandbox.is_managed(run), run.spec.runs_code) for run in (trains, tests)] == [
        (True, True),
        (True, False),
    ]
    assert tests.spec.runs_code_for(tests.spec.benchmarks[0])


def test_preflight_with_no_sandbox_says_what_it_left_out(tokenizer):
    (found,) = check_environment(spec_of(task("countdown")), Chat(tokenizer, None), GradingContext(0))
    assert (found.level, found.reason) == ("Warning", "NotChecked")


@pytest.mark.slow
def test_seed_gives_the_packages_puzzle_in_one_turn_and_a_grid_is_graded_whole(services, tokenizer):
    entry = entry_of("mini_sudoku", 7, max_empty=9)
    game, rules = task("mini_sudoku", max_empty=9), {"first_seed": 7, "action_separator": " "}
    episode, (prompt,) = play(tokenizer, services, game, entry["answer"], "unused", **rules)
    assert (episode.task, episode.reward, episode.is_success) == ("mini_sudoku/7", 1, True)
    assert f"{entry['question'].strip()}\n\nReply as <answer>your answer</answer>." in prompt
    assert "Actions left" not in prompt


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "answer", "reward", "ending"),
    [
        ("countdown", "1 + 1", 0.05, "Done"),
        ("countdown", "", -0.1, "MaxTurns"),
        ("prime_factorization", "its grader raises", 0, "Done"),
    ],
)
def test_partial_credit_is_no_success_and_there_is_no_second_turn(
    name, answer, reward, ending, services, tokenizer
):
    episode, prompts = play(tokenizer, services, task(name), answer, "unused")
    assert (episode.reward, episode.ending, episode.is_success, len(prompts)) == (reward, ending, False, 1)


@pytest.mark.slow
def test_answer_that_would_read_the_gold_earns_nothing(services, tokenizer):
    answer = f"{_PEEK} # {entry_of('countdown')['metadata']['numbers']}"
    assert services.examiner.score(Puzzle("countdown", "{}", 0), answer) == 1
    assert play(tokenizer, services, task("countdown"), answer)[0].reward == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "said"),
    [
        (task("count_down"), "id: Reasoning Gym has no task count_down. .*countdown"),
        (task("composite"), "id: composite cannot be used"),
        (task("countdown", numbers=3), "options: countdown has no option numbers. It has min_numbers"),
        (task("countdown", seed=3), "options: remove seed"),
        (task("countdown", min_numbers=9), "options: countdown refuses them .*max_numbers"),
    ],
)
def test_bad_entry_is_refused_with_its_field(game, said, services, tokenizer):
    with pytest.raises(RunFailure, match=rf"^spec.environment.mix\[0\]: {said}"):
        try_out(Environment(mix=[game]), Chat(tokenizer, None), "spec.environment", services)


@pytest.mark.slow
def test_lost_router_gives_no_reward(tokenizer):
    with running_router("--workers", "1") as router, Services(context_of(router)) as services:
        services.examiner.question(Puzzle("chain_sum", "{}", 0))
        router.process.kill()
        episode, _ = play(tokenizer, services, task("chain_sum"), entry_of("chain_sum")["answer"])
    assert (episode.blame, episode.reward, len(episode.steps)) == ("service", None, 1)


@pytest.mark.acceptance
@pytest.mark.parametrize("answer", ["9**9**9**9", "(1,) * 10**10"])
def test_answer_that_runs_the_grader_into_a_limit_gets_0_and_harms_no_other(answer, services, tokenizer):
    assert play(tokenizer, services, task("spiral_matrix"), answer)[0].reward == 0
    assert play(tokenizer, services, task("countdown"), entry_of("countdown")["answer"])[0].reward == 1


@pytest.mark.acceptance
def test_session_that_has_expired_is_replaced(tokenizer):
    with running_router("--session-idle-seconds", "1") as router, Services(context_of(router)) as services:
        services.examiner.question(puzzle := Puzzle("chain_sum", "{}", 0))
        wait_until(lambda: router.metric("sessions_ended_total", reason="Expired"))
        assert services.examiner.score(puzzle, entry_of("chain_sum")["answer"]) == 1


@pytest.mark.acceptance
def test_preflight_warns_of_a_grader_that_accepts_anything(router, tokenizer):
    def reason(name):
        (found,) = check_environment(spec_of(task(name)), Chat(tokenizer, None), context_of(router))
        return found.reason

    assert (reason("countdown"), reason("game_of_life_halting")) == ("Passed", "WeakGrader")


@pytest.mark.acceptance
def test_every_task_repeats_its_puzzles_and_gives_its_gold_answer_full_marks(services):
    from reasoning_gym.factory import DATASETS

    seeds, names = [0, 1, 1_000_000], sorted(DATASETS.keys() - {"composite"})
    # Three tasks follow the order of a set, so the gold answers come from a process with the jail's hashes.
    program = (
        "import json, random; from reasoning_gym import create_dataset\n"
        "def make(name, seed): random.seed(seed); return create_dataset(name, seed=seed, size=1)[0]\n"
        f"entries = [make(name, seed) for name in {names} for seed in {seeds}]\n"
        "print('\\n' + json.dumps([(each['question'], each['answer']) for each in entries]))"
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "0"}
    )
    cases = zip(itertools.product(names, seeds), json.loads(printed.splitlines()[-1]), strict=True)
    without_gold, failed = set(), set()
    for (name, seed), (question, gold) in cases:
        with opened(task(name), services) as environment:
            if environment.reset(seed) != question.strip():
                failed.add(f"{name}: another puzzle")
            elif gold is None:
                without_gold.add(name)
            elif not environment.step(gold.strip()).is_success:
                failed.add(name)
    assert (len(names), failed) == (105, set())
    assert without_gold == {"boxnet", "graph_color", "propositional_logic", "rubiks_cube", "rush_hour"}


@pytest.mark.acceptance
def test_screened_tasks_are_those_whose_graders_evaluate_text(capfd):
    from reasoning_gym.factory import DATASETS, create_dataset

    def evaluates(name):
        dataset = create_dataset(name, seed=0, size=1)
        with contextlib.suppress(Exception):
            dataset.score_answer("__import__('os').write(1, b'evaluated')", dataset[0])
        return "evaluated" in capfd.readouterr().out

    assert set(filter(evaluates, DATASETS.keys() - {"composite"})) == FORMS.keys()


@pytest.mark.acceptance
def test_example_trains_as_a_source_of_a_mixture_and_is_scored(player, tmp_path):
    document = yaml.safe_load((ROOT / "examples/reasoning-gym.yaml").read_text())
    rules = document["spec"].pop("environment") | {"maxPromptTokens": 1024}
    lake = {"name": "lake", "environment": {"mix": [{"name": "frozen_lake"}], "maxTurns": 1, "think": False}}
    spec = {
        "model": {"name": str(player)},
        "mixture": [{"name": "gym", "weight": 4, "environment": rules}, lake],
        "benchmarks": [{"name": "environment", "source": "gym", "limit": 4}],
        "training": {"maxSteps": 2},
    }
    run_dir = train(tmp_path, merged(document, {"spec": spec}))
    episodes = [each for batch in batches_of(run_dir).values() for each in batch]
    assert {each.error for each in episodes} == {None}
    assert {"chain_sum", "countdown"} < {each.tag.rpartition("/")[2] for each in episodes}
    assert all("score" in each["benchmarks"][0] for each in status_of(run_dir)["checkpoints"])


@pytest.mark.acceptance
def test_grpo_eval_starts_a_router_for_it(player, tmp_path):
    options = [
        "--environment",
        "{mix: [{name: reasoning_gym, id: countdown}], maxPromptTokens: 1500}",
        "--limit",
        "3",
        "--max-completion-tokens",
        "4",
    ]
    done = grpo("eval", player, "-b", "environment", *options, "--output", tmp_path)
    assert done.returncode == 0, done.stderr
    assert len((tmp_path / "environment/episodes.jsonl").read_text().splitlines()) == 3
