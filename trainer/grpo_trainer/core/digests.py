"""Short names for contents, the same in every process."""

import hashlib
import json
from typing import Any


def digest(*parts: Any) -> str:
    """Sixteen hexadecimal digits."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:16]
