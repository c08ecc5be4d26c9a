"""Works out the command and the environment of a container, as the kubelet would."""

import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_operator.local.machine import ON_LOOPBACK, search_path
from grpo_operator.local.shell import inherited
from grpo_operator.resources import compile_cache, pods, storage, trainer

# These suit a pod. Here the user's own home, caches and logins serve better.
_POD_ONLY = {*pods.IDENTITY, *storage.CACHE_VARIABLES, *compile_cache.VARIABLES, "NVIDIA_VISIBLE_DEVICES"}
_PATH_VARIABLES = {Env.RUN_FILE, Env.ORDER_FILE, Env.WEIGHTS_DIR, Env.REWARD_PATH}
# With object storage these are on the pod's own volume. Otherwise the node names folders for them.
_PATH_VARIABLES |= {Env.RUN_DIR, Env.MODEL_DIR, Env.RESUME_DIR}
_STAND_INS = {trainer.LAUNCHER: "grpo_trainer.loopback_torchrun"}
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class Launch:
    command: list[str]
    env: dict[str, str]


def expand(text: str, variables: Mapping[str, str]) -> str:
    return _REFERENCE.sub(lambda match: "$" if match[1] is None else variables.get(match[1], match[0]), text)


def _on_this_machine(value: str, mounts: Mapping[str, Path]) -> str:
    def move(path: Path) -> Path:
        inside = max((mount for mount in mounts if path.is_relative_to(mount)), key=len)
        return mounts[inside] / path.relative_to(inside)

    return os.pathsep.join(str(move(Path(part))) for part in value.split(":"))


def launch(
    container: Json,
    *,
    shell: Mapping[str, str],
    overrides: Mapping[str, str],
    volumes: Mapping[str, Path],
    look_up: Callable[[Json], str | None],
    from_secrets: Collection[str] = (),
) -> Launch:
    """`overrides` replace variables that the container has. `look_up` reads an EnvVarSource, if it can.

    `from_secrets` names the variables that the manifest fills from a Secret, for any container.
    """
    mounts = {m["mountPath"]: volumes[m["name"]] for m in container["volumeMounts"] if m["name"] in volumes}
    own: dict[str, str] = {}
    for variable in container["env"]:
        name, value = variable["name"], None
        if name in overrides:
            value = overrides[name]
        elif "valueFrom" in variable:
            value = look_up(variable["valueFrom"]) or shell.get(name)
        elif name in _PATH_VARIABLES:
            value = _on_this_machine(variable["value"], mounts)
        elif name not in _POD_ONLY:
            value = expand(variable.get("value", ""), own)
        if value is not None:
            own[name] = value
    has_env_from = bool(container.get("envFrom"))
    env = inherited(shell, container["name"], from_secrets=from_secrets, has_env_from=has_env_from)
    env |= own | ON_LOOPBACK
    env["PATH"] = search_path(env)
    program, *arguments = (_STAND_INS.get(part) or expand(part, own) for part in container["command"])
    return Launch([sys.executable if program == "python" else program, *arguments], env)
