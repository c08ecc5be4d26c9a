"""A session's pod, and the NetworkPolicy around all of a run's."""

from grpo_api.base import Json
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.pods import ContainerOptions, Resources
from grpo_api.run import Run
from grpo_api.sandbox import Sandbox, SessionPods
from grpo_api.session_pods import KIT_COMMAND, KIT_PATH, POD_PORT, PodOrder
from grpo_operator import naming
from grpo_operator.resources import pods
from grpo_operator.settings import Settings
from grpo_operator.views import Pod

CONTAINER = "session"
_MEMORY_VARIABLE = "GRPO_MEMORY_BYTES"
# What package managers and archives need of root. The `baseline` standard allows them all.
_ROOT_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "SETGID", "SETUID"]
_NOT_PUBLIC = {
    "0.0.0.0/0": ["10.0.0.0/8", "100.64.0.0/10", "169.254.0.0/16", "172.16.0.0/12", "192.168.0.0/16"],
    "::/0": ["fc00::/7", "fe80::/10"],
}


def sandbox_of(run: Run) -> Sandbox | None:
    """The run's sandbox, if it has pods."""
    return run.spec.sandbox if isinstance(run.spec, LanguageRunSpec) and run.spec.sandbox.pods else None


def bound(options: SessionPods, settings: Settings) -> int:
    return min(options.max, settings.max_session_pods)


def _resources(options: SessionPods) -> Json:
    """Unlike our other pods, it always has limits: the model decides what it uses."""
    chosen = options.resources or Resources()
    limits = {
        "memory": chosen.requests.get("memory", "2Gi"),
        "ephemeral-storage": chosen.requests.get("ephemeral-storage", "10Gi"),
    }
    least = {"cpu": "1", "ephemeral-storage": "1Gi"}
    requests = {name: amount for name, amount in least.items() if name not in chosen.limits}
    return {"requests": requests | chosen.requests, "limits": limits | chosen.limits}


def _main(options: SessionPods, order: PodOrder, host: str) -> Json:
    as_root = {"capabilities": {"drop": ["ALL"], "add": _ROOT_CAPABILITIES}} if options.root else {}
    return pods.container(
        CONTAINER,
        [
            ContainerOptions(security_context={"readOnlyRootFilesystem": False, **as_root}),
            options.model_copy(update={"image": None}),
        ],
        image=order.image,
        command=[*KIT_COMMAND, host, str(POD_PORT), str(order.ticket), f"$({_MEMORY_VARIABLE})"],
        env={_MEMORY_VARIABLE: {"resourceFieldRef": {"resource": "limits.memory"}}},
        mounts=[pods.mount("kit", KIT_PATH, read_only=True)],
        resources=_resources(options),
        is_ours=False,
    )


def pod(run: Run, router: Pod, order: PodOrder, settings: Settings) -> Json:
    """Its router owns it, so it goes when the router does."""
    sandbox = sandbox_of(run)
    assert sandbox is not None
    options = sandbox.pods
    assert options is not None
    secrets = [*(options.image_pull_secrets or ()), *(sandbox.image_pull_secrets or ())]
    template = pods.template(
        run,
        options.model_copy(update={"image_pull_secrets": secrets}),
        settings,
        labels=naming.labels(run, "session") | {naming.ORDER_LABEL: order.id},
        main=_main(options, order, router.ip or ""),
        volumes=[pods.volume("kit", {"emptyDir": {}})],
        restartPolicy="Never",
        terminationGracePeriodSeconds=1,
    )
    metadata, spec = template["metadata"], template["spec"]
    user = {"runAsNonRoot", "runAsUser", "runAsGroup"}
    kit = pods.container(
        "kit",
        [ContainerOptions(security_context={k: v for k, v in spec["securityContext"].items() if k in user})],
        image=sandbox.image or settings.sandbox_image,
        command=["python", "-m", "grpo_sandbox.pod.kit", KIT_PATH],
        env={},
        mounts=[pods.mount("kit", KIT_PATH)],
        resources=_resources(options),
    )
    if options.root:
        own = user - set(options.pod_security_context or ())
        spec["securityContext"] = {k: v for k, v in spec["securityContext"].items() if k not in own}
    pull = {"imagePullPolicy": sandbox.image_pull_policy} if sandbox.image_pull_policy else {}
    spec["initContainers"] = [kit | pull]
    built = naming.child(run, "Pod", name(run, order.id), metadata["labels"], {"spec": spec}, owned=False)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": router.name, "uid": router.uid}
    built["metadata"] |= {"annotations": metadata["annotations"], "ownerReferences": [owner]}
    return built


def name(run: Run, order: str) -> str:
    return naming.child_name(run, f"s-{order}")


def network_policy(run: Run, options: SessionPods) -> Json:
    """Nothing may call them. They may call their routers, and what `network` allows."""
    egress: list[Json] = [
        {
            "to": [{"podSelector": {"matchLabels": naming.selector(run, "sandbox")}}],
            "ports": [{"protocol": "TCP", "port": POD_PORT}],
        }
    ]
    if options.network == "Any":
        egress = [{}]
    elif options.network == "Internet":
        egress += [
            {"ports": [{"protocol": protocol, "port": 53} for protocol in ("UDP", "TCP")]},
            {"to": [{"ipBlock": {"cidr": cidr, "except": rest}} for cidr, rest in _NOT_PUBLIC.items()]},
        ]
    spec = {
        "podSelector": {"matchLabels": naming.selector(run, "session")},
        "policyTypes": ["Ingress", "Egress"],
        "egress": egress,
    }
    labels = naming.labels(run, "sandbox")
    return naming.child(run, "NetworkPolicy", naming.child_name(run, "sessions"), labels, {"spec": spec})
