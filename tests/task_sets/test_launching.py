"""What is decided before `verifiers` is imported."""

import sys

import pytest

from grpo_api.episodes import VERIFIERS_PYTHON, Taskset
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.workflows.task_sets.launching import launch_of, selection_of
from grpo_trainer.workflows.task_sets.protocol import Selection
from task_sets.players import playing, workflow_of

HERE = {VERIFIERS_PYTHON: sys.executable}


@pytest.mark.parametrize(
    ("split", "selection"),
    [
        (None, Selection()),
        ("test", Selection("test")),
        ("[5:]", Selection(None, 5)),
        ("a[:9]", Selection("a", 0, 9)),
    ],
)
def test_split_is_a_name_positions_or_both(split, selection):
    assert selection_of(split, "split") == selection


def test_split_in_percent_is_refused():
    with pytest.raises(RunFailure, match=r"split: 'train\[:5%\]' names no tasks"):
        selection_of("train[:5%]", "split")


@pytest.mark.parametrize(
    ("taskset", "env", "said"),
    [
        ({}, {}, "python: neither this nor GRPO_VERIFIERS_PYTHON"),
        ({"python": "/no/python"}, HERE, "python: there is no program /no/python"),
        ({"passEnv": ["MY_KEY"]}, HERE, "passEnv: MY_KEY is not set"),
    ],
)
def test_worker_that_cannot_be_started_is_refused(taskset, env, said):
    with pytest.raises(RunFailure, match=said):
        launch_of(Taskset.model_validate({"id": "mine"} | taskset), env)


def test_worker_gets_caches_and_proxies_but_no_password_and_none_of_our_packages():
    trainers = {
        "HF_HUB_CACHE": "/cache",
        "https_proxy": "http://proxy",
        "http_proxy": "http://me:secret@proxy",
    }
    env = launch_of(Taskset(id="mine"), HERE | trainers | {"PYTHONPATH": "/ours", "WANDB_API_KEY": "a"}).env
    assert (env["HF_HUB_CACHE"], env["https_proxy"], env["no_proxy"]) == (
        "/cache",
        "http://proxy",
        "127.0.0.1",
    )
    assert (env["PYTHONPATH"], env.keys() & {"http_proxy", "WANDB_API_KEY"}) == ("", set())


def test_python_without_the_library_is_refused(tokenizer):
    with (
        pytest.raises(RunFailure, match=r"needs verifiers 0\.4\.x, and has none"),
        playing(workflow_of("orders", python=sys.executable), tokenizer=tokenizer),
    ):
        pass
