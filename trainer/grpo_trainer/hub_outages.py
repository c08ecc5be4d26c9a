"""Tells a Hub that is away from one that refuses."""

from collections.abc import Iterator
from contextlib import contextmanager

from grpo_api.errors import Outage


@contextmanager
def hub_outages(subject: str) -> Iterator[None]:
    """Turns a download that did not get through into an Outage."""
    import httpx
    from huggingface_hub.errors import LocalEntryNotFoundError, OfflineModeIsEnabled

    from grpo_trainer.hub_waits import limit_waits

    limit_waits()
    try:
        yield
    except (httpx.HTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise Outage(
            f"The Hub did not deliver {subject}: {cause}. Try again later, or give a local path."
        ) from error
