"""What a pod needs to reach a run's folder in object storage."""

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.object_storage import ALL_KEYS, variable_of
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources.pods import Variables


def folder_url(run: Run) -> str | None:
    url = run.spec.storage.url
    return url and f"{url.rstrip('/')}/{naming.folder_name(run)}"


def location_env(run: Run) -> dict[str, str]:
    """It has no credentials. A sidecar learns from it that the pod's folder starts empty."""
    return {Env.STORAGE_URL: url} if (url := folder_url(run)) else {}


def client_env(run: Run) -> Variables:
    storage = run.spec.storage
    env: dict[str, str | Json] = {**location_env(run)}
    if storage.service_account_name:
        env[Env.STORAGE_ACCOUNT] = storage.service_account_name
    if secret := storage.secret_name:
        env[Env.STORAGE_SECRET] = secret
        # Which keys it needs depends on the store, so preflight says if one is missing, and not the kubelet.
        for key in ALL_KEYS:
            env[variable_of(key)] = {"secretKeyRef": {"name": secret, "key": key, "optional": True}}
    return env
