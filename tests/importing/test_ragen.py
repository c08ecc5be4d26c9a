import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from importing.agents import RAGEN, ROLLOUT, refusal, run_of
from importing.recipes import import_file, notes_on, public, value_at

TAGS, COUNTS = "es_manager.train.env_configs.tags", "es_manager.train.env_configs.n_groups"
METHOD, GROUPING = (f"agent_proxy.reward_normalization.{name}" for name in ("method", "grouping"))


def own(kind, **settings):
    entry = {"env_type": kind, "max_actions_per_traj": 30, "env_config": settings}
    return {TAGS: ["Mine"], "custom_envs.Mine": entry}


def test_the_published_config_trains_on_train_and_is_benchmarked_on_val():
    (file,) = public("other/ragen-rubikscube-eval.yaml")
    spec = import_file(file).spec
    (benchmark,) = spec.benchmarks
    assert (spec.batch_size, spec.episodes.updates, spec.training.max_steps) == (128, 1, 200)
    assert (spec.max_sequence_tokens, spec.rollout.max_completion_tokens) == (7200, 400)
    assert (spec.total_gpus, spec.sidecar_gpus, spec.rollout.tensor_parallel) == (8, 4, 4)
    assert (benchmark.limit, benchmark.temperature, benchmark.top_p, benchmark.top_k) == (32, 0.5, 1, 0)
    for environment, first in ((spec.environment, 10000), (benchmark.environment, 123)):
        game, seed = environment.puzzle(4)
        assert (game.name, game.scramble_depth, game.action_budget) == ("rubiks_cube", 1, 20)
        assert (seed, environment.max_turns, environment.max_actions_per_turn) == (first + 4, 25, 1)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"algorithm.epsilonHigh": 0.28, "trainerArgs.entropy_coef": 0.001, "training.maxSteps": 200}),
        ({}, {"episodes.filter.share": 0.25, "episodes.updates": 1, "episodes.advantages.method": "MeanStd"}),
        ({f"{ROLLOUT}.rollout_filter_ratio": 1}, {"episodes.filter": None, "training.maxSteps": 800}),
        ({f"{ROLLOUT}.rollout_filter_ratio": 0.45, "ppo_mini_batch_size": 16}, {"episodes.updates": 3}),
        ({f"{ROLLOUT}.rollout_filter_type": "smallest"}, {"episodes.filter.keep": "Smallest"}),
        ({f"{ROLLOUT}.rollout_filter_metric": "entropy"}, {"episodes.filter.by": "EntropyMean"}),
        (
            {METHOD: "asym_clip", GROUPING: "inductive"},
            {"episodes.advantages.method": "AsymClip", "episodes.advantages.over": "Tag"},
        ),
        ({METHOD: "identity", GROUPING: "batch"}, {"episodes.advantages.over": "Group"}),
        (
            {"agent_proxy.use_turn_scores": True, METHOD: "mean"},
            {
                "episodes.advantages.credit": "PerStep",
                "episodes.advantages.discount": 1,
                "episodes.advantages.method": "MeanStd",
                "environment.formatPenalty": 0,
            },
        ),
        (
            {"agent_proxy.max_context_window": 3, "agent_proxy.enable_think": False},
            {"environment.contextTurns": 3, "benchmarks.0.environment.think": False},
        ),
        ({"lora.rank": 8}, {"training.lora.rank": 8, "training.lora.alpha": 16}),
        ({"es_manager.val.group_size": 4}, {"benchmarks.0.samples": 4, "benchmarks.0.limit": 20}),
        (
            {"es_manager.val.group_size": 4, f"{ROLLOUT}.val_kwargs.temperature": 0},
            {"benchmarks.0.samples": None, "benchmarks.0.temperature": 0},
        ),
        ({"es_manager.val": "${es_manager.train}"}, {"benchmarks.0.environment.mix.0.name": "sokoban"}),
        ({"system.CUDA_VISIBLE_DEVICES": "2,3,5"}, {"workers.gpus": 3}),
        ({"system.CUDA_VISIBLE_DEVICES": "2,3,5", "trainer.n_gpus_per_node": 2}, {"workers.gpus": 2}),
    ],
)
def test_keys_become_fields(changes, expected):
    spec = run_of(RAGEN, changes).spec.to_json()
    assert {path: value_at(spec, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({TAGS: ["LargerSokoban"]}, {"size": 8, "boxes": 2, "maxActions": None}),
        ({TAGS: ["CoordFrozenLake"]}, {"name": "frozen_lake", "coordinates": True, "lengthHint": 120}),
        ({"custom_envs.SimpleSokoban.env_config.num_boxes": 2}, {"size": 6, "boxes": 2}),
        (own("rubikscube"), {"scrambleDepth": 5, "maxActions": None}),
        (own("rubikscube", scramble_depth=2, max_steps=25), {"scrambleDepth": 2, "maxActions": 25}),
        (own("sokoban", dim_room=[9, 9]), {"size": 9, "boxes": 3, "maxActions": 30}),
        (own("frozen_lake", size=5, p=0.7, success_rate=0.9), {"holeChance": 0.3, "slipChance": 0.1}),
        (own("frozen_lake", is_slippery=False, success_rate=0.9), {"slipChance": 0, "holeChance": None}),
    ],
)
def test_tags_become_environments(changes, expected):
    game = run_of(RAGEN, changes).written["environment"]["mix"][0]
    assert {name: game.get(name) for name in expected} == expected


def test_an_instruction_keeps_the_legend_that_ragen_would_add():
    spec = run_of(RAGEN, {"custom_envs.SimpleSokoban.env_instruction": "Push.\n"}).spec
    assert spec.environment.mix[0].instruction.startswith("Push.\nSymbols: # wall")


@settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None, max_examples=15)
@given(st.lists(st.integers(0, 5), min_size=3, max_size=3).filter(any), st.integers(0, 10**6))
def test_each_group_gets_the_tag_and_the_seed_that_ragen_gives_it(counts, seed):
    tags = {"LargerSokoban": (8, 100), "rubikscube": (None, 96), "CoordSokoban": (6, 120)}
    changes = {
        TAGS: list(tags),
        COUNTS: counts,
        "es_manager.train.env_groups": sum(counts),
        "seed.train": seed,
    }
    environment = run_of(RAGEN, changes).spec.environment
    groups = [look for look, count in zip(tags.values(), counts, strict=True) for _ in range(count)]
    for number, look in enumerate(groups * 2):
        game, found = environment.puzzle(number)
        assert ((game.size, game.length_hint), found) == (look, seed + number)


def test_steps_counts_batches_and_overrides_the_config():
    run = run_of(RAGEN, {"ppo_mini_batch_size": 8, "trainer.total_training_steps": 9}, steps=5)
    assert (run.spec.training.max_steps, run.spec.checkpoints.every) == (20, 40)
    assert "--steps" in notes_on(run, "trainer.total_training_steps")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("enable_response_mask", False, "only the model's own tokens"),
        ("algorithm.adv_estimator", "gae", "GRPO takes the place"),
        ("algorithm.bi_level_gae", True, "no critic"),
        ("custom_envs.SimpleSokoban.env_config.grid_lookup", "x", "usual symbols"),
        ("agent_proxy.max_turns", 3, "did you mean agent_proxy.max_turn?"),
    ],
)
def test_what_is_not_offered_is_said(key, value, words):
    assert words in notes_on(run_of(RAGEN, {key: value}), key)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({TAGS: ["WebShop"]}, f"{TAGS}: WebShop is no tag that is built in; use rubikscube, SimpleSokoban"),
        (own("sudoku"), "custom_envs.Mine.env_type: this type is not built in"),
        (own("sokoban", dim_x=6, dim_y=7), "custom_envs.Mine.env_config.dim_x, custom_envs.Mine."),
        (own("sokoban", render_mode="rgb_array"), "custom_envs.Mine.env_config.render_mode: only text"),
        (own("frozen_lake", p=0.1), "custom_envs.Mine.env_config.p (as spec.environment.mix[0].holeChance)"),
        ({COUNTS: [7]}, f"{COUNTS}: must hold a count for each tag, and sum to env_groups (8)"),
        ({TAGS: None}, f"{TAGS}: must list"),
        ({f"{ROLLOUT}.max_model_len": 400}, f"{ROLLOUT}.max_model_len: leaves no room"),
        ({METHOD: "zscore"}, f"{METHOD}: must be one of identity, mean"),
        ({"model_path": "<your model>"}, "model_path: <your model> is a placeholder"),
        ({"agent_proxy": 5}, "agent_proxy: must have keys below it"),
        ({"seed.train": "${gone}"}, "seed.train: it refers to gone, which is not in the file"),
    ],
)
def test_bad_input_names_the_key_and_the_fix(changes, message):
    found = refusal(RAGEN, changes)
    assert (found.startswith(f"config.yaml: {message}"), found.count("\n")) == (True, 0), found
