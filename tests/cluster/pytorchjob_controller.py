"""A stand-in for the controller of Kubeflow's training-operator 1.9, as far as our jobs use it."""

import copy
import json
import re

_LOOKUP = (
    "import socket, sys, time\n"
    "for _ in range(100):\n"
    "    try: sys.exit(not socket.gethostbyname(sys.argv[1]))\n"
    "    except OSError: time.sleep(2)\n"
    "sys.exit(1)"
)
_TIME = "2026-01-01T00:00:00Z"


def _admit(job):
    """Its webhook."""
    roles = job["spec"]["pytorchReplicaSpecs"]
    assert re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", job["metadata"]["name"])
    assert set(roles) <= {"Master", "Worker"}
    assert roles["Master"]["replicas"] == 1
    for role in roles.values():
        assert "pytorch" in [container["name"] for container in role["template"]["spec"]["containers"]]


def _replica(job, role, index):
    roles, job_name = job["spec"]["pytorchReplicaSpecs"], job["metadata"]["name"]
    template = copy.deepcopy(roles[role]["template"])
    spec, master = template["spec"], f"{job_name}-master-0"
    (main,) = (container for container in spec["containers"] if container["name"] == "pytorch")
    (port,) = (port["containerPort"] for port in main["ports"] if port["name"] == "pytorchjob-port")
    nodes, rank = sum(each["replicas"] for each in roles.values()), index + (role == "Worker")
    variables = {
        "MASTER_ADDR": master,
        "PET_MASTER_ADDR": master,
        "MASTER_PORT": port,
        "PET_MASTER_PORT": port,
        "RANK": rank,
        "PET_NODE_RANK": rank,
        "WORLD_SIZE": nodes * int(job["spec"]["nprocPerNode"]),
        "PET_NNODES": nodes,
        "PET_NPROC_PER_NODE": job["spec"]["nprocPerNode"],
    }
    for container in spec["containers"]:
        container["env"] += [{"name": name, "value": str(value)} for name, value in variables.items()]
    spec["restartPolicy"] = roles[role]["restartPolicy"]
    if role == "Worker":
        # Like the real one, it has no security context of its own.
        wait = {"name": "init-pytorch", "image": main["image"], "command": ["python", "-c", _LOOKUP, master]}
        wait["resources"] = {
            "requests": {"cpu": "50m", "memory": "10Mi"},
            "limits": {"cpu": "100m", "memory": "20Mi"},
        }
        spec["initContainers"] = [*spec.get("initContainers", ()), wait]
    own = {
        "job-name": job_name,
        "operator-name": "pytorchjob-controller",
        "replica-type": role.lower(),
        "replica-index": str(index),
        **({"job-role": "master"} if role == "Master" else {}),
    }
    labels = {f"training.kubeflow.org/{key}": value for key, value in own.items()}
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {
        "name": job_name,
        "uid": job["metadata"]["uid"],
    }
    metadata = {
        "name": f"{job_name}-{role.lower()}-{index}",
        "ownerReferences": [owner | {"controller": True}],
    }
    pod_metadata = template["metadata"] | metadata | {"labels": template["metadata"]["labels"] | labels}
    service = {"clusterIP": "None", "selector": labels, "ports": [{"name": "pytorchjob-port", "port": port}]}
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod_metadata, "spec": spec},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata | {"labels": labels}, "spec": service},
    ]


def reconcile(team):
    """One pass over the namespace's PyTorchJobs."""
    for job in team.get("pytorchjobs"):
        _admit(job)
        name = job["metadata"]["name"]
        pods = team.get("pods", "-l", f"training.kubeflow.org/job-name={name}")
        phases = {pod["metadata"]["name"]: pod["status"]["phase"] for pod in pods}
        for role, replicas in job["spec"]["pytorchReplicaSpecs"].items():
            for index in range(replicas["replicas"]):
                if f"{name}-{role.lower()}-{index}" not in phases:
                    team.apply(*_replica(job, role, index))
        state = phases.get(f"{name}-master-0", "Pending")
        state = "Failed" if "Failed" in phases.values() else state.replace("Pending", "Created")
        conditions = [{"type": state, "status": "True", "lastTransitionTime": _TIME}]
        patch = json.dumps({"status": {"conditions": conditions}})
        team.kubectl("patch", f"pytorchjob/{name}", "--subresource=status", "--type=merge", "-p", patch)
