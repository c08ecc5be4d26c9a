"""Where the checks run: in a Job on the cluster, or on a user's machine."""

from dataclasses import dataclass, field
from pathlib import Path

from grpo_api.service_keys import Keys


@dataclass(frozen=True)
class Surroundings:
    """What the checks can reach from where they run."""

    has_model: bool = True
    """False while the run that spec.model.fromRun names has no export."""
    run_dir: Path | None = None
    """None unless it is on the run's own volume."""
    cache_dir: Path | None = None
    """Where downloads go, if the pod says."""
    resume_dir: Path | None = None
    sandbox_url: str | None = None
    sandbox_token: str | None = field(default=None, repr=False)
    sandbox_wait_seconds: float = 0
    has_pods: bool = True
    """False if the router stands in for the run's own, and so holds no sessions in pods."""
    reader_key: str | None = field(default=None, repr=False)
    service_keys: Keys = field(default_factory=dict, repr=False)
    """One that cannot be read from here is absent."""
