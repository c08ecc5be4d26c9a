"""The part of a spec that says where the model's programs run."""

from typing import ClassVar, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from grpo_api.base import ApiModel, ObjectName, Rule, ShortText
from grpo_api.modes import Mode
from grpo_api.pods import PodOptions
from grpo_api.session_pods import ImageName


class E2B(ApiModel):
    """The limits of the E2B account. The router's replicas share them."""

    max_concurrent: int = Field(20, ge=1, le=10000, description="Sandboxes that may exist at once.")
    creations_per_second: float = Field(1.0, gt=0, le=1000, description="Sandboxes that may start a second.")
    template: ShortText | None = Field(None, description="The sandbox template. Defaults to the SDK's.")


class ExistingRouter(ApiModel):
    """A router that is already running."""

    url: str = Field(
        max_length=1024,
        pattern=r"^https?://[^@\s]+$",
        examples=["http://router.tools:8000"],
        description="Its address, with no credentials.",
    )
    secret_name: ObjectName = Field(description="A Secret whose key `GRPO_SANDBOX_TOKEN` holds its token.")


class SessionLimits(ApiModel):
    """The limits of the sessions in which episodes run commands."""

    per_replica: int = Field(
        128, ge=1, le=4096, description="Sessions that each router pod holds. More wait."
    )
    memory_mib: int = Field(1024, ge=64, le=65536, description="Memory for all of a session's processes.")
    disk_mib: int = Field(256, ge=1, le=65536, description="Size of all of a session's files.")
    idle_seconds: int = Field(
        3600, ge=1, le=86400, description="A session with no call for this long expires, as an outage."
    )


class SessionPods(PodOptions):
    """Sessions in pods, for work that needs an image's files and tools. Each pod serves one session."""

    image: ImageName | None = Field(
        None, description="The image of a session that names none. Default: such a session is not a pod."
    )
    max: int = Field(32, ge=1, le=4096, description="Pods that may exist at once, the warm ones included.")
    warm: int = Field(
        4,
        ge=0,
        le=4096,
        description="Pods that wait for a session: of `image`, or else of the last that was asked for.",
    )
    network: Literal["Loopback", "Internet", "Any"] = Field(
        "Loopback",
        description="What commands can reach. Internet: DNS and public addresses, where the cluster enforces "
        "NetworkPolicies. Any: the cluster too.",
    )
    root: bool = Field(
        False,
        description="Run as the image's own user, even if that is root. A `restricted` namespace refuses it.",
    )


class Sandbox(PodOptions):
    """The router that runs programs for code rewards, and holds sessions. A run with neither gets none."""

    provider: Literal["Builtin", "E2B"] = Field("Builtin", description="Where programs run.")
    secret_name: ObjectName | None = Field(
        None, description="For E2B: a Secret whose key `E2B_API_KEY` holds the key. Only the router gets it."
    )
    e2b: E2B = Field(E2B(), alias="e2b", description="Limits of the E2B account.")
    replicas: int = Field(2, ge=1, le=256, description="Number of router pods.")
    workers: int = Field(2, ge=1, le=256, description="For Builtin: programs that each pod runs at once.")
    isolation: Literal["Landlock", "Runtime"] = Field(
        "Landlock",
        description="For Builtin. Runtime declares that `runtimeClassName` is a sandbox such as gVisor, so "
        "that the router may run without Landlock.",
    )
    existing_router: ExistingRouter | None = Field(None, description="Use this router and start none.")
    sessions: SessionLimits | None = Field(
        None, description="Lets workflows and environments open sessions. `{}` takes the defaults."
    )
    pods: SessionPods | None = Field(
        None, description="Lets sessions be pods, from the image that the run or the task names."
    )

    rules: ClassVar = (
        Rule["Sandbox"](
            cel="(self.provider == 'E2B') == has(self.secretName)",
            is_broken=lambda sandbox: (sandbox.provider == "E2B") != (sandbox.secret_name is not None),
            message="provider E2B and secretName (a Secret holding E2B_API_KEY) go together; "
            "set both or neither",
            field="secretName",
        ),
        Rule["Sandbox"](
            cel="self.isolation != 'Runtime' || has(self.runtimeClassName)",
            is_broken=lambda sandbox: sandbox.isolation == "Runtime" and sandbox.runtime_class_name is None,
            message="isolation Runtime needs the name of a sandboxing RuntimeClass, such as gvisor",
            field="runtimeClassName",
        ),
        Rule["Sandbox"](
            cel="!has(self.existingRouter) || self.provider == 'Builtin'",
            is_broken=lambda sandbox: sandbox.existing_router is not None and sandbox.provider != "Builtin",
            message="an existing router has its own provider; remove provider or existingRouter",
            field="existingRouter",
        ),
        Rule["Sandbox"](
            cel="self.provider != 'E2B' || self.replicas <= self.e2b.maxConcurrent",
            is_broken=lambda sandbox: (
                sandbox.provider == "E2B" and sandbox.replicas > sandbox.e2b.max_concurrent
            ),
            message="each replica needs at least one sandbox; lower replicas or raise e2b.maxConcurrent",
            field="replicas",
        ),
        Rule["Sandbox"](
            cel="self.provider != 'E2B' || !has(self.sessions)"
            " || 2 * self.replicas <= self.e2b.maxConcurrent",
            is_broken=lambda sandbox: (
                sandbox.provider == "E2B"
                and sandbox.sessions is not None
                and 2 * sandbox.replicas > sandbox.e2b.max_concurrent
            ),
            message="with sessions each replica needs two sandboxes, one of them for grading; lower replicas "
            "or raise e2b.maxConcurrent",
            field="sessions",
        ),
        Rule["Sandbox"](
            cel="!has(self.pods) || self.replicas <= self.pods.max",
            is_broken=lambda sandbox: sandbox.pods is not None and sandbox.replicas > sandbox.pods.max,
            message="each replica needs at least one pod; lower replicas or raise pods.max",
            field="pods",
        ),
        Rule["Sandbox"](
            cel="!has(self.existingRouter) || !has(self.sessions) || ("
            + " && ".join(
                f"self.sessions.{name} == {value}" for name, value in SessionLimits().to_json().items()
            )
            + ")",
            is_broken=lambda sandbox: (
                sandbox.existing_router is not None and sandbox.sessions not in (None, SessionLimits())
            ),
            message="an existing router has its own limits; set them with its flags, and write sessions: {}",
            field="sessions",
        ),
    )
    modes: ClassVar = (
        Mode("e2b", "provider E2B", "self.provider == 'E2B'", lambda sandbox: sandbox.provider == "E2B"),
        Mode(
            "workers isolation",
            "provider Builtin",
            "self.provider == 'Builtin'",
            lambda sandbox: sandbox.provider == "Builtin",
        ),
        Mode(
            " ".join(["replicas", "workers", "isolation", "pods", *map(to_camel, PodOptions.model_fields)]),
            "a router of the run's own, which existingRouter replaces",
            "!has(self.existingRouter)",
            lambda sandbox: sandbox.existing_router is None,
        ),
    )
