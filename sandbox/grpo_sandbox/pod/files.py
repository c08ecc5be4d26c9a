"""Moves files into and out of a pod. A path may lead anywhere in its container."""

import errno
import os
import stat
from pathlib import Path
from typing import BinaryIO

from ..jail.session.messages import Reply, Request


def _open_regular(path: Path, flags: int) -> BinaryIO:
    """Does not wait, as opening a FIFO would."""
    descriptor = os.open(path, flags | os.O_NONBLOCK | os.O_NOCTTY, 0o666)
    if not stat.S_ISREG(mode := os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EISDIR if stat.S_ISDIR(mode) else errno.EINVAL, "not a regular file")
    return os.fdopen(descriptor, "wb" if flags & os.O_WRONLY else "rb")


def move(request: Request, folder: Path, most_bytes: int) -> Reply:
    path = folder / os.fsdecode(request.subject)
    try:
        if request.kind == "Read":
            with _open_regular(path, os.O_RDONLY) as file:
                data = file.read(most_bytes + 1) or b""
            return Reply(data) if len(data) <= most_bytes else Reply(error="EFBIG")
        path.parent.mkdir(parents=True, exist_ok=True)
        with _open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC) as file:
            file.write(request.content)
    except OSError as error:
        return Reply(error=errno.errorcode.get(error.errno or 0, "EINVAL"))
    except (ValueError, RecursionError):  # a NUL in the path, or too many missing folders
        return Reply(error="EINVAL")
    return Reply()
