"""Parses the runs that the API server holds. Checking a spec costs more than all the rest of a pass."""

import json
from functools import lru_cache

from pydantic import ValidationError

from grpo_api.base import Json
from grpo_api.run import Metadata, Run
from grpo_api.status import Status
from grpo_api.validation import parse_run

# Enough for the runs that are polled at one time.
KEPT_SPECS = 2048


@lru_cache(KEPT_SPECS)
def _checked(text: str) -> Run:
    document = json.loads(text)
    return parse_run(document, document["metadata"]["name"])


def parse_stored(raw: Json) -> Run:
    """As `parse_run`."""
    name, status = raw["metadata"]["name"], raw.get("status")
    checked = _checked(
        json.dumps({key: raw[key] for key in ("apiVersion", "kind", "spec")} | {"metadata": {"name": name}})
    )
    try:
        own = {
            "metadata": Metadata.model_validate(raw["metadata"]),
            "status": None if status is None else Status.model_validate(status),
        }
    except ValidationError:
        return parse_run(raw, name)  # for its message
    return checked.model_copy(update=own)
