"""The sandbox router of a run whose rewards, benchmarks or episodes run code."""

import math

from grpo_api.base import Json
from grpo_api.contract import Env
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.run import Run
from grpo_api.sandbox import Sandbox, SessionLimits
from grpo_api.session_pods import POD_PORT
from grpo_operator import naming
from grpo_operator.backends.workload import from_field
from grpo_operator.resources import pods, session_pods
from grpo_operator.resources.pods import Variables, from_secret, literal, mount, volume
from grpo_operator.settings import Settings

CONTAINER = "router"
PORT_NAME, POD_PORT_NAME = "http", "pods"
_PORT = 8000
_DRAIN_SECONDS = 120
_CLEARING_SECONDS = 25
_MEMORY_PER_WORKER_MIB = 1024
# An idle session with an interpreter that holds little.
_MEMORY_PER_SESSION_MIB = 16


def _settings(run: Run) -> Sandbox:
    assert isinstance(run.spec, LanguageRunSpec), "no other run has code to run"
    return run.spec.sandbox


def _sessions(run: Run) -> SessionLimits | None:
    return (_settings(run).sessions or SessionLimits()) if run.spec.uses_sessions else None


def is_managed(run: Run) -> bool:
    runs_code = run.spec.runs_code or any(benchmark.runs_code for benchmark in run.spec.benchmarks)
    return runs_code and _settings(run).existing_router is None


def name(run: Run) -> str:
    return naming.child_name(run, "sandbox")


def client_env(run: Run) -> Variables:
    existing = _settings(run).existing_router
    return {
        Env.SANDBOX_URL: literal(existing.url) if existing else f"http://{name(run)}:{_PORT}",
        Env.SANDBOX_TOKEN: from_secret(
            existing.secret_name if existing else name(run), Env.SANDBOX_TOKEN.value
        ),
    }


def _child(run: Run, kind: str, body: Json) -> Json:
    return naming.child(run, kind, name(run), naming.labels(run, "sandbox"), body)


def token_secret(run: Run, token: str) -> Json:
    return _child(run, "Secret", {"immutable": True, "stringData": {Env.SANDBOX_TOKEN.value: token}})


def _command(sandbox: Sandbox, sessions: SessionLimits | None) -> list[str]:
    options: dict[str, object] = {
        "host": f"$({Env.POD_IP})",
        "port": f"$({Env.SANDBOX_PORT})",
        "provider": sandbox.provider,
    }
    if sandbox.provider == "Builtin":
        options |= {"workers": sandbox.workers, "isolation": sandbox.isolation}
    else:
        options |= {
            "replicas": sandbox.replicas,
            "e2b-max-concurrent": sandbox.e2b.max_concurrent,
            "e2b-creations-per-second": sandbox.e2b.creations_per_second,
            **({"e2b-template": literal(sandbox.e2b.template)} if sandbox.e2b.template else {}),
        }
    if sessions:
        options |= {
            "sessions": sessions.per_replica,
            "session-memory-mib": sessions.memory_mib,
            "session-disk-mib": sessions.disk_mib,
            "session-idle-seconds": sessions.idle_seconds,
            "drain-seconds": _DRAIN_SECONDS - _CLEARING_SECONDS,
        }
    return ["python", "-m", "grpo_sandbox", *(f"--{option}={value}" for option, value in options.items())]


def _pod_flags(sandbox: Sandbox, settings: Settings) -> list[str]:
    """Each replica orders its share."""
    if (options := sandbox.pods) is None:
        return []
    return [
        f"--pods={max(1, session_pods.bound(options, settings) // sandbox.replicas)}",
        f"--warm-pods={math.ceil(options.warm / sandbox.replicas)}",
        *([f"--pod-image={options.image}"] if options.image else []),
        *(["--pod-network"] if options.network != "Loopback" else []),
    ]


def _resources(sandbox: Sandbox, sessions: SessionLimits | None) -> Json:
    if sandbox.resources:
        return pods.resources(sandbox)
    # A program that waits for a core can miss its time limit, so each worker reserves one.
    workers = sandbox.workers if sandbox.provider == "Builtin" else 0
    memory = workers * _MEMORY_PER_WORKER_MIB
    if sessions and workers:
        memory = max(memory, workers * sessions.memory_mib) + sessions.per_replica * _MEMORY_PER_SESSION_MIB
    return {"requests": {"cpu": workers or "250m", "memory": f"{512 + memory}Mi"}}


def _deployment(run: Run, settings: Settings) -> Json:
    sandbox = _settings(run)
    key = {"E2B_API_KEY": from_secret(sandbox.secret_name, "E2B_API_KEY")} if sandbox.secret_name else {}
    for_pods = {Env.ORDERS_TOKEN.value: from_field("metadata.uid")} if sandbox.pods else {}
    ports = {PORT_NAME: _PORT, **({POD_PORT_NAME: POD_PORT} if sandbox.pods else {})}
    router = pods.container(
        CONTAINER,
        [sandbox],
        image=settings.sandbox_image,
        command=[*_command(sandbox, _sessions(run)), *_pod_flags(sandbox, settings)],
        env={
            Env.SANDBOX_PORT: str(_PORT),
            Env.SANDBOX_TOKEN: client_env(run)[Env.SANDBOX_TOKEN],
            **key,
            **for_pods,
        },
        mounts=[mount("scratch", "/tmp")],
        resources=_resources(sandbox, _sessions(run)),
        ports=[{"name": name, "containerPort": number} for name, number in ports.items()],
        readinessProbe={
            "httpGet": {"path": "/readyz", "port": PORT_NAME},
            "periodSeconds": 3,
            "timeoutSeconds": 5,
        },
        livenessProbe={
            "httpGet": {"path": "/healthz", "port": PORT_NAME},
            "timeoutSeconds": 10,
            "failureThreshold": 12,
        },
    )
    template = pods.template(
        run,
        sandbox,
        settings,
        labels=naming.labels(run, "sandbox"),
        main=router,
        volumes=[volume("scratch", {"emptyDir": {}})],
        terminationGracePeriodSeconds=_DRAIN_SECONDS,
    )
    spec = {
        "replicas": sandbox.replicas,
        "selector": {"matchLabels": naming.selector(run, "sandbox")},
        # No surge: each replica takes its share of the E2B account, and one more would pass the whole.
        "strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}},
        "template": template,
    }
    return _child(run, "Deployment", {"spec": spec})


def _network_policy(run: Run, settings: Settings) -> Json:
    """Only the run's own pods may call the router. It may call nothing, or with E2B only DNS and HTTPS."""
    outside = [("UDP", 53), ("TCP", 53), ("TCP", 443)] if _settings(run).provider == "E2B" else []
    own_pods: Json = {"matchLabels": {naming.UID_LABEL: run.metadata.uid}}
    peers = {_PORT: [{"podSelector": own_pods}]}
    if _settings(run).pods:
        own_pods["matchExpressions"] = [
            {"key": naming.COMPONENT_LABEL, "operator": "NotIn", "values": ["session"]}
        ]
        peers[_PORT].append(pods.operator_pods(settings))
        peers[POD_PORT] = [{"podSelector": {"matchLabels": naming.selector(run, "session")}}]
    spec = {
        "podSelector": {"matchLabels": naming.selector(run, "sandbox")},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": each, "ports": [{"protocol": "TCP", "port": n}]} for n, each in peers.items()],
        **({"egress": [{"ports": [{"protocol": p, "port": n} for p, n in outside]}]} if outside else {}),
    }
    return _child(run, "NetworkPolicy", {"spec": spec})


def objects(run: Run, settings: Settings) -> list[Json]:
    """All but the token. Each carries a hash of itself."""
    if not is_managed(run):
        return []
    service = {"selector": naming.selector(run, "sandbox"), "ports": [{"name": PORT_NAME, "port": _PORT}]}
    built = [
        _network_policy(run, settings),
        _child(run, "Service", {"spec": service}),
        _deployment(run, settings),
    ]
    if options := _settings(run).pods:
        built.insert(0, session_pods.network_policy(run, options))
    return list(map(naming.hashed, built))
