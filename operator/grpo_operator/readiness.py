"""Whether what the training pods depend on is there."""

from dataclasses import dataclass

from grpo_api.run import Run
from grpo_operator import causes
from grpo_operator.causes import Cause
from grpo_operator.observed import Observed
from grpo_operator.resources import sandbox, storage


@dataclass(frozen=True)
class Readiness:
    is_ready: bool
    cause: Cause
    blocks: bool = False
    """No attempt starts, so that no GPU is taken in vain."""


def _blocked(reason: str, message: str) -> Readiness:
    return Readiness(False, Cause(reason, message), blocks=True)


def unplaced_claims(run: Run, observed: Observed) -> list[str]:
    """Those whose volume may yet be made on the node of the first pod that mounts it."""
    claims = {name: observed.claim(name) for name in storage.mount_paths(run)}
    return [name for name, claim in claims.items() if claim and not (claim.is_bound or claim.is_shared)]


def of_storage(run: Run, observed: Observed) -> Readiness:
    nodes = run.spec.workers.nodes
    for field, name in storage.foreign_claims(run).items():
        if name not in observed.claims:
            return _blocked(
                "ClaimNotFound", f"{field}: there is no claim {name}. Create it, or name another."
            )
        modes = observed.claims[name].access_modes
        if nodes > 1 and "ReadWriteMany" not in modes:
            return _blocked(
                "ClaimNotShared",
                f"{field}: {name} is {', '.join(modes)}, but {nodes} nodes need ReadWriteMany. Name such a "
                "claim, or use one node.",
            )
    if (own := storage.claim_name(run)) is None:
        return Readiness(
            True, Cause("ObjectStorage", f"The run needs no volume, and uses {run.spec.storage.url}.")
        )
    claim = observed.claim(own)
    if claim and claim.is_deleting:
        return _blocked("ClaimDeleted", f"Claim {own} is being deleted, and the run's checkpoints with it.")
    if claim and nodes > 1 and "ReadWriteMany" not in (modes := claim.access_modes):
        return _blocked(
            "ClaimNotShared",
            f"spec.workers.nodes: the run's claim {own} is {', '.join(modes)}, but {nodes} nodes need "
            "ReadWriteMany. Use one node.",
        )
    if claim and claim.is_bound:
        return Readiness(True, Cause("Bound", f"Claim {own} has a volume."))
    # Many storage classes bind only once a pod asks, so this blocks nothing.
    return Readiness(False, Cause("ClaimPending", f"Claim {own} has no volume yet."))


def is_on_one_node(run: Run, observed: Observed) -> bool:
    """Whether the run's pods hold a claim that only one node can mount."""
    held = {*storage.mount_paths(run), run.origin and run.origin.claim_name}
    is_own_single = bool(storage.own_claims(run)) and run.spec.access_mode != "ReadWriteMany"
    return is_own_single or any(
        name in held and not claim.is_shared for name, claim in observed.claims.items()
    )


def of_sandbox(run: Run, observed: Observed) -> Readiness:
    deployment = observed.deployment(sandbox.name(run))
    if deployment and deployment.ready_replicas:
        return Readiness(True, Cause("Serving", "The sandbox router is ready."))
    if obstacle := causes.first_obstacle(observed.pods("sandbox")):
        return _blocked("SandboxUnavailable", f"The sandbox router cannot start. {obstacle.message}")
    if refusal := deployment and deployment.condition("ReplicaFailure"):
        return _blocked("SandboxUnavailable", f"The sandbox router has no pods: {refusal.message}")
    return _blocked("SandboxStarting", "The sandbox router is not ready yet.")
