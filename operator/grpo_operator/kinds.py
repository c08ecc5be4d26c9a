"""The kinds of object that the operator touches, and where the API server keeps them."""

from dataclasses import dataclass

from grpo_api import API_VERSION
from grpo_api.kinds import RESOURCES, plural


@dataclass(frozen=True)
class Kind:
    api_version: str
    plural: str

    @property
    def root(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def path(self, namespace: str | None, name: str = "") -> str:
        """None stands for all namespaces."""
        scope = "" if namespace is None else f"/namespaces/{namespace}"
        return f"{self.root}{scope}/{self.plural}/{name}".rstrip("/")


KINDS = {
    **{kind: Kind(API_VERSION, plural(kind)) for kind in RESOURCES},
    "ConfigMap": Kind("v1", "configmaps"),
    "Deployment": Kind("apps/v1", "deployments"),
    "Event": Kind("v1", "events"),
    "Job": Kind("batch/v1", "jobs"),
    "JobSet": Kind("jobset.x-k8s.io/v1alpha2", "jobsets"),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
    "PersistentVolumeClaim": Kind("v1", "persistentvolumeclaims"),
    "Pod": Kind("v1", "pods"),
    "PyTorchJob": Kind("kubeflow.org/v1", "pytorchjobs"),
    "Secret": Kind("v1", "secrets"),
    "Service": Kind("v1", "services"),
}

# Secrets and Events are only ever created.
OBSERVED_KINDS = tuple(kind for kind in KINDS if kind not in (*RESOURCES, "Event", "Secret"))
