"""Tells a Hub that is down from one that refuses."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.refusals import refusal_in


@contextmanager
def hub_outages(subject: str) -> Iterator[None]:
    """Turns a download that did not get through into an Outage, and a refused one into a RunFailure."""
    import httpx
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    from grpo_trainer.hub.waits import limit_waits

    limit_waits()
    try:
        yield
    except (httpx.HTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled) as error:
        if refusal := refusal_in(error):
            raise RunFailure("HubDenied", refusal) from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise Outage(
            f"The Hub did not deliver {subject}: {cause}. Try again later, or give a local path."
        ) from error
