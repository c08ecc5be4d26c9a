"""Runs every check but the Hub's."""

from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.run_spec import RunSpec
from grpo_trainer.hub.waits import limit_waits
from grpo_trainer.preflight.language import check_language
from grpo_trainer.preflight.literal_secrets import check_secrets
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.retriever import check_retriever
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.verdicts import settle
from grpo_trainer.preflight.writable import check_writable

_HUB_WAIT_SECONDS = 60


def inspect(spec: RunSpec, surroundings: Surroundings, memo: Memo | None = None) -> list[Check]:
    """Runs the checks and returns them gravest first. It leaves only the caches of the Hub's libraries."""
    limit_waits(_HUB_WAIT_SECONDS)
    volume = settle(check_writable(surroundings), spec.preflight.warn_only)
    if any(check.level == "Error" for check in volume):  # the other checks download to it
        return volume
    if isinstance(spec, RetrieverRunSpec):
        found = check_retriever(spec, surroundings)
    else:
        assert isinstance(spec, LanguageRunSpec)
        found = check_language(spec, surroundings, memo or Memo())
    return settle([*volume, *found, *check_secrets(spec)], spec.preflight.warn_only)
