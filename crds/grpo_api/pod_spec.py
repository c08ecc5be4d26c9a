"""The run as a pod reads it. The pod's image may be older than the operator, and must ignore nothing."""

import json

from pydantic import BaseModel, ValidationError

from grpo_api import VERSION
from grpo_api.added_fields import ADDED_FIELDS
from grpo_api.base import Json
from grpo_api.formats import NewerFormat
from grpo_api.run import RUNS, Run

_FIX = "Name a newer image, or none so that the operator's own is used, or take that out of the spec."
_MOST_NAMED = 8


def _leave_out_unused(model: BaseModel, written: Json, path: str, added: frozenset[str]) -> list[str]:
    """Removes from `written` the added fields that hold their default, and returns the other added ones."""
    used = []
    for name, field in type(model).model_fields.items():
        key, value = field.alias or name, getattr(model, name)
        if key not in written:
            continue
        own = f"{path}.{key}"
        if own in added and value == field.get_default(call_default_factory=True):
            del written[key]
            continue
        if own in added:
            used.append(own)
        if isinstance(value, BaseModel):
            used += _leave_out_unused(value, written[key], own, added)
        elif isinstance(value, list):
            for item, written_item in zip(value, written[key], strict=True):
                if isinstance(item, BaseModel):
                    used += _leave_out_unused(item, written_item, f"{own}[]", added)
    return used


def for_pod(run: Run) -> Json:
    """Writes the run for a pod. An older image can run it, unless it sets a field that the image lacks."""
    metadata = run.metadata.model_dump(include={"name", "namespace", "uid", "generation"}, exclude_none=True)
    spec = run.spec.to_json()
    if used := sorted(set(_leave_out_unused(run.spec, spec, "spec", ADDED_FIELDS[run.kind]))):
        # Images of release 0.1.0 pass over unknown fields. An annotation with no value does stop them, with
        # an error that quotes its key.
        metadata["annotations"] = {f"This image does not know {', '.join(used[:_MOST_NAMED])}. {_FIX}": None}
    document: Json = {"apiVersion": run.api_version, "kind": run.kind, "metadata": metadata, "spec": spec}
    if last := run.status and run.status.last_interruption:  # for the record of attempts on the volume
        document["status"] = {"lastInterruption": last.to_json()}
    return document


def _refusal(unknown: list[str]) -> NewerFormat:
    return NewerFormat(
        f"This image, of release {VERSION}, is older than the operator and does not know "
        f"{', '.join(unknown[:_MOST_NAMED])}. {_FIX}"
    )


def in_pod(text: bytes) -> Run:
    """Parses the run inside a pod.

    The operator has accepted the run, so whatever is refused here is newer than this image.
    """
    document = json.loads(text)
    document["metadata"].pop("annotations", None)
    if document["kind"] not in RUNS:
        raise _refusal([f"the kind {document['kind']}"])
    try:
        return RUNS[document["kind"]].model_validate(document)
    except ValidationError as error:
        unknown = [
            ("" if found["type"] == "extra_forbidden" else "this value of ")
            + ".".join(map(str, found["loc"]))
            for found in error.errors()
        ]
        raise _refusal(unknown) from None
