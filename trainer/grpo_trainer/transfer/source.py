"""The learner's side of a transfer: it publishes each version of the policy, and serves it."""

import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from aiohttp import web

from grpo_api.contract import ADAPTERS_FILE
from grpo_trainer.storage import weights
from grpo_trainer.storage.model_files import description_files
from grpo_trainer.transfer import baseline, layout
from grpo_trainer.transfer.baseline import Baseline
from grpo_trainer.transfer.layout import Part
from grpo_trainer.transfer.protocol import CHECKSUM_HEADER, FILE_ROUTE, MANIFEST_ROUTE, PATCH_ROUTE, Manifest


@dataclass(frozen=True)
class _Published:
    """What the routes serve. It is replaced and never edited, since they run on another thread."""

    version: int | None = None
    files: Mapping[str, Baseline] = field(default_factory=dict)
    is_changing: bool = False


class WeightSource:
    """Every rank makes one, and rank 0 gives it a folder. `description` is the starting model's folder.

    The folder comes to hold one copy of the model, and patches of up to `PATCH_SHARE` of its size.
    """

    def __init__(
        self,
        model: Any,
        dtype: torch.dtype,
        folder: Path | None,
        description: Path,
        *,
        shard_bytes: int = weights.SHARD_BYTES,
    ) -> None:
        self._model, self._dtype, self._folder, self._description = model, dtype, folder, description
        self._sends_adapters = weights.can_send_adapters(model)
        self._shards = layout.shards(weights.stored_blanks(model, dtype), shard_bytes)
        self._published = _Published()
        if folder is not None:
            for name in ("model", "patches"):
                if (folder / name).exists():
                    shutil.rmtree(folder / name)
                (folder / name).mkdir(parents=True)

    def publish(self, version: int) -> int:
        """Makes the model as it is now the version that mirrors pull. It is a collective call.

        Returns the bytes of files and patches that an up-to-date mirror pulls for it, or 0 with no folder.
        """
        before = self._published
        files = dict(before.files)
        self._published = replace(before, is_changing=True)
        for name, parts in self._contents(is_first=before.version is None):
            assert self._folder is not None
            if name in files:
                files[name] = baseline.update(files[name], parts, self._folder / "patches" / uuid.uuid4().hex)
            else:
                files[name] = baseline.create(self._folder / "model" / name, parts)
        self._published = _Published(version, files)
        held = {name: file.checksum for name, file in before.files.items()}
        return sum(file.bytes_since(held.get(name)) for name, file in files.items())

    def _contents(self, *, is_first: bool) -> Iterator[tuple[str, Iterable[Part]]]:
        """Yields each file that may have changed. A rank with no folder yields none, and helps to gather."""
        is_wanted = self._folder is not None
        if is_first and is_wanted:
            for name, content in self._small_files():
                yield name, [Part(memoryview(content))]
        if is_first or not self._sends_adapters:
            tensors = weights.stored_on_host(
                self._model, self._dtype, is_wanted=is_wanted, with_adapters=not self._sends_adapters
            )
            if is_wanted:
                for name, shard in self._shards.items():
                    yield name, layout.parts(shard, tensors)
            if unplaced := [name for name, _ in tensors]:
                raise RuntimeError(f"The model's tensors have changed: {unplaced[0]} is new.")
        if self._sends_adapters and (factors := weights.adapter_factors(self._model, is_wanted=is_wanted)):
            yield ADAPTERS_FILE, layout.parts(factors, iter(factors.items()))

    def _small_files(self) -> Iterator[tuple[str, bytes]]:
        yield "config.json", weights.stored_config(self._model, self._dtype, self._description).encode()
        for name in sorted(description_files(self._description) - {"config.json"}):
            yield name, (self._description / name).read_bytes()
        if len(self._shards) > 1:
            yield weights.INDEX_FILE, weights.index_text(self._shards).encode()

    def routes(self) -> list[web.RouteDef]:
        """They may be served from any thread. They check no token, so the application must."""
        return [
            web.get(MANIFEST_ROUTE, self._manifest),
            web.get(FILE_ROUTE, self._file),
            web.get(PATCH_ROUTE, self._patch),
        ]

    async def _manifest(self, request: web.Request) -> web.Response:
        published = self._published
        if published.version is None:
            raise web.HTTPServiceUnavailable(text="The trainer has published no weights yet.")
        checksums = {name: file.checksum for name, file in published.files.items()}
        manifest = Manifest(version=published.version, checksums=checksums, is_changing=published.is_changing)
        return web.json_response(text=manifest.model_dump_json())

    def _named(self, request: web.Request) -> Baseline:
        # The name is only ever a key, so no request can reach another file.
        if (found := self._published.files.get(request.query.get("name", ""))) is None:
            raise web.HTTPNotFound(text="The model has no such file.")
        return found

    async def _file(self, request: web.Request) -> web.FileResponse:
        found = self._named(request)
        return web.FileResponse(found.file, headers={CHECKSUM_HEADER: found.checksum})

    async def _patch(self, request: web.Request) -> web.FileResponse:
        if (patch := self._named(request).patch_since(request.query.get("since", ""))) is None:
            raise web.HTTPNotFound(text="No patch starts from that checksum.")
        return web.FileResponse(patch.file, headers={CHECKSUM_HEADER: patch.after})
