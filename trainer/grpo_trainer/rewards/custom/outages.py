"""Tells a service that is down from any other error. It needs only the standard library."""

from collections.abc import Callable

# By name, since which clients are installed is up to the user: Python's own, httpx, openai, requests,
# aiohttp, urllib and huggingface_hub.
_NETWORK_ERRORS = {
    *("ConnectionError", "gaierror", "TransportError", "APIConnectionError", "Timeout"),
    *("ClientConnectionError", "URLError", "LocalEntryNotFoundError", "OfflineModeIsEnabled"),
}


def is_network_outage(
    error: BaseException | None, is_refusal: Callable[[BaseException], object] = lambda error: False
) -> bool:
    if error is None or is_refusal(error):
        return False
    response = getattr(error, "response", None)
    status = getattr(response, "status_code", None) or getattr(error, "status", None)
    if isinstance(status, int):
        return status == 429 or status >= 500
    if any(kind.__name__ in _NETWORK_ERRORS for kind in type(error).__mro__):
        return True
    return is_network_outage(error.__cause__, is_refusal)
