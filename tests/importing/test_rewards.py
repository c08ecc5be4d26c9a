"""An import carries a file's own rewards over, or refuses it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from importing import agents
from importing.recipes import GRPO, notes_on, refusal, run_of
from rewards.harness import make_grader, sample, values

UNLISTED = {key: value for key, value in GRPO.items() if key != "reward_funcs"}
OWN = {"custom_reward_function.path": "/recipes/rewards/gsm.py"}


@pytest.mark.parametrize("base", [GRPO, UNLISTED, {"model_name_or_path": "a/b", "max_length": 9}])
@pytest.mark.parametrize(
    "key",
    ["reward_model_name_or_path", "reward_model_path", "reward_model"],
)
def test_a_reward_model_is_refused_by_name(base, key):
    assert f"{key}: org/scorer is a reward model" in refusal(base, **{key: "org/scorer"})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward_funcs": ["accuracy", "org/scorer-1.5B"]}, "org/scorer-1.5B: a reward model"),
        ({"reward_funcs": "org/scorer"}, "org/scorer: a reward model"),
        ({"reward_funcs": ["rewards.py"]}, "this is a file"),
        ({"reward_funcs": ["rewards.py:score"]}, "this is a file"),
        ({"reward_funcs": [{"name": "accuracy"}]}, "an entry is not a name"),
        ({"reward_funcs": ["think_fromat_reward"]}, "did you mean think_format_reward?"),
        ({"reward_funcs": ["format_reward"]}, "did you mean format?"),
        ({"reward_funcs": ["trl.rewards.get_cosine_scaled_reward"]}, "not a reward of TRL's script"),
        ({"reward_funcs": []}, "reward_funcs"),
        ({"reward_func": ["code"]}, "reward_func: is not read"),
        ({"reward_functions": ["code"]}, "name them in reward_funcs"),
        ({"rewards": ["code"]}, "rewards: code is a reward"),
        ({"reward_config": {"judge": 1}}, "reward_config: this is a reward"),
        ({"reward_funcs": ["accuracy"], "rm_path": "org/rm"}, "org/rm is a reward model"),
        ({"reward_funcs": ["accuracy"], "remote_rm_url": "http://me:pw@rm"}, "remote_rm_url: this is"),
        ({"reward_funcs": ["accuracy"], "extra_rewards": ["bleu", "rouge"]}, "bleu or rouge is a reward"),
        ({"dtype": "bfloat16"}, "reward_funcs: is missing"),
        ({"accelerate_config": "zero2"}, "reward_funcs: is missing"),
    ],
)
def test_rewards_that_cannot_be_carried_over(changes, words):
    assert words in refusal(UNLISTED, **changes)


def test_keys_that_name_no_reward_are_no_obstacle():
    run = run_of(
        reward_model_name_or_path="", reward_batch_size=64, use_rms_norm=True, normalize_rewards=True
    )
    assert run.written["rewards"] == [{"name": "accuracy"}]


def test_a_recipe_from_before_tag_count_does_not_get_it():
    assert [r.name for r in run_of(UNLISTED, dataset_configs=["all"]).spec.rewards] == ["accuracy", "format"]


def test_trls_names_show_trls_script():
    names = ["trl.rewards.accuracy_rewards.accuracy_reward", "a.b.score", "c.score", "think_format_reward"]
    run = run_of(reward_funcs=names, reward_weights=[1, 2, 3, 4])
    assert [(r.label, r.function, r.weight) for r in run.spec.rewards] == [
        ("accuracy", None, 1),
        ("score", "a.b:score", 2),
        ("score_2", "c:score", 3),
        ("think_format", None, 4),
    ]
    assert (run.spec.dataset.prompt_column, run.spec.algorithm.beta) == ("prompt", 0)


def imported_reward(name):
    return run_of(reward_funcs=[name]).written["rewards"][0]


def as_messages(texts):
    return [[{"role": "assistant", "content": text}] for text in texts]


def test_think_format_reward_has_trls_values():
    from trl.rewards import think_format_reward

    with make_grader([imported_reward("think_format_reward")]) as grader:

        @settings(derandomize=True, deadline=None, database=None, max_examples=150)
        @given(
            st.sampled_from(["<think>", "So <think>", "a"]),
            st.lists(st.sampled_from(["<think>", "</think>", "</think>", "\n", " ", "<answer>"]), max_size=5),
        )
        def agree(start, pieces):
            text = start + "".join(pieces)
            [ours] = grader.settle(grader.grade([sample(text)])).values
            assert list(ours) == think_format_reward(as_messages([text]))

        agree()


@pytest.mark.parametrize("name", ["accuracy_reward", "reasoning_accuracy_reward"])
def test_accuracy_rewards_have_trls_values(name):
    import trl.rewards

    texts = [
        r"<think>a</think> \boxed{\frac{1}{2}}",
        r"<think>a</think> \boxed{3}",
        r"\boxed{0.5}",
        "No idea",
    ]
    theirs = getattr(trl.rewards, name)(as_messages(texts), [r"$\frac{1}{2}$"] * 4)
    assert (
        values(imported_reward(name), [sample(text, solution=r"$\frac{1}{2}$") for text in texts]) == theirs
    )
    assert theirs == [1, 0, name == "accuracy_reward", 0]


def test_overlong_punishment_has_the_values_of_trls_script():
    from trl.rewards import get_soft_overlong_punishment

    lengths = [1, 1024, 1025, 1200, 1280, 1281]
    ours = values(imported_reward("get_soft_overlong_punishment"), [sample("a", tokens=n) for n in lengths])
    assert ours == pytest.approx(get_soft_overlong_punishment(1280, 256)([[1] * n for n in lengths]))


@pytest.mark.parametrize(
    ("changes", "function"),
    [
        (OWN, "gsm:compute_score"),
        (OWN | {"custom_reward_function.name": "mine", "reward_model.reward_manager": "naive"}, "gsm:mine"),
        (
            {"reward.custom_reward_function.path": "pkg://a.b", "reward_model.enable": False},
            "a.b:compute_score",
        ),
    ],
)
def test_verls_own_function_is_the_reward(changes, function):
    run = agents.run_of(agents.RLLM, changes, workflow="single_turn", dataset="org/data")
    assert run.written["rewards"] == [{"name": "custom", "function": function}]
    assert "ConfigMap" in notes_on(run, next(iter(changes)))


@pytest.mark.parametrize(
    ("base", "changes", "options", "words"),
    [
        (agents.RAGEN, {"reward_model.enable": True}, {}, "reward_model.enable: a reward model"),
        (
            agents.RAGEN,
            {"reward_model.enable": True, "reward_model.model.path": "org/rm"},
            {},
            "model org/rm",
        ),
        (agents.RLLM, {"reward_model.reward_manager": "judge"}, {}, "judge is not known here"),
        (agents.RAGEN, OWN, {}, "an environment gives its own rewards"),
        (agents.RLLM, {"reward.reward_model.enable": True}, {}, "a reward model"),
        (agents.RLLM, {"reward_model.overlong_buffer.enable": True}, {}, "soft_overlong_punishment"),
        (agents.RLLM, {"rllm.env.env_args.reward_fn": "math"}, {}, "reward_fn: rLLM's reward functions"),
        (agents.RLLM, OWN, {}, "--workflow single_turn"),
        (agents.RLLM, OWN | {"custom_reward_function.reward_kwargs.k": 1}, {"workflow": "a:b"}, "kwargs.k"),
        (agents.RLLM, OWN | {"reward_model.reward_manager": "batch"}, {"workflow": "a:b"}, "reward_manager"),
        (agents.RLLM, {"custom_reward_function.path": "my-rm.py"}, {"workflow": "a:b"}, "rename it"),
        (agents.RLLM, {}, {"workflow": "single_turn", "dataset": "org/data"}, "--set rewards.0.name="),
    ],
)
def test_verls_rewards_that_cannot_be_carried_over(base, changes, options, words):
    assert words in agents.refusal(base, changes, **options)
