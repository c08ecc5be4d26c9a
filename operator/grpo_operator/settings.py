"""What the cluster's admin chooses for all runs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import TypeAdapter

from grpo_api import VERSION
from grpo_api.envelope import Backend


@dataclass(frozen=True)
class Settings:
    gpu_image: str = f"grpo-trainer-gpu:{VERSION}"
    cpu_image: str = f"grpo-trainer-cpu:{VERSION}"
    sandbox_image: str = f"grpo-sandbox:{VERSION}"
    image_pull_secrets: tuple[str, ...] = ()
    namespaces: tuple[str, ...] = ()
    """Empty for the whole cluster."""
    backend: Backend | None = None
    """For runs that name none."""
    poll_seconds: float = 5.0
    network_policies: bool = True
    """Whether each run's trainers and Jobs get one."""
    max_session_pods: int = 512
    """For each run, whatever its spec says."""
    operator_namespace: str = "grpo-system"
    operator_name: str = "grpo-operator"
    """The `app.kubernetes.io/name` of the operator's pods, by which such a policy lets them poll."""
    lease: tuple[str, str, str] | None = None
    """Its namespace and name, and this replica's. None for an operator that runs alone."""

    def trainer_image(self, *, on_gpu: bool) -> str:
        return self.gpu_image if on_gpu else self.cpu_image

    @classmethod
    def from_environment(cls, env: Mapping[str, str]) -> Self:
        def names(variable: str) -> tuple[str, ...]:
            return tuple(filter(None, env.get(variable, "").split(",")))

        return cls(
            gpu_image=env.get("GRPO_GPU_IMAGE", cls.gpu_image),
            cpu_image=env.get("GRPO_CPU_IMAGE", cls.cpu_image),
            sandbox_image=env.get("GRPO_SANDBOX_IMAGE", cls.sandbox_image),
            image_pull_secrets=names("GRPO_IMAGE_PULL_SECRETS"),
            namespaces=names("GRPO_NAMESPACES"),
            backend=TypeAdapter(Backend | None).validate_python(env.get("GRPO_BACKEND") or None),
            network_policies=env.get("GRPO_NETWORK_POLICIES") != "false",
            max_session_pods=int(env.get("GRPO_MAX_SESSION_PODS", cls.max_session_pods)),
            operator_namespace=env.get("GRPO_OPERATOR_NAMESPACE", cls.operator_namespace),
            operator_name=env.get("GRPO_OPERATOR_NAME", cls.operator_name),
            lease=(env["GRPO_LEASE_NAMESPACE"], env["GRPO_LEASE"], env["POD_ID"])
            if "GRPO_LEASE" in env
            else None,
            poll_seconds=float(env.get("GRPO_POLL_SECONDS", cls.poll_seconds)),
        )
