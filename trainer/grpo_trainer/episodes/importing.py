"""Imports the function that a manifest names for a tool or a workflow."""

import pkgutil
from typing import Any, Literal

from grpo_trainer.core.errors import RunFailure
from grpo_trainer.episodes.errors import error_summary


def import_function(name: str, who: str, owner: Literal["tool", "workflow"]) -> Any:
    """Raises RunFailure, with a message that starts with `who`, if it cannot be imported."""
    try:
        return pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise RunFailure(
            "InvalidSpec",
            f"{who} cannot be imported: {error_summary(error)}. The module and all that it imports must be "
            f"in the image, in the {owner}'s configMap or on PYTHONPATH.",
        ) from error
