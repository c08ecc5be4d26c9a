"""Keeps a silent Hub from holding a process for ever."""

import httpx
from huggingface_hub import set_client_factory
from huggingface_hub.utils._http import default_client_factory

_CONNECT_SECONDS = 30


def limit_waits(seconds: float = 60) -> None:
    """Sets a time-out for each request to the Hub in this process that has none of its own."""
    limits = httpx.Timeout(seconds, connect=_CONNECT_SECONDS).as_dict()

    # A limit on the session would not hold: many calls pass `timeout=None`, and a retry may replace it.
    def limit(request: httpx.Request) -> None:
        if request.extensions["timeout"]["read"] is None:
            request.extensions["timeout"] = limits

    def new_session() -> httpx.Client:
        session = default_client_factory()
        session.event_hooks["request"].append(limit)
        return session

    set_client_factory(new_session)
