"""Decides which pods a router orders, by the protocol in `grpo_api.session_pods`. It does no I/O."""

import secrets
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from grpo_api.session_pods import TICKET_CHARS, PodOrder, PodOrders, PodReport, PodState
from grpo_sandbox import metrics

Stage = Literal["Starting", "Ready", "Taken"]
ENDED = ("OutOfMemory", "OutOfDisk", "Lost")

# A client that is sent off in an outage comes back within seconds, and should find its pod still under way.
SPARE_SECONDS = 30
OPERATOR_SECONDS = 15
_REST_SECONDS = {"BadImage": 60, "Refused": 60}
_SHORT_REST_SECONDS = 5
# The kubelet shows a pod that lacks a volume or an address just as one whose image it still pulls.
_START_MINUTES = 10


@dataclass(eq=False)
class Pod:
    image: str
    ordered_at: float
    needed_at: float
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    ticket: str | None = field(default_factory=lambda: secrets.token_hex(TICKET_CHARS // 2))
    stage: Stage = "Starting"
    state: PodState | None = None
    """What the operator last said. None if it saw no such pod."""
    link: Any = None
    """Its connection, which has `close`."""

    @property
    def is_blocked(self) -> bool:
        return self.state is not None and self.state.state == "Blocked"


class PodPool:
    """Each pod serves one session. Waiting sessions come first, and warm pods take the room that is left."""

    def __init__(
        self, capacity: int, warm: int, default_image: str, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.capacity, self.default_image = capacity, default_image
        self.warm, self._warm_image = warm, default_image
        self.waiting = Counter[str]()
        """Sessions with no pod yet, by image."""
        self.reports = 0
        self.on_change: Callable[[], None] = lambda: None
        self._clock = clock
        self._pods: dict[str, Pod] = {}
        self._failures: dict[str, tuple[PodState, float]] = {}
        """By image: why its last pod did not start, and until when no other is ordered."""
        self._reported_at = clock()
        for stage in get_args(Stage):
            metrics.SESSION_PODS.labels(stage).set_function(lambda s=stage: len(self._at(s)))  # type: ignore[misc]

    def _at(self, *stages: Stage) -> list[Pod]:
        return [pod for pod in self._pods.values() if pod.stage in stages]

    def exchange(self, report: PodReport) -> PodOrders:
        self._reported_at, self.reports = self._clock(), self.reports + 1
        for pod in list(self._pods.values()):
            state = pod.state = report.pods.get(pod.id)
            if state and pod.stage != "Taken" and state.state not in ("Live", "Blocked"):
                self.fail(pod, state)
        self._balance()
        self.on_change()
        orders = [PodOrder(id=pod.id, image=pod.image, ticket=pod.ticket) for pod in self._pods.values()]
        return PodOrders(orders=orders)

    def _balance(self) -> None:
        now = self._clock()
        self._failures = {image: it for image, it in self._failures.items() if it[1] > now - SPARE_SECONDS}
        free = sorted(self._at("Ready", "Starting"), key=lambda pod: pod.stage != "Ready")
        room = self.capacity - len(self._at("Taken"))
        # Warm pods may hold the very quota or nodes that a pod of another image waits for.
        is_crowded = any(pod.image != self._warm_image and pod.is_blocked for pod in self._at("Starting"))
        warm = [self._warm_image] * self.warm if self._warm_image and not is_crowded else []
        images = [*self.waiting.elements(), *warm]
        missing = Counter([image for image in images if not self._is_resting(image)][:room])
        spare = []
        for pod in free:
            if missing[pod.image]:
                missing[pod.image] -= 1
                pod.needed_at = now
            else:
                spare.append(pod)
        excess = len(free) + missing.total() - room
        for place, pod in enumerate(sorted(spare, key=lambda pod: pod.needed_at)):
            is_in_the_way = place < excess or (is_crowded and pod.image == self._warm_image)
            if is_in_the_way or now - pod.needed_at > SPARE_SECONDS:
                self.drop(pod)
        for image in missing.elements():
            pod = Pod(image, ordered_at=now, needed_at=now)
            self._pods[pod.id] = pod

    def _is_resting(self, image: str) -> bool:
        return image in self._failures and self._failures[image][1] > self._clock()

    def redeem(self, ticket: bytes) -> Pod | None:
        for pod in self._pods.values():
            if pod.ticket and secrets.compare_digest(pod.ticket.encode(), ticket):
                pod.ticket = None
                return pod
        return None

    def admit(self, pod: Pod) -> None:
        pod.stage = "Ready"
        self._failures.pop(pod.image, None)
        self.on_change()

    def fail(self, pod: Pod, state: PodState) -> None:
        """For a pod that has served no session. One that had become ready says nothing of its image."""
        if self.drop(pod) and pod.stage == "Starting":
            rest = _REST_SECONDS.get(state.state, _SHORT_REST_SECONDS)
            self._failures[pod.image] = (state, self._clock() + rest)
            self.on_change()

    def drop(self, pod: Pod) -> bool:
        """False if it had been dropped already."""
        if pod.link:
            pod.link.close()
        return self._pods.pop(pod.id, None) is not None

    def take(self, image: str) -> Pod | None:
        self._warm_image = self.default_image or image
        for pod in self._at("Ready"):
            if pod.image == image:
                pod.stage = "Taken"
                return pod
        return None

    @property
    def is_any_taken(self) -> bool:
        return bool(self._at("Taken"))

    def obstacle(self, image: str) -> PodState | None:
        """Why no pod of this image is on its way, if none is."""
        if self._clock() - self._reported_at > OPERATOR_SECONDS:
            return PodState(state="Blocked", message="The operator, which makes the pods, is not in touch.")
        failure = self._failures[image][0] if image in self._failures else None
        if failure and (self._is_resting(image) or failure.state in ENDED):
            return failure
        # The operator tries only so many orders in a pass, and says nothing of the rest.
        pods = [pod for pod in self._at("Starting") if pod.image == image and pod.state]
        if not pods:
            return None
        if all(pod.is_blocked for pod in pods):
            return pods[0].state
        if all(self._clock() - pod.ordered_at > 60 * _START_MINUTES for pod in pods):
            message = f"A pod of {image} has not started in {_START_MINUTES} minutes. Its events say why."
            return PodState(state="Blocked", message=message)
        return None
