"""What a source of weights and its mirrors agree on."""

from pathlib import Path
from typing import Annotated

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict

MANIFEST_ROUTE = "/weights/manifest"
FILE_ROUTE = "/weights/file"
"""Takes `name`. The reply's checksum is the file's as last published; its bytes may be partly newer."""
PATCH_ROUTE = "/weights/patch"
"""Takes `name`, and in `since` the checksum before the patch. The reply's checksum is the one after it."""
CHECKSUM_HEADER = "Weights-Checksum"

MOST_PATCHES = 64
"""That a source keeps for one file."""

new_checksum = xxhash.xxh3_128
_READ_BYTES = 2**20


def file_checksum(file: Path) -> str:
    checksum = new_checksum()
    with file.open("rb", buffering=0) as stream:
        while chunk := stream.read(_READ_BYTES):
            checksum.update(chunk)
    return checksum.hexdigest()


def _inside_folder(name: str) -> str:
    if "\0" in name or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(f"{name!r} names no file inside the model's folder")
    return name


class Manifest(BaseModel):
    """One version of the model's folder."""

    model_config = ConfigDict(frozen=True)

    version: int
    checksums: dict[Annotated[str, AfterValidator(_inside_folder)], str]
    """Of each file, by its relative path."""
    is_changing: bool = False
    """Whether the next version is being written, so that whole files may already hold parts of it."""
