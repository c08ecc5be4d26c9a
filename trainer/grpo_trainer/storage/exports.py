"""Writes an export: a folder that Transformers and vLLM load as it is."""

import json
import shutil
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from grpo_api.language_spec import LanguageRunSpec
from grpo_trainer.storage.host_memory import free_memory_bytes
from grpo_trainer.storage.joining import Peers, Rows
from grpo_trainer.storage.model_code import PROCESSOR_FILES, needed_code
from grpo_trainer.storage.model_files import token_ids
from grpo_trainer.storage.shards import gathered, is_under_fsdp, whole
from grpo_trainer.storage.weights import (
    bytes_in,
    gather_files,
    plan_files,
    stored_config,
    write_files,
    write_index,
)

_MEMORY_MARGIN = 4


@dataclass(frozen=True)
class Exporter:
    spec: LanguageRunSpec
    source: Path
    """The starting model's folder."""
    tokenizer: Any

    def write(self, model: Any, folder: Path, ranks: Peers) -> Callable[[Peers], Sequence[str]]:
        """Every rank calls this. Adapters are merged, and kept in `adapter/`.

        Returns the rest of the work, which every rank does too, and which training need not wait for. That
        gives the names of this rank's files of weights. Rank 0 writes them all, but under FSDP2 the ranks
        take turns, so that none holds the whole model.
        """
        dtype, workers, is_spread = getattr(torch, self.spec.dtype), self.spec.workers, is_under_fsdp(model)
        writers, in_pod = (workers.world_size, workers.processes_per_node) if is_spread else (1, 1)
        plan = plan_files(model, dtype)
        own = {name: plan[name] for at, name in enumerate(plan) if at % writers == ranks.rank}
        if own:
            folder.mkdir(parents=True, exist_ok=True)
        if ranks.rank == 0:
            self._describe(model, folder)
            write_index(model, plan, folder)
        copied = sum(map(bytes_in, plan.values())) // writers if is_spread or own else 0
        rows, kept = None, []
        if not all(ranks.gather([copied * in_pod * _MEMORY_MARGIN <= free_memory_bytes()])):
            write_files(model, gather_files(model, dtype, own), folder)
        elif is_spread:
            rows = Rows(model, dtype, plan, writers)
        else:
            kept = list(gather_files(model, dtype, own))
        if isinstance(model, PeftModel):
            self._write_adapter(model, folder if ranks.rank == 0 else None)

        def write_rest(peers: Peers) -> Sequence[str]:
            files = rows.joined(peers) if rows else iter(kept)
            try:
                write_files(model, files, folder)
            finally:
                deque(files, maxlen=0)  # the others wait for this rank's rows even if it cannot write
            return list(own)

        return write_rest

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
