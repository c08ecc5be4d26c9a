"""Pods that meet the `restricted` standard by default, with the user's settings laid over them."""

from collections.abc import Mapping, Sequence

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.pods import ContainerOptions, PodOptions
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

Variables = Mapping[str, str | Json]
"""A value, or an EnvVarSource."""

# The user has no passwd entry and no home, and many libraries want both. Their caches follow HOME.
IDENTITY = {"HOME": "/tmp", "USER": "grpo"}


def literal(text: str) -> str:
    """Keeps Kubernetes from reading $(NAME) in a user's text as a variable."""
    return text.replace("$", "$$")


def from_field(path: str) -> Json:
    return {"fieldRef": {"fieldPath": path}}


def from_secret(name: str, key: str) -> Json:
    return {"secretKeyRef": {"name": name, "key": key}}


def mount(name: str, path: str, *, read_only: bool = False) -> Json:
    return {"name": f"grpo-{name}", "mountPath": path, **({"readOnly": True} if read_only else {})}


def volume(name: str, source: Json) -> Json:
    return {"name": f"grpo-{name}", **source}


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
    **fields: object,
) -> Json:
    """Later `options` win over earlier ones, and all of them over the operator's own values."""
    own: Variables = {
        **IDENTITY,
        Env.RESULT_FILE: "/dev/termination-log",
        Env.POD_IP: from_field("status.podIP"),
        **env,
    }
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


def template(
    options: PodOptions,
    settings: Settings,
    *,
    labels: dict[str, str],
    main: Json,
    sidecars: Sequence[Json] = (),
    volumes: list[Json],
    **fields: object,
) -> Json:
    pull = _present({"imagePullPolicy": options.image_pull_policy})
    secrets = [*settings.image_pull_secrets, *(secret.name for secret in options.image_pull_secrets or ())]
    annotations = {"kubectl.kubernetes.io/default-container": main["name"]} | (options.annotations or {})
    spec = {
        "automountServiceAccountToken": False,
        # A Service named "vllm" in the namespace would set VLLM_PORT, which vLLM reads as its own.
        "enableServiceLinks": False,
        "securityContext": _POD_SECURITY | (options.pod_security_context or {}),
        "initContainers": [sidecar | pull | {"restartPolicy": "Always"} for sidecar in sidecars],
        "containers": [main | pull],
        "volumes": [*volumes, *(options.volumes or ())],
        "imagePullSecrets": [{"name": name} for name in dict.fromkeys(secrets)],
        "nodeSelector": options.node_selector,
        "affinity": options.affinity,
        "tolerations": options.tolerations,
        "priorityClassName": options.priority_class_name,
        "runtimeClassName": options.runtime_class_name,
        **fields,
    }
    # Ours come last: the operator finds its pods by them.
    return {
        "metadata": {"labels": (options.labels or {}) | labels, "annotations": annotations},
        "spec": _present(spec),
    }


def resources(options: ContainerOptions, gpu_resource: str = "", gpus: int = 0) -> Json:
    chosen = options.resources.to_json() if options.resources else {"requests": {}, "limits": {}}
    # The spec's own count is the only one, and a GPU's request follows from its limit.
    result = {
        key: {name: n for name, n in amounts.items() if name != gpu_resource}
        for key, amounts in chosen.items()
    }
    if gpus:
        result["limits"][gpu_resource] = gpus
    return result
