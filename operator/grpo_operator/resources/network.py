"""The NetworkPolicy that closes a run's pods to others, since PyTorch's ports trust whoever connects."""

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources.trainer import PROGRESS_PORT
from grpo_operator.settings import Settings

# Policies add up, and the router has a narrower one of its own.
_GUARDED: tuple[naming.Component, ...] = ("trainer", "preflight", "job")


def objects(run: Run, settings: Settings) -> list[Json]:
    """The policy, unless the admin wants none. It carries a hash of itself, to tell when it changes."""
    if not settings.network_policies:
        return []
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": settings.operator_name}},
    }
    spec = {
        "podSelector": {
            "matchLabels": {naming.UID_LABEL: run.metadata.uid},
            "matchExpressions": [{"key": naming.COMPONENT_LABEL, "operator": "In", "values": list(_GUARDED)}],
        },
        "policyTypes": ["Ingress"],
        "ingress": [
            # gloo and NCCL listen on random ports.
            {"from": [{"podSelector": {"matchLabels": naming.selector(run, "trainer")}}]},
            {"from": [operator], "ports": [{"protocol": "TCP", "port": PROGRESS_PORT}]},
        ],
    }
    name, labels = naming.child_name(run, "network"), naming.labels(run, "network")
    policy = naming.child(run, "NetworkPolicy", name, labels, {"spec": spec})
    return [naming.annotated(policy, naming.HASH_ANNOTATION, naming.digest(policy, 16))]
