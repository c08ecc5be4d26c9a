"""kubectl, Helm and a namespace with volumes, on the cluster that bin/with-cluster.sh starts."""

import json
import os
import subprocess
import uuid
from pathlib import Path

from support.local import condition, eventually
from support.runs import ROOT, merged, tiny_manifest

CHART = ROOT / "charts/grpo-operator"
BIN = ROOT / "tests/cluster/bin"
SYSTEM = "grpo-system"
# For work on the trainer, whose image takes minutes to load.
IS_SOURCE_MOUNTED = "GRPO_TEST_MOUNT_SOURCE" in os.environ
NODE_IP = "10.244.0.1"
# The only node has this taint, so the operator and runs with no GPU must tolerate it.
GPU_TAINT = {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
IMAGES = {"operator": "operator", "trainerCpu": "trainer-cpu", "sandbox": "sandbox"}


def call(*command, objects=(), check=True):
    text = "\n".join(map(json.dumps, objects))
    done = subprocess.run([*map(str, command)], input=text, capture_output=True, text=True, timeout=600)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def kubectl(*arguments, **options):
    return call("kubectl", *arguments, **options)


def make_namespace(name):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
    kubectl("apply", "-f-", objects=[namespace])
    eventually(lambda: kubectl("-n", name, "get", "serviceaccount/default", check=False).returncode == 0)


def install(*settings, chart=CHART, tag="dev"):
    images = [f"images.{key}=localhost/grpo-{name}:{tag}" for key, name in IMAGES.items()]
    options = [f"--set={setting}" for setting in (*images, "pollSeconds=1", *settings)]
    options.append(f"--set-json=tolerations={json.dumps([GPU_TAINT])}")
    call(
        "helm",
        "upgrade",
        "--install",
        "grpo-operator",
        chart,
        "-n",
        SYSTEM,
        "--reset-values",
        "--wait",
        *options,
    )


def leader():
    return kubectl("-n", SYSTEM, "get", "lease/grpo-operator", "-ojsonpath={.spec.holderIdentity}").stdout


def state_folder():
    return Path(os.environ["GRPO_TEST_KUBECONFIG"]).parent


def containerd(*arguments):
    node = ["nsenter", "--target", (state_folder() / "pid").read_text().strip(), "--mount"]
    call(*node, "ctr", "-n", "k8s.io", *arguments)


def signal_container(namespace, pod, name):
    """From the node, since nothing in a container can signal its first process."""
    field = "-ojsonpath={.status.containerStatuses[0].containerID}"
    container = kubectl("-n", namespace, "get", "pod", pod, field).stdout.removeprefix("containerd://")
    containerd("task", "kill", "--signal", name, container)


def signal_leader(name):
    """Returns the pod's name."""
    signal_container(SYSTEM, pod := leader(), name)
    return pod


def operator_restarts():
    counts = "-ojsonpath={.items[*].status.containerStatuses[0].restartCount}"
    return sum(map(int, kubectl("-n", SYSTEM, "get", "pods", counts).stdout.split()))


def restart_operator():
    kubectl("-n", SYSTEM, "delete", "pods", "--all")
    kubectl("-n", SYSTEM, "rollout", "status", "deployment/grpo-operator")


class Team:
    """A `restricted` namespace with a quota. With no provisioner, each volume is a folder made here."""

    def __init__(self, folder, model_dir):
        self.name, self.folder, self._model_dir = f"team-{uuid.uuid4().hex[:8]}", folder, model_dir
        self._mounts = {}
        make_namespace(self.name)
        self.add_quota("requests", {"requests.cpu": "1k", "requests.memory": "10Ti"})
        self.volume = self.add_volume()
        self.share(model_dir)
        if IS_SOURCE_MOUNTED:
            self.share(ROOT)

    def kubectl(self, *arguments, **options):
        return kubectl("-n", self.name, *arguments, **options)

    def get(self, *arguments):
        found = json.loads(self.kubectl("get", *arguments, "-ojson").stdout)
        return found.get("items", found)

    def apply(self, *objects, **options):
        return self.kubectl("apply", "-f-", objects=objects, **options)

    def add_quota(self, name, hard):
        """However large, it refuses a container that does not say how much of each it takes."""
        self.apply(
            {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": name}, "spec": {"hard": hard}}
        )
        eventually(lambda: self.get("resourcequota", name)["status"].get("used"))

    def _persistent_volume(self, path, class_name, modes=("ReadWriteOnce", "ReadWriteMany")):
        spec = {
            "capacity": {"storage": "1Ti"},
            "accessModes": list(modes),
            "storageClassName": class_name,
            "hostPath": {"path": str(path)},
        }
        metadata = {"name": f"{self.name}-{uuid.uuid4().hex[:8]}"}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})

    def add_volume(self):
        """A free volume for the next run's claim."""
        path = self.folder / uuid.uuid4().hex[:8]
        path.mkdir()
        path.chmod(0o777)
        self._persistent_volume(path, self.name)
        return path

    def claim(self, name, path, mode="ReadWriteMany"):
        self._persistent_volume(path, f"{self.name}-{name}")
        spec = {
            "accessModes": [mode],
            "storageClassName": f"{self.name}-{name}",
            "resources": {"requests": {"storage": "1Gi"}},
        }
        self.apply(
            {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
        )

    def share(self, path):
        """Pods see this folder, read-only, where it is on this machine."""
        if not path.is_relative_to(ROOT):
            call("chmod", "-R", "a+rX", path)
        if path in self._mounts.values():
            return
        self._mounts[name := f"files-{len(self._mounts)}"] = path
        self.claim(name, path)

    @property
    def mounts(self):
        return {
            "volumes": [
                {"name": name, "persistentVolumeClaim": {"claimName": name}} for name in self._mounts
            ],
            "volumeMounts": [
                {"name": name, "mountPath": str(path), "readOnly": True}
                for name, path in self._mounts.items()
            ],
        }

    def manifest(self, name="tiny", python_path=(), **spec):
        own = {
            "dataset": {"path": "data/sums.jsonl"},
            "storage": {"className": self.name},
            "workers": self.mounts | {"resources": {"requests": {"cpu": "100m"}}, "tolerations": [GPU_TAINT]},
        }
        source = [str(ROOT / folder) for folder in ("crds", "trainer")] if IS_SOURCE_MOUNTED else []
        if path := [*source, *python_path]:
            own["workers"]["env"] = [{"name": "PYTHONPATH", "value": ":".join(path)}]
        return tiny_manifest(self._model_dir, name, **merged(own, spec))

    def status(self, name="tiny"):
        return self.get("grpo", name).get("status", {})

    def until(self, holds, name="tiny", seconds=600):
        """Waits for a status. It gives up as soon as the run has ended without one."""

        def look():
            status = self.status(name)
            assert holds(status) or status.get("phase") not in ("Succeeded", "Failed"), json.dumps(status)
            return holds(status) and status

        return eventually(look, seconds, pause=0.5)

    def until_phase(self, phase, name="tiny", seconds=600):
        return self.until(lambda status: status.get("phase") == phase, name, seconds)

    def until_reason(self, reason, name="tiny"):
        return self.until(lambda status: condition(status, "Running").get("reason") == reason, name, 120)

    def run_dir(self, status):
        claim = self.get("pvc", status["storage"]["claimName"])
        path = self.get("pv", claim["spec"]["volumeName"])["spec"]["hostPath"]["path"]
        return self.folder / path / status["storage"]["folder"]

    def trainer_pod(self, index, name="tiny"):
        attempt = self.status(name)["attempt"]["name"]
        (pod,) = self.get("pods", f"-ljob-name={attempt},batch.kubernetes.io/job-completion-index={index}")
        return pod["metadata"]["name"]

    def signal(self, index, number, container="pytorch", name="tiny"):
        self.signal_pod(self.trainer_pod(index, name), number, container)

    def signal_pod(self, pod, number, container="pytorch"):
        """Signals the child of a container's first process: the rank, or the vLLM server."""
        child = f"import psutil; psutil.Process(1).children()[0].send_signal({int(number)})"
        self.kubectl("exec", pod, "-c", container, "--", "python", "-c", child, check=False)

    def describe(self):
        """For the report of a failed test."""
        looks = [("get", "sweep,grpo,sft,retriever,pods,jobs,pvc", "-owide"), ("get", "events")]
        looks += [
            ("logs", pod["metadata"]["name"], "--all-containers", "--tail=40") for pod in self.get("pods")
        ]
        operator = kubectl(
            "-n", SYSTEM, "logs", "-lapp.kubernetes.io/name=grpo-operator", "--tail=40", check=False
        ).stdout
        return "\n".join([*(self.kubectl(*look, check=False).stdout for look in looks), operator])
