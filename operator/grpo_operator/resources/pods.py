"""Pods that meet the `restricted` standard by default, with the user's settings laid over them."""

from collections.abc import Mapping, Sequence

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.pods import ContainerOptions, PodOptions
from grpo_api.run import Run
from grpo_operator.backends.workload import from_field
from grpo_operator.result_limit import with_result_limit
from grpo_operator.settings import Settings

USER_ID = 65532
_POD_SECURITY = {
    "runAsNonRoot": True,
    "runAsUser": USER_ID,
    "runAsGroup": USER_ID,
    "fsGroup": USER_ID,
    # Otherwise each start walks the whole volume, checkpoints and all.
    "fsGroupChangePolicy": "OnRootMismatch",
    "seccompProfile": {"type": "RuntimeDefault"},
}
_CONTAINER_SECURITY = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "readOnlyRootFilesystem": True,
}
# A mesh's proxy keeps a Job from ending, and breaks the connections between ranks.
_OUT_OF_ISTIO = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
_OUT_OF_LINKERD = {"linkerd.io/inject": "disabled"}

Variables = Mapping[str, str | Json]
"""A value, or an EnvVarSource."""

# The user has no passwd entry and no home, and many libraries want both. Their caches follow HOME.
IDENTITY = {"HOME": "/tmp", "USER": "grpo"}


def literal(text: str) -> str:
    """Keeps Kubernetes from reading $(NAME) in a user's text as a variable."""
    return text.replace("$", "$$")


def from_secret(name: str, key: str) -> Json:
    return {"secretKeyRef": {"name": name, "key": key}}


def mount(name: str, path: str, *, read_only: bool = False) -> Json:
    return {"name": f"grpo-{name}", "mountPath": path, **({"readOnly": True} if read_only else {})}


def volume(name: str, source: Json) -> Json:
    return {"name": f"grpo-{name}", **source}


def operator_pods(settings: Settings) -> Json:
    """The operator, as a peer in a NetworkPolicy."""
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": settings.operator_namespace}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": settings.operator_name}},
    }


def _present(fields: Json) -> Json:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def container(
    name: str,
    options: Sequence[ContainerOptions],
    *,
    image: str,
    command: list[str],
    env: Variables,
    mounts: list[Json],
    resources: Json,
    is_ours: bool = True,
    **fields: object,
) -> Json:
    """Later `options` win over earlier ones, and all of them over the operator's own values.

    A container whose image `is_ours` also gets the variables that our programs read.
    """
    ours: Variables = {
        **IDENTITY,
        Env.RESULT_FILE: "/dev/termination-log",
        Env.POD_IP: from_field("status.podIP"),
    }
    own = {**(ours if is_ours else {}), **env}
    variables = {
        str(key): {"name": str(key), "value" if isinstance(value, str) else "valueFrom": value}
        for key, value in own.items()
    }
    by_path = {item["mountPath"]: item for item in mounts}
    security: Json = dict(_CONTAINER_SECURITY)
    for option in options:
        image = option.image or image
        variables |= {variable.name: variable.to_json() for variable in option.env or ()}
        by_path |= {item.get("mountPath"): item for item in option.volume_mounts or ()}
        security |= option.security_context or {}
    if security.get("privileged"):  # the API server refuses the two together
        security["allowPrivilegeEscalation"] = True
    return _present(
        {
            "name": name,
            "image": image,
            "command": command,
            "env": list(variables.values()),
            "envFrom": [source for option in options for source in option.env_from or ()],
            "volumeMounts": list(by_path.values()),
            "resources": _present(resources),
            "securityContext": security,
            "terminationMessagePolicy": "FallbackToLogsOnError",
            **fields,
        }
    )


def _tolerations(run: Run, options: PodOptions, gpu_resource: str) -> list[Json]:
    """Kubernetes lets only a pod that asks for a GPU past their taint, and there may be no other node."""
    spec = run.spec
    chosen = (spec.workers.tolerations or []) if options.tolerations is None else options.tolerations
    has_gpus = spec.total_gpus or spec.reader_gpus or any(map(spec.gpus_for, spec.benchmarks))
    of_gpus = {"key": gpu_resource, "operator": "Exists", "effect": "NoSchedule"}
    return [*chosen, of_gpus] if has_gpus and of_gpus not in chosen else chosen


def template(
    run: Run,
    options: PodOptions,
    settings: Settings,
    *,
    labels: dict[str, str],
    main: Json,
    sidecars: Sequence[Json] = (),
    volumes: list[Json],
    gpu_resource: str | None = None,
    **fields: object,
) -> Json:
    pull = _present({"imagePullPolicy": options.image_pull_policy})
    secrets = [*settings.image_pull_secrets, *(secret.name for secret in options.image_pull_secrets or ())]
    annotations = {"kubectl.kubernetes.io/default-container": main["name"], **_OUT_OF_LINKERD}
    annotations |= options.annotations or {}
    # Istio also takes its switch as an annotation, which our label would overrule.
    mesh = {key: value for key, value in _OUT_OF_ISTIO.items() if key not in annotations}
    spec = {
        "automountServiceAccountToken": False,
        # A Service named "vllm" in the namespace would set VLLM_PORT, which vLLM reads as its own.
        "enableServiceLinks": False,
        "securityContext": _POD_SECURITY | (options.pod_security_context or {}),
        "initContainers": [sidecar | pull | {"restartPolicy": "Always"} for sidecar in sidecars],
        "containers": [with_result_limit(main, len(sidecars) + 1) | pull],
        "volumes": [*volumes, *(options.volumes or ())],
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(secrets)],
        "nodeSelector": options.node_selector,
        "affinity": options.affinity,
        "tolerations": _tolerations(run, options, gpu_resource or run.spec.workers.gpu_resource_name),
        "priorityClassName": options.priority_class_name,
        "runtimeClassName": options.runtime_class_name,
        **fields,
    }
    # Ours come last: the operator finds its pods by them.
    return {
        "metadata": {"labels": mesh | (options.labels or {}) | labels, "annotations": annotations},
        "spec": _present(spec),
    }


def resources(options: ContainerOptions, gpu_resource: str = "", gpus: int = 0) -> Json:
    """A ResourceQuota refuses a container that requests no CPU or no memory, so each requests both.

    No limit is made up: one that is too low would end the run.
    """
    chosen = options.resources.to_json() if options.resources else {"requests": {}, "limits": {}}
    # The spec's own count is the only one, and a GPU's request follows from its limit.
    result = {
        key: {name: n for name, n in amounts.items() if name != gpu_resource}
        for key, amounts in chosen.items()
    }
    least = {"cpu": str(gpus), "memory": f"{4 * gpus}Gi"} if gpus else {"cpu": "100m", "memory": "1Gi"}
    for name, amount in least.items():
        if name not in result["limits"]:  # or Kubernetes takes the limit as the request
            result["requests"].setdefault(name, amount)
    if gpus:
        result["limits"][gpu_resource] = gpus
    return result
