import pytest

from importing.agents import ACTOR, RLLM, ROLLOUT, refusal, run_of
from importing.recipes import import_file, notes_on, public, value_at

ARGS, STEPWISE, MASKS = "rllm.workflow.workflow_args", "rllm.stepwise_advantage", "rllm.compact_filtering"
SHAPED = {f"{ARGS}.gamma": 0.9, f"{ARGS}.reward_bonus_coeff": 2, f"{STEPWISE}.normalize_by_steps": True}


def test_the_published_config_makes_six_steps_of_its_48_sequences():
    (file,) = public("other/rllm-solver-judge.yaml")
    run = import_file(file)
    spec, (benchmark,) = run.spec, run.spec.benchmarks
    assert (spec.episodes.groups, spec.algorithm.generations, spec.episodes.updates) == (4, 4, 6)
    assert (spec.workflow.name, spec.episodes.advantages.credit) == ("solver_judge", "PerStep")
    assert (spec.dataset.split, benchmark.split, spec.checkpoints.every) == (
        "train[1024:]",
        "train[:1024]",
        60,
    )
    assert (spec.algorithm.loss, spec.algorithm.beta, spec.algorithm.epsilon_high) == ("grpo", 0, 0.28)
    assert (spec.engine, spec.total_gpus, spec.pass_tokens) == ("Colocated", 1, 32768)
    assert "Fireworks" in notes_on(run, "rllm.fireworks.concurrency")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (SHAPED, {"credit": None, "discount": None, "divideBySteps": None}),
        (
            SHAPED | {f"{STEPWISE}.enable": True},
            {"credit": "Broadcast", "bonus": None, "divideBySteps": True},
        ),
        (
            SHAPED | {f"{STEPWISE}.enable": True, f"{STEPWISE}.mode": "per_step"},
            {"credit": "PerStep", "discount": 0.9, "bonus": 2, "divideBySteps": None},
        ),
        ({"algorithm.norm_adv_by_std_in_grpo": False}, {"method": "Mean"}),
    ],
)
def test_advantages_take_only_what_their_mode_reads(changes, expected):
    advantages = run_of(RLLM, changes).written["episodes"].get("advantages", {})
    assert {name: advantages.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"episodes.updates": 6, "episodes.tries": 2, "training.epochs": 30, "checkpoints.every": 42}),
        (
            {f"{MASKS}.enable": True, f"{MASKS}.mask_max_prompt_length_exceeded": False},
            {"episodes.maskEndings": ["MaxTurns", "ReplyTooLong"]},
        ),
        ({f"{MASKS}.mask_env_done": True}, {"episodes.maskEndings": []}),
        ({"rllm.mask_truncated_samples": True}, {"algorithm.maskTruncated": True}),
        (
            {"rllm.rejection_sample": {"enable": True, "multiplier": 2}},
            {"algorithm.dynamicSampling.needs": "MixedSuccess", "episodes.groups": 6},
        ),
        ({"rllm.rejection_sample.multiplier": 2}, {"episodes.groups": 12, "episodes.updates": 12}),
        ({"rllm.rejection_sample.multiplier": 1.5}, {"episodes.groups": 6}),
        ({"rllm.rejection_sample.multiplier": "2.0"}, {"episodes.groups": 12}),
        ({f"{ARGS}.timeout": 90.5}, {"episodes.timeoutSeconds": 91}),
        ({"rllm.agent.trajectory_timeout": 60}, {"episodes.timeoutSeconds": 60}),
        ({"rllm.workflow.n_parallel_tasks": 4000}, {"episodes.maxConcurrent": 4000}),
        ({"rllm.workflow.n_parallel_tasks": 10_000}, {"episodes.maxConcurrent": 8192}),
        ({"rllm.workflow.n_parallel_tasks": 100, "trainer.nnodes": 3}, {"episodes.maxConcurrent": 34}),
        ({"rllm.disable_thinking": True}, {"model.chatTemplateArgs": None}),
        ({f"{ROLLOUT}.val_kwargs": {"temperature": 1, "do_sample": False}}, {"benchmarks.0.temperature": 0}),
        ({f"{ROLLOUT}.val_kwargs": {"temperature": 1, "n": 4}}, {"benchmarks.0.samples": 4}),
        ({"trainer.test_freq": -1, "trainer.val_before_train": False}, {"benchmarks": []}),
        (
            {"data.train_files": ["/d/a.parquet"], "data.val_files": "/d/b.parquet"},
            {"dataset.path": "/d/a.parquet", "benchmarks.0.path": "/d/b.parquet"},
        ),
    ],
)
def test_keys_become_fields(changes, expected):
    spec = run_of(RLLM, changes).spec.to_json()
    assert {path: value_at(spec, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"dataset": "org/data"}, {"dataset.name": "org/data", "dataset.split": None, "benchmarks": []}),
        ({"dataset": "org/data", "validation": "test"}, {"benchmarks.0.split": "test"}),
        (
            {"dataset": "a.jsonl", "validation": "b.csv"},
            {"dataset.path": "a.jsonl", "benchmarks.0.path": "b.csv"},
        ),
        ({"workflow": "flows.mine:run"}, {"workflow.function": "flows.mine:run", "episodes.updates": 2}),
        (
            {"workflow": "multi_turn", "dataset": "org/data", "fields": {"rewards.0.name": "accuracy"}},
            {
                "workflow.maxTurns": 4,
                "rewards.0.name": "accuracy",
                "model.chatTemplateArgs": {"enable_thinking": False},
            },
        ),
        ({"fields": {"workflow.solvers": 4}}, {"workflow.solvers": 4, "episodes.updates": 10}),
    ],
)
def test_flags_give_what_the_calling_program_gave(options, expected):
    spec = run_of(RLLM, {"rllm.disable_thinking": True, "rllm.agent.max_steps": 4}, **options).spec.to_json()
    assert {path: value_at(spec, path) for path in expected} == expected


def test_each_choice_that_is_made_for_the_user_is_said():
    def told(**options):
        return " ".join(note.text for note in run_of(RLLM, **options).notes)

    for words in ("--dataset changes it", "--workflow changes it"):
        assert (words in told(), words in told(dataset="org/data", workflow="a:b")) == (True, False)
    for words in ("one sequence an episode", "nothing is validated"):
        assert (words in told(), words in told(dataset="org/data", workflow="a:b")) == (False, True)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"workflow": "judge"}, "--workflow: must be single_turn, multi_turn, solver_judge, or yours"),
        ({}, {"workflow": "a b:c"}, "--workflow (as spec.workflow.function)"),
        ({}, {"dataset": "a.jsonl", "validation": "test"}, "--validation: must be a JSONL"),
        ({}, {"dataset": ""}, "--dataset: is empty"),
        ({"data.train_files": ["a.csv", "b.csv"]}, {}, "data.train_files: must be one"),
        ({f"{ROLLOUT}.n": 1}, {}, f"{ROLLOUT}.n (as spec.algorithm.generations): must be at least 2"),
        (
            {f"{ACTOR}.ppo_mini_batch_size": 0},
            {},
            f"{ACTOR}.ppo_mini_batch_size: must be a number, at least 1",
        ),
        ({"data.train_batch_size": "many"}, {}, "data.train_batch_size: must be a whole number"),
        ({"actor_rollout_ref.model.path": None}, {}, "actor_rollout_ref.model.path: is missing"),
    ],
)
def test_bad_input_names_the_key_and_the_fix(changes, options, message):
    found = refusal(RLLM, changes, **options)
    assert (found.startswith(f"config.yaml: {message}"), found.count("\n")) == (True, 0), found
