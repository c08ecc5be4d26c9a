"""A file to import, and the command line's wishes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.yaml_files import parse_documents, read_source, spellings
from grpo_cli.importing.notes import Note


@dataclass(frozen=True)
class Source:
    path: Path
    values: Json
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Top-level scalars as they were written, since YAML reads the revision 05.30 as 5.3."""
    notes: tuple[Note, ...] = ()
    """What there is to say about how the file was read."""

    @classmethod
    def parse(cls, text: str, path: Path) -> Self:
        documents = parse_documents(text, str(path))
        if len(documents) > 1:
            raise InputError(f"{path}: holds {len(documents)} YAML documents. Put each in a file of its own.")
        if not documents:
            raise InputError(f"{path}: the file is empty. Check the path.")
        if not isinstance(documents[0], dict):
            found = "a list" if isinstance(documents[0], list) else "plain text"
            raise InputError(f"{path}: this is {found}, and not a recipe. A recipe has `key: value` lines.")
        return cls(path, documents[0], spellings(text))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_source(path), path)

    def with_value(self, key: str, text: str) -> Self:
        value = next(iter(parse_documents(text, f"--set {key}")), None)
        spelled = {**self.spellings, key: text.strip()}
        return replace(self, values=self.values | {key: value}, spellings=spelled)


@dataclass(frozen=True)
class Options:
    nodes: int = 1
    gpus: int | None = None
    launcher: Source | None = None
    """An accelerate or DeepSpeed config."""
    hub_owner: str | None = None
    trl: str | None = None
    fields: Mapping[str, object] = field(default_factory=dict)
    """Values by path in the spec, which have the last word."""
    dataset: str | None = None
    validation: str | None = None
    workflow: str | None = None
    steps: int | None = None
    overrides_nodes: bool = False
    """Whether `nodes` was given, and so holds over a config's own count."""

    @property
    def flags(self) -> list[str]:
        """Those that are given, of the flags that only some kinds of file take."""
        values = {
            "--accelerate": self.launcher,
            "--hub-owner": self.hub_owner,
            "--trl": self.trl,
            "--dataset": self.dataset,
            "--validation": self.validation,
            "--workflow": self.workflow,
            "--steps": self.steps,
        }
        return [flag for flag, value in values.items() if value is not None]
