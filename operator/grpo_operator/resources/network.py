"""The NetworkPolicies that close a run's pods to others, since PyTorch's ports trust whoever connects."""

from grpo_api.base import Json
from grpo_api.run import Run
from grpo_operator import naming
from grpo_operator.resources import pool
from grpo_operator.resources.pods import operator_pods
from grpo_operator.resources.trainer import PROGRESS_PORT
from grpo_operator.settings import Settings

# Policies add up, and the router and a pool have narrower ones of their own.
_GUARDED: tuple[naming.Component, ...] = ("trainer", "preflight", "job")


def _pods(run: Run, component: naming.Component) -> Json:
    return {"podSelector": {"matchLabels": naming.selector(run, component)}}


def _from(peer: Json, port: int) -> Json:
    return {"from": [peer], "ports": [{"protocol": "TCP", "port": port}]}


def _policy(run: Run, suffix: str, guarded: Json, ingress: list[Json]) -> Json:
    name, labels = naming.child_name(run, suffix), naming.labels(run, "network")
    spec = guarded | {"policyTypes": ["Ingress"], "ingress": ingress}
    return naming.hashed(naming.child(run, "NetworkPolicy", name, labels, {"spec": spec}))


def objects(run: Run, settings: Settings) -> list[Json]:
    """The policies, unless the admin wants none. Each carries a hash of itself."""
    if not settings.network_policies:
        return []
    guarded = {
        "podSelector": {
            "matchLabels": {naming.UID_LABEL: run.metadata.uid},
            "matchExpressions": [{"key": naming.COMPONENT_LABEL, "operator": "In", "values": list(_GUARDED)}],
        }
    }
    # gloo, NCCL and the gates of sidecars listen on random ports.
    ingress = [{"from": [_pods(run, "trainer")]}, _from(operator_pods(settings), PROGRESS_PORT)]
    if not pool.of(run):
        return [_policy(run, "network", guarded, ingress)]
    return [
        _policy(run, "network", guarded, [*ingress, _from(_pods(run, "pool"), pool.LEADER_PORT)]),
        _policy(run, "pool", _pods(run, "pool"), [_from(_pods(run, "trainer"), pool.SERVER_PORT)]),
    ]
