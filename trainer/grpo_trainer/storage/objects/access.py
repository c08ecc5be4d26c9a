"""How a process gets into object storage, and how long it waits for a store that is down."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from grpo_api.contract import Env
from grpo_api.object_storage import SECRET_KEYS, scheme_of, settings_in
from grpo_trainer.core.errors import RunFailure

_KEY_ID, _KEY, _GOOGLE_KEY = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "GOOGLE_SERVICE_ACCOUNT_KEY"
_NEEDED = {"s3": (_KEY_ID, _KEY), "gs": (_GOOGLE_KEY,)}
# With one of these the library finds an identity by itself, and does not ask the machine's metadata service.
_IDENTITIES = {
    "s3": ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    "gs": ("GOOGLE_APPLICATION_CREDENTIALS",),
}
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w./-]*)?")
_NAMES_AN_EMULATOR = re.compile(r'"gcs_base_url"\s*:\s*"http://')
_GCLOUD_LOGIN = ".config/gcloud/application_default_credentials.json"
# The library rides out a blip within one part of an upload. Longer outages are ours to wait for, visibly.
_RETRIES = {"max_retries": 3, "retry_timeout": timedelta(seconds=15)}
_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "60s", "timeout": "600s"}


@dataclass
class Access:
    settings: Mapping[str, str] = field(repr=False)
    who: str = "this shell's variables"
    """Where the credentials are from, for messages."""
    identities: frozenset[str] = frozenset()
    """The schemes for which the library may look for credentials of its own."""
    wait_seconds: float | None = None
    """None waits for ever."""
    on_wait: Callable[[str | None], None] = lambda _: None
    """It is called with the reason during an outage, and with None when that is over."""

    @classmethod
    def from_environment(cls, env: Mapping[str, str], wait_seconds: float | None) -> Self:
        secret, account = env.get(Env.STORAGE_SECRET), env.get(Env.STORAGE_ACCOUNT)
        named = [f"Secret {secret} (spec.storage.secretName)"] if secret else []
        named += [f"ServiceAccount {account} (spec.storage.serviceAccountName)"] if account else []
        found = {scheme for scheme, names in _IDENTITIES.items() if account or any(map(env.get, names))}
        if "HOME" in env and Path(env["HOME"], _GCLOUD_LOGIN).exists():
            found.add("gs")
        return cls(settings_in(env), " with ".join(named) or cls.who, frozenset(found), wait_seconds)

    def has_keys_for(self, url: str) -> bool:
        return all(key in self.settings for key in _NEEDED[scheme_of(url)])

    def client(self, url: str) -> Any:
        """An obstore store, whose names are relative to the URL. Making it sends no request."""
        try:
            from obstore.exceptions import BaseError
            from obstore.store import GCSStore, S3Store
        except ImportError:
            raise RunFailure(
                "InvalidSpec", f"{url}: this needs obstore. Install the `storage` extra."
            ) from None

        scheme, (bucket, _, prefix) = scheme_of(url), url.partition("://")[2].partition("/")
        needed, has_keys = _NEEDED[scheme], self.has_keys_for(url)
        # Else the library would take the node's own identity, which nobody has chosen for this run.
        if not has_keys and scheme not in self.identities:
            raise RunFailure(
                "StorageDenied",
                f"{url}: no {' and '.join(needed)} found in {self.who}. Check that it exists and has them.",
            )
        options: dict[str, Any] = {"prefix": prefix.strip("/") or None, "retry_config": _RETRIES}
        try:
            if scheme == "s3":
                return S3Store(bucket, **options, **self._of_s3(url, has_keys=has_keys))
            return GCSStore(bucket, **options, **self._of_gcs())
        except (BaseError, ValueError):  # whose text may quote the key
            what = "its settings are not valid" if scheme == "s3" else f"{_GOOGLE_KEY} is no JSON key file"
            raise RunFailure("StorageDenied", f"{url}: {what}. Check {self.who}.") from None

    def _of_s3(self, url: str, *, has_keys: bool) -> dict[str, Any]:
        settings = self.settings
        endpoint = settings.get("AWS_ENDPOINT_URL", "")
        # The library would panic at its first request.
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            message = f"AWS_ENDPOINT_URL in {self.who} must be like https://HOST or http://HOST:PORT."
            raise RunFailure("StorageDenied", f"{url}: {message}")
        for key in SECRET_KEYS["s3"]:
            if not re.fullmatch("[!-~]*", settings.get(key, "")):
                message = f"{key} in {self.who} holds a space or a character that is not ASCII. Correct it."
                raise RunFailure("StorageDenied", f"{url}: {message}")
        config = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint, "region": settings.get("AWS_REGION")}

        # As options, the keys would be joined by any token of another account among the variables.
        def keys() -> dict[str, str | None]:
            return {
                "access_key_id": settings[_KEY_ID],
                "secret_access_key": settings[_KEY],
                "token": settings.get("AWS_SESSION_TOKEN"),
                "expires_at": None,
            }

        return {
            "config": {name: value for name, value in config.items() if value},
            "client_options": {**_TIMEOUTS, "allow_http": endpoint.startswith("http://")},
            "credential_provider": keys if has_keys else None,
        }

    def _of_gcs(self) -> dict[str, Any]:
        key = self.settings.get(_GOOGLE_KEY, "")
        return {
            "config": {"service_account_key": key} if key else {},
            "client_options": {**_TIMEOUTS, "allow_http": bool(_NAMES_AN_EMULATOR.search(key))},
        }
