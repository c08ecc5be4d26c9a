"""Writes an export: a folder that Transformers and vLLM load as it is."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from grpo_api.language_spec import LanguageRunSpec
from grpo_trainer.storage.host_memory import free_memory_bytes
from grpo_trainer.storage.model_code import PROCESSOR_FILES, needed_code
from grpo_trainer.storage.model_files import token_ids
from grpo_trainer.storage.shards import gathered, is_under_fsdp, whole
from grpo_trainer.storage.weights import (
    size_in_bytes,
    snapshot,
    stored_config,
    write_tensors,
    write_weights,
)

_MEMORY_MARGIN = 4


def _may_copy(model: Any, dtype: torch.dtype) -> bool:
    """Whether a rank may hold the whole model while it is written. Under FSDP2 none ever does."""
    return not is_under_fsdp(model) and size_in_bytes(model, dtype) <= free_memory_bytes() // _MEMORY_MARGIN


@dataclass(frozen=True)
class Exporter:
    spec: LanguageRunSpec
    source: Path
    """The starting model's folder."""
    tokenizer: Any

    def write(self, model: Any, folder: Path | None) -> Callable[[], None] | None:
        """Writes an export, and returns any rest of the work, which training need not wait for.

        Every rank calls this, and one passes a folder. Adapters are merged, and kept in `adapter/`.
        """
        dtype, tensors = getattr(torch, self.spec.dtype), []
        if folder is not None:
            folder.mkdir(parents=True)
            self._describe(model, folder)
        if folder is None or not _may_copy(model, dtype):
            write_weights(model, dtype, folder)
        else:
            tensors = snapshot(model, dtype)
        if isinstance(model, PeftModel):
            self._write_adapter(model, folder)
        return partial(write_tensors, model, tensors, folder) if folder and tensors else None

    def _describe(self, model: Any, folder: Path) -> None:
        (folder / "config.json").write_text(
            stored_config(model, getattr(torch, self.spec.dtype), self.source)
        )
        for name in ("generation_config.json", *PROCESSOR_FILES, *needed_code(self.source)):
            if (self.source / name).is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.source / name, folder / name)
        self.tokenizer.save_pretrained(folder)
        self._add_stop_token(folder / "generation_config.json")

    def _add_stop_token(self, file: Path) -> None:
        """An SFTRun can teach a base model another end token, at which it must then be stopped."""
        if file.exists() and (token := self.tokenizer.eos_token_id) is not None:
            config = json.loads(file.read_text())
            known = token_ids(config.get("eos_token_id"))
            if token not in known:
                file.write_text(json.dumps(config | {"eos_token_id": [token, *known]}, indent=2))

    def _write_adapter(self, model: Any, folder: Path | None) -> None:
        factors = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        with gathered(list(factors.values())):
            tensors = {name: whole(parameter).cpu().clone() for name, parameter in factors.items()}
        if folder is None:
            return
        model.save_pretrained(folder / "adapter", state_dict=tensors, save_embedding_layers=False)
        (folder / "adapter/README.md").unlink(missing_ok=True)
        file = folder / "adapter/adapter_config.json"
        base = {"base_model_name_or_path": self.spec.model.location, "revision": self.spec.model.revision}
        file.write_text(json.dumps(json.loads(file.read_text()) | base, indent=2))
