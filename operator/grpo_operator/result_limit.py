"""Shares the room for termination messages among a pod's containers."""

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.reports import result_limit

# Webhooks add containers that the operator never sees, such as those that fetch secrets or mount buckets.
_INJECTED_CONTAINERS = 2


def with_result_limit(main: Json, containers: int) -> Json:
    """Tells the main container of a pod with that many how long its termination message may be."""
    limit = {"name": Env.RESULT_BYTES.value, "value": str(result_limit(containers + _INJECTED_CONTAINERS))}
    return main | {"env": [*(each for each in main["env"] if each["name"] != Env.RESULT_BYTES), limit]}
