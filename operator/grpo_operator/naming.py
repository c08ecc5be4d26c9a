"""Names, labels and ownership of a run's children."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from grpo_api import GROUP
from grpo_api.base import Json
from grpo_api.rollout import POOL_PLACEMENT
from grpo_api.run import Resource, Run
from grpo_api.spec import GRPORunSpec
from grpo_operator.kinds import KINDS

RUN_LABEL = f"{GROUP}/run"
UID_LABEL = f"{GROUP}/run-uid"
SWEEP_LABEL = f"{GROUP}/sweep"
SWEEP_UID_LABEL = f"{GROUP}/sweep-uid"
ATTEMPT_LABEL = f"{GROUP}/attempt"
ORDER_LABEL = f"{GROUP}/order"
COMPONENT_LABEL = "app.kubernetes.io/component"
GENERATION_ANNOTATION = f"{GROUP}/generation"
HASH_ANNOTATION = f"{GROUP}/hash"
SPEC_ANNOTATION = f"{GROUP}/spec-digest"

Component = Literal[
    "trainer", "node", "pool", "storage", "sandbox", "session", "job", "preflight", "network", "cleanup"
]


def digest(value: Any, length: int) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]


def spec_digest(run: Run, without: Iterable[str] = ()) -> str:
    """Leaves out the fields in `without`, and the size and the place of a pool."""
    left_out: dict[str, Any] = dict.fromkeys(without, True) | {"rollout": {"pool": set(POOL_PLACEMENT)}}
    return digest(run.spec.model_dump(mode="json", exclude=left_out, exclude_defaults=True), 16)


def child_name(run: Run, suffix: str, run_name_chars: int | None = None) -> str:
    """Holds a part of the uid, so that a new run with an old name meets none of the old one's children."""
    return f"{run.metadata.name[:run_name_chars].rstrip('-')}-{digest(run.metadata.uid, 5)}-{suffix}"


def attempt_name(run: Run, attempt: int, run_name_chars: int | None = None) -> str:
    return child_name(run, f"a{attempt}", run_name_chars)


def folder_name(run: Run) -> str:
    """The run's folder on its volume. The whole uid makes sure that it is no other run's."""
    return f"{run.metadata.name}-{run.metadata.uid}"


def selector(run: Run, component: Component, attempt: int | None = None) -> dict[str, str]:
    numbered = {} if attempt is None else {ATTEMPT_LABEL: str(attempt)}
    return {UID_LABEL: run.metadata.uid, COMPONENT_LABEL: component, **numbered}


def labels(run: Run, component: Component, attempt: int | None = None) -> dict[str, str]:
    common = {"app.kubernetes.io/managed-by": "grpo-operator", RUN_LABEL: run.metadata.name}
    return common | selector(run, component, attempt)


def reference(run: Resource) -> Json:
    return {
        "apiVersion": run.api_version,
        "kind": run.kind,
        "name": run.metadata.name,
        "uid": run.metadata.uid,
    }


def child(
    run: Resource, kind: str, name: str, labels: dict[str, str], body: Json, *, owned: bool = True
) -> Json:
    metadata: Json = {"name": name, "namespace": run.metadata.namespace or "default", "labels": labels}
    if owned:
        metadata["ownerReferences"] = [reference(run) | {"controller": True, "blockOwnerDeletion": True}]
    return {"apiVersion": KINDS[kind].api_version, "kind": kind, "metadata": metadata, **body}


def annotated(obj: Json, key: str, value: str) -> Json:
    annotations = obj["metadata"].get("annotations", {}) | {key: value}
    return obj | {"metadata": obj["metadata"] | {"annotations": annotations}}


def hashed(obj: Json) -> Json:
    """Adds a hash of the object, to tell when it changes. Even an identical apply is a write."""
    return annotated(obj, HASH_ANNOTATION, digest(obj, 16))


def stamped(run: Run, obj: Json) -> Json:
    """Notes which version of the spec it was built from."""
    if isinstance(run.spec, GRPORunSpec) and run.spec.rollout.pool:
        obj = annotated(obj, SPEC_ANNOTATION, spec_digest(run))
    return annotated(obj, GENERATION_ANNOTATION, str(run.metadata.generation))


def is_current(run: Run, annotations: Mapping[str, str]) -> bool:
    """Whether a child was built from the current spec. Resizing or moving a pool outdates nothing else."""
    if annotations.get(GENERATION_ANNOTATION) == str(run.metadata.generation):
        return True
    return SPEC_ANNOTATION in annotations and annotations[SPEC_ANNOTATION] == spec_digest(run)


def annotation_of(obj: Json, key: str) -> str | None:
    value: str | None = (obj["metadata"].get("annotations") or {}).get(key)
    return value
