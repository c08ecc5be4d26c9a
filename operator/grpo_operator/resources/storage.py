"""The run's volume, and how its pods mount it."""

from grpo_api.base import Json
from grpo_api.run import GRPORun
from grpo_operator import naming
from grpo_operator.resources.pods import mount, volume

_VOLUME_PATH = "/grpo/volume"
_CACHE_PATH = "/grpo/cache"
_DEFAULT_SIZE = "100Gi"


def claim_name(run: GRPORun) -> str:
    storage = run.spec.storage
    # A claim's class and mode cannot be edited. So mending them, before training starts, names a new one.
    shape = [storage.size, storage.class_name, run.spec.access_mode, storage.when_deleted]
    return storage.existing_claim or naming.child_name(run, f"data-{naming.digest(shape, 4)}")


def foreign_claims(run: GRPORun) -> dict[str, str]:
    """The user's own claims, by the field that names each."""
    storage = run.spec.storage
    named = {
        "storage.existingClaim": storage.existing_claim,
        "storage.modelCacheClaim": storage.model_cache_claim,
        "resumeFrom.claimName": run.spec.resume_from.claim_name if run.spec.resume_from else None,
    }
    return {f"spec.{field}": name for field, name in named.items() if name}


def claim(run: GRPORun) -> Json:
    storage = run.spec.storage
    spec = {
        "accessModes": [run.spec.access_mode],
        "resources": {"requests": {"storage": storage.size or _DEFAULT_SIZE}},
        **({"storageClassName": storage.class_name} if storage.class_name else {}),
    }
    labels, owned = naming.labels(run, "storage"), storage.when_deleted == "Delete"
    return naming.child(run, "PersistentVolumeClaim", claim_name(run), labels, {"spec": spec}, owned=owned)


def run_dir(run: GRPORun) -> str:
    return f"{_VOLUME_PATH}/{naming.folder_name(run)}"


def _separate_cache(run: GRPORun) -> str | None:
    cache = run.spec.storage.model_cache_claim
    return None if cache == claim_name(run) else cache  # a pod cannot hold one claim as two volumes


def volumes(run: GRPORun) -> list[Json]:
    claims = {"volume": claim_name(run), "cache": _separate_cache(run)}
    return [
        volume(key, {"persistentVolumeClaim": {"claimName": name}}) for key, name in claims.items() if name
    ]


def mount_paths(run: GRPORun) -> dict[str, str]:
    """By claim."""
    return {claim_name(run): _VOLUME_PATH} | ({cache: _CACHE_PATH} if (cache := _separate_cache(run)) else {})


def mounts(run: GRPORun) -> list[Json]:
    return [mount("volume", _VOLUME_PATH), *([mount("cache", _CACHE_PATH)] if _separate_cache(run) else [])]


CACHE_VARIABLES = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


def cache_env(run: GRPORun) -> dict[str, str]:
    """Downloads outlive the pod, so the next attempt starts at once. HF_HOME, with any token, does not."""
    root = _CACHE_PATH if _separate_cache(run) else f"{_VOLUME_PATH}/cache"
    return {variable: f"{root}/{folder}" for variable, folder in CACHE_VARIABLES.items()}
