"""Small configs of RAGEN and rLLM, changed by dotted key."""

from pathlib import Path

import pytest
import yaml

from grpo_api.errors import InputError
from grpo_api.overrides import assign
from grpo_cli.importing.hydra import leaves
from grpo_cli.importing.kinds import imported
from grpo_cli.importing.source import Options, Source

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"

RAGEN = {
    "model_path": "org/model",
    "es_manager.train.env_groups": 8,
    "es_manager.train.group_size": 16,
    "es_manager.train.env_configs.tags": ["SimpleSokoban"],
    "es_manager.val.env_groups": 20,
    "es_manager.val.env_configs.tags": ["FrozenLake"],
}
RLLM = {
    "actor_rollout_ref.model.path": "org/model",
    f"{ACTOR}.ppo_mini_batch_size": 3,
    f"{ROLLOUT}.n": 5,
    f"{ROLLOUT}.val_kwargs.temperature": 0.7,
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 6,
    "rllm.workflow.retry_limit": 2,
    "trainer.n_gpus_per_node": 1,
    "trainer.test_freq": 7,
}


def nested(keys):
    values = {}
    for key, value in keys.items():
        assign(values, key, value)
    return values


def text_of(keys):
    return yaml.safe_dump(nested(keys))


def keys_of(text):
    return dict(leaves(Source.parse(text, Path()).values))


def run_of(base, changes=None, **options):
    return imported(Source(Path("config.yaml"), nested(base | (changes or {}))), Options(**options))


def refusal(base, changes=None, **options):
    with pytest.raises(InputError) as caught:
        run_of(base, changes, **options)
    return str(caught.value)
