"""Recognises a refusal by the Hub, which its libraries wrap in errors that look like an outage."""

from grpo_api.redaction import redacted

_MAX_QUOTED_CHARS = 200


def refusal_in(error: BaseException | None) -> str | None:
    """The cause and the fix, if the Hub's 401 or 403 is behind the error."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # By name, so that processes which never call the Hub need not import its client.
        if any(kind.__name__ == "HfHubHTTPError" for kind in type(error).__mro__):
            answer = vars(error)
            response, said = (
                answer["response"],
                redacted(answer.get("server_message") or "")[:_MAX_QUOTED_CHARS],
            )
            if response.status_code not in (401, 403):
                return None
            status = f"{response.status_code} {said}".strip()
            return (
                f"The Hub denies access to {response.url.path} ({status}). Give a token that may read it, in "
                "the Secret of spec.hub.readSecretName, or on your own machine in HF_TOKEN. For a gated "
                "repository, accept its terms, and let a fine-grained token read gated repositories."
            )
        error = error.__cause__ or error.__context__
    return None
