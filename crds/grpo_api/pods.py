"""What users can set on the pods and containers of a run."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StringConstraints

from grpo_api.base import ApiModel, Json, ObjectName, Rule, ShortText

QUANTITY = r"^([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][0-9]{1,2})?$"
Size = Annotated[
    str, Field(max_length=32, pattern=r"^[1-9][0-9]*(\.[0-9]+)?([KMGTP]i|[kMGTP])$", examples=["16Gi"])
]
Quantity = Annotated[
    Annotated[int, Field(ge=0)] | Annotated[str, StringConstraints(max_length=32, pattern=QUANTITY)],
    Field(examples=["500m", "16Gi", 4]),
]
Image = Annotated[str, Field(min_length=1, max_length=512)]
Labels = Annotated[dict[str, Annotated[str, Field(max_length=63)]], Field(max_length=64)]

SECRET_VARIABLES = ("E2B_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "READER_API_KEY", "WANDB_API_KEY")


class EnvVar(ApiModel):
    """An environment variable, as in a container."""

    name: ShortText = Field(description="Name of the variable.")
    value: str | None = Field(None, max_length=32768, description="Its value.")
    value_from: Json | None = Field(None, description="A Kubernetes EnvVarSource, such as `secretKeyRef`.")

    rules: ClassVar = (
        Rule["EnvVar"](
            cel=f"!has(self.value) || !(self.name in {list(SECRET_VARIABLES)})",
            is_broken=lambda variable: variable.value is not None and variable.name in SECRET_VARIABLES,
            message="a token must not be written into the spec; "
            "put it in a Secret and use valueFrom.secretKeyRef",
            field="value",
        ),
    )


class Resources(ApiModel):
    """Requests and limits, as in a container."""

    requests: dict[str, Quantity] = Field({}, max_length=16, description="Resources reserved for it.")
    limits: dict[str, Quantity] = Field({}, max_length=16, description="Resources that it may not pass.")


class SecretName(ApiModel):
    """A Secret in the run's namespace."""

    name: ObjectName = Field(description="Name of the Secret.")


def _objects(description: str) -> Any:
    return Field(None, max_length=64, description=description)


class ContainerOptions(ApiModel):
    """Settings of one container."""

    image: Image | None = Field(
        None, description="Container image. Defaults to the one that the chart names."
    )
    resources: Resources | None = Field(
        None, description="CPU, memory and extra resources such as RDMA devices. GPUs are added for you."
    )
    env: list[EnvVar] | None = Field(
        None, max_length=128, description="Environment variables. They override the operator's own."
    )
    env_from: list[Json] | None = _objects("Kubernetes EnvFromSources.")
    volume_mounts: list[Json] | None = _objects("Kubernetes VolumeMounts for the pod's `volumes`.")
    security_context: Json | None = Field(
        None, description="A Kubernetes SecurityContext. Each key replaces that of the `restricted` default."
    )


class PodOptions(ContainerOptions):
    """Settings of a pod and its main container."""

    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = Field(
        None, description="When the kubelet pulls the pod's images."
    )
    image_pull_secrets: list[SecretName] | None = Field(
        None, max_length=16, description="Secrets for private registries, beside those that the chart names."
    )
    labels: Labels | None = Field(None, description="Labels of the pods.")
    annotations: dict[str, Annotated[str, Field(max_length=32768)]] | None = Field(
        None, max_length=64, description="Annotations of the pods."
    )
    volumes: list[Json] | None = _objects("Kubernetes Volumes. Names that start with `grpo-` are taken.")
    pod_security_context: Json | None = Field(
        None,
        description="A Kubernetes PodSecurityContext. Each key replaces that of the `restricted` default.",
    )
    node_selector: Labels | None = Field(None, description="Labels that the node must have.")
    affinity: Json | None = Field(None, description="A Kubernetes Affinity.")
    tolerations: list[Json] | None = _objects("Kubernetes Tolerations.")
    priority_class_name: ObjectName | None = Field(None, description="PriorityClass of the pods.")
    runtime_class_name: ObjectName | None = Field(None, description="RuntimeClass of the pods.")
