"""JobSet's CRD, made from the models of its OpenAPI that Kubeflow publishes, and a stand-in controller."""

import types
import typing
from datetime import datetime

from pydantic import BaseModel

_PLAIN = {str: "string", int: "integer", bool: "boolean", float: "number", datetime: "string"}
_ANYTHING = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}


def _schema(kind):
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Annotated, typing.Union, types.UnionType):
        return _schema(parts[0])
    if origin is list:
        return {"type": "array", "items": _schema(parts[0])}
    if origin is dict:
        return (
            _ANYTHING
            if parts[1] is typing.Any
            else {"type": "object", "additionalProperties": _schema(parts[1])}
        )
    if not issubclass(kind, BaseModel):
        return {"type": _PLAIN[kind]}
    if "actual_instance" in kind.model_fields:  # a quantity, or a port's name or number
        return {"x-kubernetes-int-or-string": True}
    fields = {field.alias or name: field for name, field in kind.model_fields.items()}
    return {
        "type": "object",
        "properties": {name: _schema(field.annotation) for name, field in fields.items()},
        "required": [name for name, field in fields.items() if field.is_required()],
    }


def crd():
    """It has each field's name and type, but none of the real one's defaults and rules."""
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    root = _schema(JobsetV1alpha2JobSet)
    root["properties"]["metadata"] = {"type": "object"}
    version = {"name": "v1alpha2", "served": True, "storage": True, "subresources": {"status": {}}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "jobsets.jobset.x-k8s.io"},
        "spec": {
            "group": "jobset.x-k8s.io",
            "scope": "Namespaced",
            "names": {"kind": "JobSet", "plural": "jobsets"},
            "versions": [version | {"schema": {"openAPIV3Schema": root}}],
        },
    }


def _children(jobset):
    name, (replicated,) = jobset["metadata"]["name"], jobset["spec"]["replicatedJobs"]
    owner = {key: jobset[key] for key in ("apiVersion", "kind")} | {
        "name": name,
        "uid": jobset["metadata"]["uid"],
    }
    owned, mark = (
        {"ownerReferences": [owner | {"controller": True}]},
        {"jobset.sigs.k8s.io/jobset-name": name},
    )
    job, network = replicated["template"], jobset["spec"]["network"]
    pod = job["spec"]["template"]
    pod["metadata"]["labels"] |= mark
    pod["spec"] |= {"subdomain": name} if network["enableDNSHostnames"] else {}
    service = {
        "clusterIP": "None",
        "selector": mark,
        "publishNotReadyAddresses": network["publishNotReadyAddresses"],
    }
    return [
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name, **owned}, "spec": service},
        {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": job["metadata"] | {"name": f"{name}-{replicated['name']}-0", **owned},
            "spec": job["spec"],
        },
    ]


def reconcile(team):
    """One pass over the namespace's JobSets. Kubernetes' own controller then runs their Jobs."""
    jobs = {job["metadata"]["name"]: job for job in team.get("jobs")}
    for jobset in team.get("jobsets"):
        service, wanted = _children(jobset)
        if (job := jobs.get(wanted["metadata"]["name"])) is None:
            team.apply(service, wanted)
            continue
        for ours, theirs in (("Completed", "Complete"), ("Failed", "Failed")):
            for condition in job["status"].get("conditions", ()):
                if condition["type"] == theirs and "status" not in jobset:
                    keys = ("status", "lastTransitionTime", "reason", "message")
                    jobset["status"] = {
                        "conditions": [{key: condition[key] for key in keys} | {"type": ours}]
                    }
                    team.kubectl("replace", "--subresource=status", "-f-", objects=[jobset], check=False)
