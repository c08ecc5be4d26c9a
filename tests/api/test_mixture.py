"""What the rest of a run takes from the sources of a mixture."""

import json

import pytest

from api.mixture_cases import BRIEF, CODE, FLOW, GAME, MATHS, STEPS, mixing
from grpo_api.comparison import differences
from grpo_api.validation import InvalidRun
from grpo_cli.manifests import load
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from grpo_trainer.benchmarks.protocols import with_defaults
from grpo_trainer.runtime.progress import Reporter
from support.local import write_manifest
from support.runs import make_run, make_spec, manifest, rows_file


def test_limit_above_the_runs_is_refused_at_its_source():
    with pytest.raises(InvalidRun, match=r"spec\.mixture\[1\]\.maxCompletionTokens: "):
        make_spec(**mixing(MATHS, CODE | {"maxCompletionTokens": 2000}))


def test_longest_sequence_is_that_of_one_source():
    wordy = GAME | {"maxCompletionTokens": 10}
    assert make_spec(**mixing(MATHS, wordy, **STEPS)).max_sequence_tokens == 4096 + 10


def test_pods_get_the_sandbox_and_the_code_of_every_source():
    own = {"name": "custom", "function": "mine:f"}
    sources = [
        MATHS | {"rewards": [own | {"configMap": "of-reward"}]},
        FLOW | {"workflow": own | {"configMap": "of-workflow"}},
        GAME | {"environment": {"mix": [{"name": "custom", "factory": "mine:G", "configMap": "of-game"}]}},
        CODE,
    ]
    objects = first_objects(make_run(**mixing(*sources, **STEPS)), "Job", Settings())
    pod = json.dumps([each for each in objects if each["kind"] == "Job"][-1])
    assert all(name in pod for name in ("of-reward", "of-workflow", "of-game", "SANDBOX_URL"))
    assert "Deployment" in [each["kind"] for each in objects]


def test_benchmark_takes_its_defaults_from_its_source():
    held_out = {"name": "custom", "path": "a.jsonl", "reward": {"name": "accuracy"}, "source": "maths"}
    benchmarks = [held_out, {"name": "environment", "source": "game"}]
    spec = make_spec(**mixing(BRIEF | {"maxCompletionTokens": 7}, GAME, benchmarks=benchmarks, **STEPS))
    answered, played = (with_defaults(each, spec) for each in spec.benchmarks)
    assert (answered.system_prompt, answered.max_completion_tokens) == ("Be brief.", 7)
    assert (played.environment.mix[0].name, played.max_completion_tokens) == ("sokoban", 1024)


def test_sweep_ranks_other_weights_by_a_benchmark_but_not_by_reward():
    def unranked(**spec):
        specs = [make_spec(**mixing(MATHS, CODE | {"weight": weight}, **spec)) for weight in (1, 2)]
        return differences(specs, specs[0])

    assert unranked() == [[], ["mixture"]]
    assert unranked(benchmarks=[{"name": "aime24"}]) == [[], []]


def test_relative_path_of_a_source_may_start_at_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows_file(tmp_path, [], "code.jsonl")
    found = load(write_manifest(tmp_path / "manifests", manifest(**mixing(MATHS, CODE))), None)
    assert found.work_dir(found.runs[0]) == tmp_path


def test_status_has_the_reward_of_each_source_however_many_rewards_there_are():
    reporter = Reporter(1)
    reporter.started(0, 2)
    many = {f"rewards/r{number}/mean": 0.0 for number in range(100)}
    reporter.stepped(1, many | {"sources/maths/reward": 0.5, "sources/maths/rewards/reward": 1.0})
    metrics = reporter.report().progress.metrics
    assert {name: metrics[name] for name in metrics if "maths" in name} == {"sources/maths/reward": 0.5}
