"""What a process on this machine inherits from the user's shell."""

from collections.abc import Collection, Mapping

from grpo_api.contract import Env
from grpo_api.object_storage import ALL_KEYS, variable_of
from grpo_api.service_keys import is_key_variable
from grpo_operator.resources import sandbox, trainer

_OWN_KEYS = {"E2B_API_KEY", Env.READER_KEY, Env.SANDBOX_TOKEN, Env.POOL_TOKEN}
_HUB_LOGINS = {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}
_CLOUD_LOGINS = {name for key in ALL_KEYS for name in (key, variable_of(key))}


def inherited(
    shell: Mapping[str, str],
    container: str,
    *,
    from_secrets: Collection[str] = (),
    has_env_from: bool = False,
) -> dict[str, str]:
    """Gives the shell without the secrets that a container gets only if its `env` asks for them.

    `from_secrets` names the variables that the manifest fills from a Secret, for any container.
    """

    def is_inherited(name: str) -> bool:
        # Logins need no Secret in the manifest, as the user's home may hold them just as well.
        if name in _HUB_LOGINS:
            return container != sandbox.CONTAINER
        if name in _CLOUD_LOGINS and container == sandbox.CONTAINER:
            return False
        if name == "WANDB_API_KEY":
            return container == trainer.CONTAINER
        if name in _OWN_KEYS:
            return False
        # The Secret in an envFrom may hold any variable.
        return has_env_from or not (is_key_variable(name) or name in from_secrets)

    return {name: value for name, value in shell.items() if is_inherited(name)}
