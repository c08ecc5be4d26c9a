"""The wire protocol of the sandbox router's sessions.

A session is one WebSocket: `GET /v1/session`, with `Authorization: Bearer TOKEN`. A Service chooses a replica
for each connection, so every call reaches the replica that holds the session, and the session ends when the
connection does. A call is never sent again, so no command runs twice: a lost connection is a lost session.

`?image=IMAGE` asks for a pod from that image, and an empty one for the router's own provider. With neither,
the session is a pod if the router has a default image.

Each message is JSON, in a text frame. The router speaks first, with `Opened` or `Ended`. The client then
sends one `Call` at a time, and waits for its `Answer` before the next.

| Call | Answer |
| --- | --- |
| `Execute` | `Executed`, whatever the command does |
| `Write`, `Read` | `Moved`, or `FileError` |
| `EndProcesses` | `Moved`, once they are gone |
| Any, or none | `Ended`, after which the router closes |

An `Execute` that must wait for the memory or the cores that others use first gets `Queued`, and `Started`
when that wait is over. `Queued` also comes before `Opened`, now and then, while a pod starts.

The router sends a pong every `HEARTBEAT_SECONDS`, so a client sets a time-out on silence. It answers the
client's close frame once the session's processes and files are gone.
"""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field, TypeAdapter

from grpo_api.base import ApiModel, Document
from grpo_api.grading import MIB, Source

SESSION_PATH = "/v1/session"

MAX_CALL_SECONDS = 3600
MAX_OUTPUT_BYTES = MIB // 4
MAX_FILE_BYTES = 16 * MIB
MAX_MESSAGE_BYTES = 2 * MAX_FILE_BYTES

_BASE64 = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")


class Execute(ApiModel):
    kind: Literal["Shell", "Python"]
    source: Source
    timeout_seconds: float = Field(gt=0, le=MAX_CALL_SECONDS)


class Write(ApiModel):
    model_config = _BASE64

    kind: Literal["Write"] = "Write"
    path: bytes = Field(max_length=MIB)
    content: bytes = Field(max_length=MAX_FILE_BYTES)


class Read(ApiModel):
    model_config = _BASE64

    kind: Literal["Read"] = "Read"
    path: bytes = Field(max_length=MIB)


class EndProcesses(ApiModel):
    kind: Literal["EndProcesses"] = "EndProcesses"


class Opened(Document):
    kind: Literal["Opened"] = "Opened"


class Queued(Document):
    kind: Literal["Queued"] = "Queued"
    message: str = "Commands wait for the sandbox router's cores or memory."


class Started(Document):
    kind: Literal["Started"] = "Started"


class Executed(Document):
    kind: Literal["Executed"] = "Executed"
    output: str
    exit_code: int | None
    """None if a limit stopped it."""
    exceeded: str | None
    """That limit: `time`, `memory`, `processes` or `disk`."""
    is_cut: bool


class Moved(Document):
    model_config = _BASE64

    kind: Literal["Moved"] = "Moved"
    content: bytes = b""


class FileError(Document):
    kind: Literal["FileError"] = "FileError"
    code: str
    """The name of an `errno`, such as `ENOENT`."""


Reason = Literal["Full", "Draining", "Outage", "Expired", "BadImage", "Unsupported", "BadCall"]


class Ended(Document):
    """There is no session, or no longer. `Full` is no outage. A new try will not fix the last three."""

    kind: Literal["Ended"] = "Ended"
    reason: Reason
    message: str


Call = Execute | Write | Read | EndProcesses
Answer = Opened | Queued | Started | Executed | Moved | FileError | Ended
CALL: TypeAdapter[Call] = TypeAdapter(Annotated[Call, Field(discriminator="kind")])
ANSWER: TypeAdapter[Answer] = TypeAdapter(Annotated[Answer, Field(discriminator="kind")])
