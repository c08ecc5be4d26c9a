"""Environments and workflows as benchmarks, their checks in preflight, and reading their episodes back."""

import gzip
import json
import re
from collections import defaultdict
from statistics import fmean

import pytest
from typer.testing import CliRunner

from episodes.players import (
    LAKE,
    lake_manifest,
    solver_judge_manifest,
    workflow_manifest,
)
from grpo_api.environments import Environment
from grpo_api.errors import InputError, Outage
from grpo_api.validation import parse_run
from grpo_cli.main import app
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from grpo_trainer.benchmarks.job import score_step
from grpo_trainer.benchmarks.marking import Graders
from grpo_trainer.benchmarks.puzzles import question_keys
from grpo_trainer.environments.overlap import first_look
from grpo_trainer.episodes import traces
from grpo_trainer.preflight.inspector import Surroundings, inspect
from preflight.checking import said, troubles
from rewards.harness import ADD, SUMS, closed_port, fenced
from support.runs import rows_file

SHORT = LAKE | {"maxPromptTokens": 1024}


def run(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def scored(document, folder):
    spec = parse_run(document, "").spec
    label = spec.benchmarks[0].label
    score_step(spec, folder, label=label, step=0, devices=(), graders=Graders())
    results = folder / "benchmarks" / label / "step-000000000"
    return json.loads((results / "summary.json").read_text()), list(
        traces.read_episodes(results / "episodes.jsonl")
    )


def checked(document):
    return inspect(parse_run(document, "").spec, Surroundings())


def test_environment_benchmark_reports_what_its_saved_episodes_show(player, tmp_path):
    mix = [*LAKE["mix"], {"name": "custom", "alias": "walk", "factory": "episodes.own:Corridor"}]
    benchmarks = [{"name": "environment", "limit": 12, "samples": 4, "temperature": 1}]
    document = lake_manifest(
        player, environment={"mix": mix}, benchmarks=benchmarks, training={"maxSteps": 2}
    )
    summary, episodes = scored(document, tmp_path)
    lakes, means = [each for each in episodes if each.tag == "frozen_lake"], summary["means"]
    assert [each.task for each in episodes[:8:4]] == ["frozen_lake/0", "walk/1"]
    assert 0 < means["success"] == pytest.approx(sum(e.is_success for e in episodes) / 48)
    assert means["frozen_lake/success"] == pytest.approx(sum(each.is_success for each in lakes) / 24)
    assert 0 < means["effective_actions"] < means["valid_actions"] < 1
    assert (means["entropy"] * 10 > 1, 1 < summary["meanTokens"] <= 9) == (True, True)
    # Every corridor starts alike, and training has played 2 lakes.
    seen = defaultdict(list)
    for each in episodes:
        seen[each.steps[0].messages[-1]["content"]].append(each.is_success)
    assert (summary["problems"], summary["score"]) == (
        len(seen),
        pytest.approx(fmean(map(fmean, seen.values()))),
    )
    assert summary["counts"]["repeated_puzzles"] == 12 - len(seen)
    assert (6 <= summary["counts"]["puzzles_in_training"] < 12, "success_on_unseen" in means) == (True, True)


def scored_on_own(player, folder, name):
    benchmarks = [{"name": "environment", "limit": 3}]
    environment = custom(f"episodes.own:{name}") | {"maxTurns": 1, "firstSeed": 999}
    return scored(lake_manifest(player, environment=environment, benchmarks=benchmarks), folder)[0]


def test_puzzles_differ_if_only_their_instructions_do(player, tmp_path):
    counts = scored_on_own(player, tmp_path, "Briefed")["counts"]
    assert not {"repeated_puzzles", "puzzles_in_training"} & set(counts)


def test_puzzle_that_cannot_start_costs_a_benchmark_only_itself(player, tmp_path):
    summary = scored_on_own(player, tmp_path, "Locked")
    assert (summary["problems"], summary["counts"]["unjudged_episodes"]) == (1, 1)
    assert (summary["counts"]["repeated_puzzles"], summary["counts"]["puzzles_in_training"]) == (1, 2)


@pytest.mark.parametrize(
    ("game", "count"),
    [
        ({"name": "rubiks_cube"}, 12),
        ({"name": "custom", "factory": "episodes.own:Corridor"}, 1),
        ({"name": "custom", "factory": "episodes.own:Secretive"}, 3),
        ({"name": "custom", "factory": "episodes.own:Dicey"}, 128),
    ],
)
def test_puzzles_are_one_problem_unless_they_look_or_hide_something_different(game, count):
    rules = Environment(mix=[game], first_seed=0)
    assert len(set(question_keys(rules, [first_look(rules, n) for n in range(128)]))) == count


def troubled(player, folder, *troubles):
    rows = rows_file(folder, [{"trouble": each, "note": at} for at, each in enumerate(troubles)])
    workflow = {"name": "custom", "function": "episodes.own:troubled", "successReward": 0}
    return scored(
        workflow_manifest(player, workflow, benchmarks=[{"name": "workflow", "path": rows}]), folder
    )[0]


def test_workflow_that_fails_on_a_reply_counts_it_as_wrong(player, tmp_path):
    summary = troubled(player, tmp_path, "none", "raise", "overflow", "fine")
    assert (summary["score"], summary["problems"], summary["erroredAnswers"]) == (0.25, 4, 3)


def test_few_outages_are_left_out_and_many_give_no_score(player, tmp_path):
    with pytest.raises(Outage, match="1 of 4 episodes met an outage"):
        troubled(player, tmp_path, "away", *["fine"] * 3)
    summary = troubled(player, tmp_path, "away", *["fine"] * 19)
    assert (summary["score"], summary["problems"], summary["unjudgedProblems"]) == (1, 19, 1)


def test_workflow_benchmark_plays_held_out_rows_and_counts_those_that_fail(player, tmp_path):
    sound = [{"nums": [1, 2], "target": 3, "note": number} for number in range(5)]
    rows = rows_file(tmp_path, [*sound, {"nums": "none", "target": 3}], "held-out.jsonl")
    benchmarks = [{"name": "workflow", "path": rows, "samples": 4, "temperature": 1}]
    summary, episodes = scored(solver_judge_manifest(player, tmp_path, benchmarks=benchmarks), tmp_path)
    assert (summary["problems"], summary["counts"]["unjudged_episodes"]) == (5, 4)
    assert summary["score"] == pytest.approx(sum(each.reward or 0 for each in episodes) / 20)
    assert [each.role for each in episodes[0].trajectories] == ["solver", "solver", "judge"]


def test_workflow_benchmark_gives_no_score_while_the_sandbox_is_away(player, tmp_path):
    rows = [{"prompt": "Add.", "verification_info": SUMS, "reply": each} for each in (fenced(ADD), "No.")]
    document = workflow_manifest(
        player,
        {"name": "custom", "function": "episodes.own:programming"},
        rewards=[{"name": "code"}],
        episodes={"timeoutSeconds": 20},
        benchmarks=[{"name": "workflow", "path": rows_file(tmp_path, rows)}],
    )
    spec = parse_run(document, "").spec
    with closed_port() as url, pytest.raises(Outage, match="No score, as the sandbox router"):
        score_step(spec, tmp_path, label="workflow", step=0, devices=(), graders=Graders(url))


def test_eval_plays_an_environment_alone_and_traces_prints_its_episodes(player, tmp_path):
    options = ["--limit", 3, "--max-completion-tokens", 3, "--output", tmp_path]
    printed = run("eval", player, "-b", "environment", "--environment", json.dumps(SHORT), *options)
    assert all(word in printed for word in ("environment: ", "3 completions", "valid_actions", "entropy"))
    file = tmp_path / "environment/episodes.jsonl"
    assert run("traces", file, "--json") == re.sub(r', "key": "\w+"', "", file.read_text())
    shown = run("traces", file, "--limit", 1)
    assert (shown.count("=== frozen_lake/0: "), "--- agent (reward " in shown) == (1, True)
    assert run("traces", file, "--failed") == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-b", "environment"], "say what to play"),
        (["-b", "environment", "--environment", "sokoban,boxes=4"], "4 more than its boxes"),
        (["-b", "environment", "--environment", "chess"], "'frozen_lake'"),
        (["-b", "environment", "--environment", "sokoban"], "model's context is 2048"),
        (["-b", "workflow,path=a.jsonl"], "only a run has a workflow"),
    ],
)
def test_eval_says_what_is_wrong(arguments, words, player):
    with pytest.raises(InputError, match=words):
        run("eval", player, *arguments, "--limit", 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (gzip.compress(b'{"formatVersion": 2}\n', mtime=0), "format 2, and this release reads 1"),
        (gzip.compress(b'\n{"task": "x"}\n', mtime=0), "line 2: it is no episode"),
        (gzip.compress(b"{}" * 100, mtime=0)[:-12], "ended before"),
        (gzip.compress(b"", mtime=0)[:10] + b"\xff" * 20, "invalid block type"),
        (None, "no traces in it"),
    ],
)
def test_traces_that_cannot_be_read_say_why(content, words, tmp_path):
    (tmp_path / "traces").mkdir()
    if content:
        (tmp_path / "traces/step-000000001.jsonl.gz").write_bytes(content)
    with pytest.raises(InputError, match=words):
        run("traces", tmp_path)


def custom(factory):
    return {"mix": [{"name": "custom", "factory": factory}]}


@pytest.mark.parametrize(
    ("changes", "expected", "words"),
    [
        ({}, [], "repeats its puzzles"),
        (
            {"environment": custom("nowhere:Maze")},
            [("episodes", "Error", "EnvironmentFailed")],
            "its configMap",
        ),
        (
            {"environment": custom("builtins:object")},
            [("episodes", "Error", "EnvironmentFailed")],
            "no reset",
        ),
        (
            {"environment": custom("episodes.own:Unseeded")},
            [("episodes", "Warning", "Unseeded")],
            "same seed",
        ),
        ({"environment": {"maxPromptTokens": 9}}, [("episodes", "Error", "InvalidSpec")], "maxPromptTokens"),
    ],
)
def test_preflight_tries_each_environment(changes, expected, words, player):
    checks = checked(lake_manifest(player, **changes))
    assert (troubles(checks), words in said(checks, "episodes")) == (expected, True)


@pytest.mark.parametrize(("depth", "count"), [(1, 16), (12, 0)])
def test_preflight_says_when_validation_puzzles_occur_in_training(depth, count, player):
    spec = {
        "environment": {"mix": [{"name": "rubiks_cube", "scrambleDepth": depth}]},
        "training": {"maxSteps": 50},
    }
    checks = checked(lake_manifest(player, **spec, benchmarks=[{"name": "environment", "limit": 16}]))
    assert troubles(checks) == [("benchmarks", "Warning", "PuzzlesInTraining")] * bool(count)
    assert f"{count} of its 16 puzzles occur among training's 100" in said(checks, "benchmarks")


def test_preflight_loads_the_workflow_and_looks_for_its_columns(player, tmp_path):
    checks = checked(
        solver_judge_manifest(
            player, tmp_path, episodes={"updates": 6}, training={"maxSteps": None, "epochs": 2}
        )
    )
    assert (troubles(checks), "Steps: 48 " in said(checks, "steps")) == ([], True)
    sums = workflow_manifest(player, {"name": "solver_judge"}, rewards=None)
    assert set(troubles(checked(sums))) == {("data", "Error", "MissingColumn")}
    wrong = workflow_manifest(player, {"name": "custom", "function": "episodes.own:not_async"})
    assert troubles(checked(wrong)) == [("episodes", "Error", "InvalidSpec")]


def test_pods_get_the_code_of_environments_and_workflows():
    game, flow = (
        {"name": "custom", "factory": "a:B", "configMap": "mine"},
        {"name": "custom", "function": "a:b", "configMap": "mine"},
    )
    for document in (lake_manifest("m", environment={"mix": [game]}), workflow_manifest("m", flow)):
        job = first_objects(parse_run(document, ""), "Job", Settings.from_environment({}))[-1]
        assert {"name": "mine"} in [
            volume.get("configMap") for volume in job["spec"]["template"]["spec"]["volumes"]
        ]
