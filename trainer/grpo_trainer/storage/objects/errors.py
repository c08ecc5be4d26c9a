"""Sorts the store's errors into those to wait out and those that the user must fix."""

import re

from grpo_api.errors import Outage
from grpo_trainer.core.errors import RunFailure

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_MESSAGE = re.compile(r"<Message>([^<]*)</Message>")
_PASSING_STATUSES = (408, 409, 429)
_PASSING_CODES = ("RequestTimeout", "NoSuchUpload", "IDPCommunicationError", "BadDigest", "IncompleteBody")
_WRONG_REGION = ("PermanentRedirect", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_RIGHTS = "It needs to list the bucket, and to read, write and delete objects below that URL."


class StorageUnavailable(Outage):
    """The store does not answer, or says that it cannot for now."""


class Conflict(Exception):
    """A conditional write has found another version of the object."""


def summary(error: Exception) -> str:
    """Leaves out the rest of the answer, in which S3 quotes the request with its key and its token."""
    text = str(error).partition("\n\nDebug source")[0]
    if code := _CODE.search(text):
        message = _MESSAGE.search(text)
        return f"{code[1]}: {message[1].rstrip('.')}" if message else code[1]
    return " ".join(text.partition("<")[0].split())[:300].rstrip(".:")


def is_missing_object(error: Exception) -> bool:
    """Only the store's own word counts. A proxy says 404 too, while the store behind it is down."""
    text = str(error)
    return isinstance(error, FileNotFoundError) and ("<Code>NoSuchKey<" in text or "performing HEAD " in text)


def refusal(error: Exception, url: str, who: str) -> RunFailure | None:
    """None if waiting may fix it. `who` says where the credentials are from."""
    text, said = str(error), summary(error)
    status, code = _STATUS.search(text), (found := _CODE.search(text)) and found[1]
    if code == "NoSuchBucket":
        return RunFailure("BucketNotFound", f"{url}: there is no such bucket. Create it, or name another.")
    if code in _WRONG_REGION or "redirect without LOCATION" in text:
        return RunFailure(
            "StorageDenied", f"{url}: the bucket is in another region. Set AWS_REGION in {who}."
        )
    if "InvalidCertificate" in text or "invalid peer certificate" in text:
        fix = "Mount its authority's certificate and name the file in SSL_CERT_FILE."
        return RunFailure("StorageDenied", f"{url}: the store's certificate is not trusted. {fix}")
    if not status or code in _PASSING_CODES:
        return None
    number = int(status[1])
    if number in _PASSING_STATUSES or (number >= 500 and number != 501) or (number == 404 and not code):
        return None
    if number == 501:
        fix = "Use a store that has conditional writes (If-Match and If-None-Match)."
        return RunFailure("StorageUnsupported", f"{url}: the store cannot do this ({said}). {fix}")
    return RunFailure("StorageDenied", f"{url}: the store refuses {who} ({said}). {_RIGHTS}")
