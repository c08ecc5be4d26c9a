"""The addresses of object storage, and how a Secret's keys reach the pods that use it."""

from collections.abc import Mapping

SCHEMES = ("s3://", "gs://")
# No part is "." or "..", and there is no room for a user, a password or a query.
URL_PATTERN = r"^(s3|gs)://[a-z0-9][-a-z0-9._]*[a-z0-9](/\.*[-A-Za-z0-9_=+][-A-Za-z0-9_=+.]*)*/?$"
UNAVAILABLE = "StorageUnavailable"
"""The reason of a Job that has given up waiting for the store. The operator tries again without a limit."""

SECRET_KEYS = {
    "s3": (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_ENDPOINT_URL",
    ),
    "gs": ("GOOGLE_SERVICE_ACCOUNT_KEY",),
}
"""The keys that `storage.secretName` may hold, by scheme."""
ALL_KEYS = [key for keys in SECRET_KEYS.values() for key in keys]


def is_url(place: str) -> bool:
    return place.startswith(SCHEMES)


def scheme_of(url: str) -> str:
    return url.partition("://")[0]


def export_in(url: str) -> tuple[str, int]:
    """Splits the URL of an export into that of its run's folder, and its step."""
    folder, _, step = url.rpartition("/exports/step-")
    return folder, int(step)


def variable_of(key: str) -> str:
    """A pod has the key under a name of ours, so that users' code can have another account of that cloud."""
    return f"GRPO_STORAGE_{key}"


def settings_in(env: Mapping[str, str]) -> dict[str, str]:
    """The Secret's values, by their keys. If the process has none of them, the variables of those names."""
    of_secret = {key: env.get(variable_of(key), "").strip() for key in ALL_KEYS}
    found = of_secret if any(of_secret.values()) else {key: env.get(key, "").strip() for key in ALL_KEYS}
    return {key: value for key, value in found.items() if value}
