"""The secret that a rank shows to write to the progress port.

It is a file in the run's folder, which all ranks share and nobody on the network can read. So it is in no
object of Kubernetes and in no variable, and needs nothing of the operator. Pods that have a folder each are
sent it by rank 0, and it never reaches object storage.
"""

import contextlib
import secrets
import tempfile
from pathlib import Path

_FILE = ".progress-token"


def read_token(run_dir: Path) -> str | None:
    """None until rank 0 has made it."""
    with contextlib.suppress(OSError, UnicodeError):
        return (run_dir / _FILE).read_text("ascii").strip() or None
    return None


def ensure_token(run_dir: Path) -> str:
    """For rank 0. A later attempt keeps the token, and so needs no room for one on a full volume."""
    if token := read_token(run_dir):
        return token
    return keep_token(run_dir, secrets.token_urlsafe(32))


def keep_token(run_dir: Path, token: str) -> str:
    run_dir.mkdir(parents=True, exist_ok=True)
    # Only its owner can read a temporary file.
    with tempfile.NamedTemporaryFile("w", dir=run_dir, prefix=f"{_FILE}-", delete=False) as draft:
        draft.write(token)
    Path(draft.name).replace(run_dir / _FILE)
    return token
