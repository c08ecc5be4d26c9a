"""An API server or another service that is down, or sheds load."""

from contextlib import contextmanager

from cluster.harness import SYSTEM, call, kubectl

API_PORT = 6443
_FLOW_CONTROL = "flowcontrol.apiserver.k8s.io/v1"


@contextmanager
def port_closed(port):
    """In the cluster's own network namespace, which this test is in."""
    rule = ("INPUT", "-p", "tcp", "--dport", port, "-j", "REJECT", "--reject-with", "tcp-reset")
    call("iptables", "-I", *rule)
    try:
        yield
    finally:
        call("iptables", "-D", *rule)


@contextmanager
def operator_throttled():
    """With no share, the API server serves one of its requests at a time and refuses the others."""
    limited = {"nominalConcurrencyShares": 0, "borrowingLimitPercent": 0, "limitResponse": {"type": "Reject"}}
    rule = {"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"], "namespaces": ["*"], "clusterScope": True}
    account = {"kind": "ServiceAccount", "serviceAccount": {"namespace": SYSTEM, "name": "grpo-operator"}}
    specs = {
        "PriorityLevelConfiguration": {"type": "Limited", "limited": limited},
        "FlowSchema": {
            "priorityLevelConfiguration": {"name": "starved"},
            "rules": [{"subjects": [account], "resourceRules": [rule]}],
        },
    }
    objects = [
        {"apiVersion": _FLOW_CONTROL, "kind": kind, "metadata": {"name": "starved"}, "spec": spec}
        for kind, spec in specs.items()
    ]
    kubectl("apply", "-f-", objects=objects)
    try:
        yield
    finally:
        kubectl("delete", "-f-", objects=objects)
