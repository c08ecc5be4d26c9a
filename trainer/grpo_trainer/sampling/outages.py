"""What a run says, and when it gives up, while it has no server to sample from."""

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import SamplerMismatch, SidecarError
from grpo_trainer.sampling.wire import GIVEN_UP, Listing


def timeout_seconds(spec: GRPORunSpec) -> int:
    return (spec.rollout.pool or spec.rollout.sidecar).timeout_seconds


def _settings(spec: GRPORunSpec) -> str:
    return "spec.rollout.pool" if spec.rollout.pool else "spec.rollout.sidecar"


def too_slow(spec: GRPORunSpec) -> SidecarError:
    return SidecarError(
        f"vLLM did not answer in {timeout_seconds(spec)} s ({_settings(spec)}.timeoutSeconds)."
    )


def reason(listing: Listing, spec: GRPORunSpec) -> str:
    """Says why requests wait."""
    starting = [server for server in listing.servers if server.state == "starting"]
    lost = f" The last was lost since {listing.last_problem}." if listing.last_problem else ""
    if not spec.rollout.pool:
        return f"Waiting for a vLLM sidecar to start.{lost}"
    if starting:
        problem = next((f" One says: {server.problem}." for server in starting if server.problem), lost)
        return f"No server of the pool is ready, and {len(starting)} of them are loading the model.{problem}"
    return f"No server of the pool is running. Look at the pool's pods.{lost}"


def failure(listing: Listing, spec: GRPORunSpec, waited_seconds: float) -> Exception | None:
    """A pool is waited for without end, since its machines come back. Only a new pod fixes a sidecar."""
    if listing.mismatch:
        finding = f"vLLM does not take the trainer's weights: {listing.mismatch}"
        return SamplerMismatch(finding, _settings(spec))
    if spec.rollout.pool or not waited_seconds:
        return None
    if listing.servers and all(server.state in GIVEN_UP for server in listing.servers):
        return SidecarError(f"No sidecar takes the trainer's weights: {listing.last_problem}.")
    return too_slow(spec) if waited_seconds > timeout_seconds(spec) else None
