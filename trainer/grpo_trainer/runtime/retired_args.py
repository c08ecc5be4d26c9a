"""What becomes of a stored run that has a retired key in `trainerArgs`."""

import logging

from grpo_api.retired_args import retired_in
from grpo_api.run_spec import RunSpec
from grpo_trainer.core.errors import RunFailure

logger = logging.getLogger(__name__)


def report_retired(spec: RunSpec) -> None:
    """Warns of each. A retired optimiser ends the run, since another would give other numbers."""
    for retired in retired_in(spec):
        field = f"spec.trainerArgs.{retired.key}"
        if retired.choices:
            raise RunFailure(
                "InvalidSpec",
                f"{field}: this optimiser is retired, since {retired.reason}. To go on with it, pin "
                "the earlier image in spec.workers.image or, for `grpo run`, install the earlier release. "
                "On a cluster a run that has failed is final, so start a new one with another optimiser.",
            )
        logger.warning("%s is retired and no longer has an effect, since %s", field, retired.reason)
