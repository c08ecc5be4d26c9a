"""How a router gets pods for its sessions, though it holds no API token.

Twice a second the operator posts a `PodReport` to each router, which answers with its `PodOrders`. The
operator makes the pods that are ordered, and deletes the rest. Its bearer token is the uid of the router's
pod, which only those who can read that pod know.

A pod then connects to its router's `POD_PORT`, and shows its order's ticket, which works once.
"""

import re
from typing import Annotated, Literal

from pydantic import Field

from grpo_api.base import Document

ORDERS_PATH = "/v1/pod-orders"
POD_PORT = 8001
MAX_ORDERS = 4096
MAX_DOCUMENT_BYTES = 8 << 20
MAX_MESSAGE_CHARS = 1000
TICKET_CHARS = 32

KIT_PATH = "/.grpo"
"""Where an init container leaves the program that serves the session, with all that it needs."""
KIT_COMMAND = (
    *(f"{KIT_PATH}/loader", "--library-path", f"{KIT_PATH}/libraries", f"{KIT_PATH}/python"),
    *("-I", "-S", "-B", "-X", "utf8", "-c", "from grpo_sandbox.pod.server import main; main()"),
)

_IMAGE = r"^[A-Za-z0-9][A-Za-z0-9._:/@-]*$"
_MAX_IMAGE_CHARS = 512
ImageName = Annotated[str, Field(max_length=_MAX_IMAGE_CHARS, pattern=_IMAGE, examples=["python:3.12"])]
OrderId = Annotated[str, Field(pattern=r"^[0-9a-f]{12}$")]


def is_image_name(text: str) -> bool:
    return len(text) <= _MAX_IMAGE_CHARS and re.fullmatch(_IMAGE, text) is not None


class PodOrder(Document):
    id: OrderId
    image: ImageName
    ticket: Annotated[str, Field(pattern=f"^[0-9a-f]{{{TICKET_CHARS}}}$")] | None = None
    """None once the pod has connected. It is then kept, and never made again."""


class PodOrders(Document):
    orders: list[PodOrder] = Field(max_length=MAX_ORDERS)


State = Literal["Live", "Blocked", "BadImage", "Refused", "OutOfMemory", "OutOfDisk", "Lost"]


class PodState(Document):
    """`Live`: it starts or runs. `Blocked`: it may yet start. `Refused`: no pod of this run ever will.

    The last three have ended: by the session's own doing, or else by anything else.
    """

    state: State
    message: str = Field("", max_length=MAX_MESSAGE_CHARS)


class PodReport(Document):
    pods: dict[OrderId, PodState]
    """An order that is missing has no pod yet, or no longer."""
