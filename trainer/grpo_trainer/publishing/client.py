"""The Hub's client, with a limit on every wait and a reason for every failure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError

import httpx
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from grpo_api.redaction import redacted
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.waits import limit_waits

_MAX_QUOTED_CHARS = 200
_NEW_TOKEN = "Put a token that may write there in the Secret that spec.hub.secretName names."
_MAKE_ROOM = "Delete revisions or repositories that you no longer need, or buy more storage."
# Xet uploads the weights. Its errors are plain ones, with the status in their text and no body.
_XET_REFUSAL = re.compile(r"HTTP status client error \((40[13])")


def connect(token: str | None, timeout_seconds: float) -> HfApi:
    if not token:
        raise RunFailure(
            "HubDenied",
            "There is no token to publish with. On a cluster, set spec.hub.secretName; with `grpo run`, set "
            "HF_TOKEN or run `hf auth login`.",
        )
    limit_waits(timeout_seconds)
    return HfApi(token=token)


def with_owner(api: HfApi, repo: str) -> str:
    return repo if "/" in repo else f"{api.whoami(cache=True)['name']}/{repo}"


def without_token(text: str, token: str | None) -> str:
    return text.replace(token, "(the token)") if token else text


def _answered(repo: str, error: HfHubHTTPError) -> RunFailure:
    status, said = error.response.status_code, redacted(error.server_message or "")[:_MAX_QUOTED_CHARS]
    if status in (402, 403) and "storage" in said.lower():
        return RunFailure("HubDenied", f"The Hub takes no more files for {repo} ({said}). {_MAKE_ROOM}")
    if status in (401, 403):
        return RunFailure(
            "HubDenied", f"The Hub refuses the token for {repo} ({status} {said}). {_NEW_TOKEN}"
        )
    return RunFailure("HubUnavailable", f"The Hub answered {status} for {repo}: {said}")


def _explanation(repo: str, error: BaseException) -> RunFailure | None:
    match error:
        case HfHubHTTPError():
            return _answered(repo, error)
        case JSONDecodeError():  # the client reads some replies before their status
            return RunFailure("HubUnavailable", f"The Hub's answer for {repo} is not JSON.")
        case ValueError() if isinstance(error.__cause__, HfHubHTTPError):
            return RunFailure("HubDenied", f"The Hub refuses the model card for {repo}: {error}")
        case OSError() | RuntimeError() if refusal := _XET_REFUSAL.search(str(error)):
            cause = (
                f"The Hub refuses the weights for {repo} ({refusal[1]}), for the token or for lack of room."
            )
            return RunFailure("HubDenied", f"{cause} {_NEW_TOKEN} Or check the owner's storage.")
        case LocalEntryNotFoundError() if isinstance(error.__cause__, HfHubHTTPError):
            return _answered(repo, error.__cause__)
        case LocalEntryNotFoundError():
            return RunFailure("HubUnavailable", f"The Hub did not deliver a file: {error.__cause__ or error}")
        case httpx.HTTPError() | ConnectionError() | TimeoutError():
            return RunFailure("HubUnavailable", f"The Hub cannot be reached: {error!r}")
        case RuntimeError():  # how the client reports a failed upload of one file
            return RunFailure("HubUnavailable", f"The upload to {repo} broke off: {error}")
    return None


@contextmanager
def explained(repo: str) -> Iterator[None]:
    """Turns what the client raises into a RunFailure."""
    try:
        yield
    except Exception as error:
        if failure := _explanation(repo, error):
            raise failure from None
        raise
