"""Every kind of object in the API group."""

from grpo_api.run import RUNS, Resource
from grpo_api.sweep import GRPOSweep

SWEEP = "GRPOSweep"
RESOURCES: dict[str, type[Resource]] = {**RUNS, SWEEP: GRPOSweep}


def plural(kind: str) -> str:
    return f"{kind.lower()}s"
