"""Turns the manifest's options into the library's settings, and refuses what is unsafe or cannot work."""

import copy
import inspect
import json
import os
import sys
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import verifiers.v1 as vf
from pydantic import BaseModel, ValidationError
from verifiers.v1.configs.client import PRIME_INFERENCE_HOST
from verifiers.v1.interception import InterceptionServerConfig
from verifiers.v1.utils.loaders import builtin_harness_ids

from grpo_trainer.workflows.task_sets.protocol import Load
from grpo_trainer.workflows.task_sets.worker import harness

DEFAULT_URL_VARIABLE = "PRIME_INFERENCE_URL"
UNNAMED_PATH = "/unnamed"
_OPTIONS = "spec.workflow.options"
_SPLIT_FIELDS = ("split", "dataset_split")


class Unfit(Exception):
    """The message names the field, the cause and the fix."""


def _taskset_config_type(name: str) -> Any:
    try:
        return vf.taskset_config_type(name)
    except (ImportError, AttributeError, TypeError) as error:
        raise Unfit(
            f"spec.workflow.taskset.id: {name} cannot be imported: {error.__cause__ or error}. Install it "
            f"and what it needs for {sys.executable}, or name its ConfigMap in spec.workflow.configMap. It "
            "must be written for `verifiers.v1`, and list its Taskset in `__all__`: `load_environment`, "
            "rubrics and their group rewards belong to the API before that."
        ) from None


def declared_config(load: Load, split: str | None) -> Any:
    """Gives the settings as the task set and the options have them."""
    options, fields = copy.deepcopy(load.options), _taskset_config_type(load.taskset).model_fields
    own = options.setdefault("taskset", {})
    if not isinstance(own, dict) or "id" in own:
        raise Unfit(f"{_OPTIONS}.taskset takes the task set's settings, and no id. That is taskset.id.")
    own["id"] = load.taskset
    if split:
        if (field := next((name for name in _SPLIT_FIELDS if name in fields), None)) is None:
            raise Unfit(
                f"{load.split_field}: {load.taskset} has no setting named {' or '.join(_SPLIT_FIELDS)}. "
                "Give only positions, as in [:100]."
            )
        own[field] = split
    try:
        config = vf.resolve_env_config(options)
    except ValidationError as error:
        first = error.errors()[0]
        raise Unfit(
            f"{'.'.join([_OPTIONS, *map(str, first['loc'])])}: {first['msg']}. The task set's own settings "
            f"go under `taskset`, and are {', '.join(sorted(fields.keys() - {'id'}))}."
        ) from None
    # A judge that hangs must be an outage. The episode's own time-out would count against the model.
    for _, client in _clients(config, _OPTIONS):
        client.timeout = client.timeout.model_copy(update={"read": client.timeout.read or load.block_seconds})
    return config


def agents_of(config: Any) -> dict[str, Any]:
    return {role: value for role, value in config if isinstance(value, vf.AgentConfig)}


def _clients(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, vf.BaseClientConfig):
        yield path, value
    elif isinstance(value, BaseModel | list):
        for name, each in enumerate(value) if isinstance(value, list) else value:
            yield from _clients(each, f"{path}.{name}")


def _refuse_hosted_defaults(config: Any, load: Load) -> None:
    """A judge or an agent with no address would send the model's text to Prime Intellect."""
    is_asked_for = PRIME_INFERENCE_HOST in json.dumps(load.options) + os.environ[DEFAULT_URL_VARIABLE]
    for path, client in _clients(config, _OPTIONS):
        address = urlsplit(client.base_url)
        is_hosted = (address.hostname or "").endswith(PRIME_INFERENCE_HOST)
        if address.path == UNNAMED_PATH or (is_hosted and not is_asked_for):
            raise Unfit(
                f"{path}.base_url is not set, and its default is a hosted service. Set it and api_key_var, "
                "and name that variable in spec.workflow.taskset.passEnv."
            )
    for role, agent in agents_of(config).items():
        if agent.model and not agent.client:
            raise Unfit(
                f"{_OPTIONS}.{role} is played by {agent.model}, which has no address. Set its "
                "client.base_url, or set its model to null for the model in training."
            )


def _refuse_managed(config: Any, load: Load) -> None:
    given = [f"{role}.runtime" for role in agents_of(config) if "runtime" in load.options.get(role, ())]
    if taken := next(iter([*given, *{"interception"} & load.options.keys()]), None):
        raise Unfit(
            f"{_OPTIONS}.{taken} cannot be set, so remove it. Commands run in a sandbox session, or with "
            "spec.workflow.taskset.unconfined in the trainer's pod."
        )


def _refuse_confined_servers(servers: list[Any], load: Load) -> None:
    """An author who puts a tool server into a container may let it run the model's code."""
    for server in (each for each in servers if not each.config.url):
        is_colocated = getattr(server.config, "colocated", False)
        if not load.is_unconfined if is_colocated else server.config.runtime.type != "subprocess":
            raise Unfit(
                f"spec.workflow.taskset.id: the tools of {type(server).__name__} are meant to run in a "
                "container, and a sandbox session cannot serve them. Run the server elsewhere, and set its "
                f"url in {_OPTIONS}. If its tools are safe in the trainer's pod, set its runtime.type to "
                "subprocess and colocated to false."
            )


def _harness_of(role: str, agent: Any, taskset: Any, load: Load, servers: dict[str, Any]) -> Any:
    declared = agent.harness or vf.default_agent_harness(load.taskset)
    if declared.id not in builtin_harness_ids():
        return declared
    if declared.id not in ("null", "bash") or getattr(declared, "search", False):
        raise Unfit(
            f"{_OPTIONS}.{role}.harness: {declared.id} needs a container with a network here, and sandbox "
            'sessions have none. Set its id to "null", or to bash with no search.'
        )
    # The library's default is `bash`, which a task that needs no container has no use for.
    has_shell = declared.id == "bash" and (agent.harness or taskset.task_type().NEEDS_CONTAINER)
    own_tools = (["bash", "edit"] if declared.edit else ["bash"]) if has_shell else []
    common = {name: getattr(declared, name) for name in vf.HarnessConfig.model_fields}
    return harness.ChatConfig(**common | servers | {"id": harness.HARNESS_ID, "own_tools": own_tools})


def confined_config(config: Any, taskset: Any, load: Load) -> Any:
    """Gives the settings that episodes are played with."""
    _refuse_managed(config, load)
    _refuse_hosted_defaults(config, load)
    shared = taskset.toolsets(config.taskset)
    every = [*shared, *taskset.task_type().toolsets(config.taskset.task)]
    _refuse_confined_servers(every, load)
    servers = {
        "shared_servers": [each.server_name for each in shared],
        "remote_servers": [each.server_name for each in every if each.config.url],
        "block_seconds": load.block_seconds,
    }
    sys.modules[harness.HARNESS_ID] = harness  # the library imports a harness by a name with no dots
    runtime = vf.SubprocessConfig() if load.is_unconfined else vf.DockerConfig()
    # A retry of the library's would sample again, and so be a second chance for the model.
    fixed = {"runtime": runtime, "retries": vf.RetryConfig()}
    agents = {
        role: agent.model_copy(update=fixed | {"harness": _harness_of(role, agent, taskset, load, servers)})
        for role, agent in agents_of(config).items()
    }
    return config.model_copy(update=agents | {"interception": InterceptionServerConfig()})


def runs_commands(config: Any, task: Any) -> bool:
    """Tells whether the model has a shell, or a reward takes the runtime."""
    graders = [*task.hooks("reward"), *task.hooks("metric")]
    return (
        task.NEEDS_CONTAINER
        or any(getattr(agent.harness, "own_tools", None) for agent in agents_of(config).values())
        or any("runtime" in inspect.signature(grader).parameters for grader in graders)
    )
