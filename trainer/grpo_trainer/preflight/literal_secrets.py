"""Whether a secret is written into the spec. That only warns, since stored objects must still open."""

from grpo_api.literal_secrets import literal_secrets
from grpo_api.preflight import Check
from grpo_api.run_spec import RunSpec
from grpo_trainer.preflight.verdicts import warning


def check_secrets(spec: RunSpec) -> list[Check]:
    fields = [f"spec.{secret.field} ({secret.name})" for secret in literal_secrets(spec.to_json())]
    if not fields:
        return []
    message = (
        f"What looks like a secret is written in {', '.join(fields)}. Whoever may read the run or its pods "
        "can read it. Put it in a Secret, and pass it as a variable with valueFrom.secretKeyRef."
    )
    return [warning("secrets", "LiteralSecret", message)]
