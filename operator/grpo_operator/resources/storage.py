"""The run's volume, and how its pods mount it."""

from collections.abc import Collection

from grpo_api.base import Json
from grpo_api.envelope import DEFAULT_STORAGE_SIZE
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources.pods import mount, volume

_VOLUME_PATH = "/grpo/volume"
_CACHE_PATH = "/grpo/cache"
MOUNT_PATHS = (_VOLUME_PATH, _CACHE_PATH)


def claim_name(run: Run) -> str | None:
    """None with object storage, where each pod has an empty folder in the volume's place."""
    storage = run.spec.storage
    if storage.url:
        return None
    if run.status and run.status.start_time and run.status.storage:  # it stays when the nodes change
        return run.status.storage.claim_name
    # A claim's class and mode cannot be edited. So mending them, before training starts, names a new one.
    shape = [storage.size, storage.class_name, run.spec.access_mode, storage.when_deleted]
    return storage.existing_claim or naming.child_name(run, f"data-{naming.digest(shape, 4)}")


def foreign_claims(run: Run) -> dict[str, str]:
    """The user's own claims, by the field that names each."""
    storage = run.spec.storage
    named = {
        "storage.existingClaim": storage.existing_claim,
        "storage.modelCacheClaim": storage.model_cache_claim,
        "resumeFrom.claimName": run.spec.resume_from.claim_name if run.spec.resume_from else None,
        "model.fromRun": run.origin.claim_name if run.origin else None,
    }
    return {f"spec.{field}": name for field, name in named.items() if name}


def own_claims(run: Run) -> list[Json]:
    """The claim that the operator makes, if it makes one."""
    storage, name = run.spec.storage, claim_name(run)
    if name is None or storage.existing_claim:
        return []
    spec = {
        "accessModes": [run.spec.access_mode],
        "resources": {"requests": {"storage": storage.size or DEFAULT_STORAGE_SIZE}},
        **({"storageClassName": storage.class_name} if storage.class_name else {}),
    }
    labels, owned = naming.labels(run, "storage"), storage.when_deleted == "Delete"
    return [naming.child(run, "PersistentVolumeClaim", name, labels, {"spec": spec}, owned=owned)]


def run_dir(run: Run) -> str:
    return f"{_VOLUME_PATH}/{naming.folder_name(run)}"


def fetched_dir(name: str) -> str:
    """Where a pod keeps what it has fetched of another run from object storage."""
    return f"{_VOLUME_PATH}/sources/{name}"


def _separate_cache(run: Run) -> str | None:
    cache = run.spec.storage.model_cache_claim
    return None if cache == claim_name(run) else cache  # a pod cannot hold one claim as two volumes


def volumes(run: Run, left_out: Collection[str] = ()) -> list[Json]:
    """An empty folder stands in for each claim that is `left_out`."""

    def source(name: str | None) -> Json:
        return (
            {"persistentVolumeClaim": {"claimName": name}}
            if name and name not in left_out
            else {"emptyDir": {}}
        )

    cache = _separate_cache(run)
    return [volume("volume", source(claim_name(run))), *([volume("cache", source(cache))] if cache else [])]


def mount_paths(run: Run) -> dict[str, str]:
    """By claim."""
    claims = ((claim_name(run), _VOLUME_PATH), (_separate_cache(run), _CACHE_PATH))
    return {name: path for name, path in claims if name}


def mounts(run: Run) -> list[Json]:
    return [mount("volume", _VOLUME_PATH), *([mount("cache", _CACHE_PATH)] if _separate_cache(run) else [])]


CACHE_VARIABLES = {"HF_HUB_CACHE": "hub", "HF_DATASETS_CACHE": "datasets"}


def cache_env(run: Run) -> dict[str, str]:
    """Downloads outlive the pod, so the next attempt starts at once. HF_HOME, with any token, does not."""
    root = _CACHE_PATH if _separate_cache(run) else f"{_VOLUME_PATH}/cache"
    return {variable: f"{root}/{folder}" for variable, folder in CACHE_VARIABLES.items()}
