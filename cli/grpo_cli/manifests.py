"""Reads the runs in a manifest file, with changes from the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from grpo_api import API_VERSION
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.run import KIND, GRPORun
from grpo_api.validation import parse_run
from grpo_api.yaml_files import parse_documents, read_documents

FileArgument = Annotated[Path, typer.Argument(help="A manifest with a GRPORun.", show_default=False)]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Change the spec, as in `training.maxSteps=5` or `rewards.0.weight=2`. `null` unsets a field.",
    ),
]


@dataclass(frozen=True)
class Manifest:
    path: Path
    runs: list[GRPORun]
    companions: list[Json]
    """The file's ConfigMaps and Secrets."""

    def only_run(self) -> GRPORun:
        if len(self.runs) > 1:
            raise InputError(
                f"{self.path}: holds {len(self.runs)} runs. Put the one to run in a file of its own."
            )
        return self.runs[0]


def _set(document: Json, assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    if not (path and equals):
        raise InputError(f"--set {assignment}: write it as FIELD=VALUE, such as training.maxSteps=5.")
    *parents, last = ["spec", *path.removeprefix("spec.").split(".")]
    node: Any = document
    try:
        for part in parents:
            if isinstance(node, dict) and node.get(part) is None:
                node[part] = {}
            node = node[int(part) if isinstance(node, list) else part]
        node[int(last) if isinstance(node, list) else last] = next(
            iter(parse_documents(text, f"--set {path}")), None
        )
    except (IndexError, TypeError, ValueError):
        raise InputError(f"--set {path}: the manifest has no such place. Lists count from 0.") from None


def _objects(path: Path) -> list[Json]:
    objects = []
    for document in read_documents(path):
        if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
            raise InputError(
                f"{path}: kind: this is not a Kubernetes manifest. Start it with `apiVersion: {API_VERSION}` "
                f"and `kind: {KIND}`."
            )
        items = document.get("items") if document["kind"] == "List" else None
        objects += (
            [item for item in items if isinstance(item, dict)] if isinstance(items, list) else [document]
        )
    return objects


def _is_ours(obj: Json) -> bool:
    """A slip in one of the two fields is reported as that, and not passed over as another kind."""
    return str(obj.get("kind")).lower() == KIND.lower() or obj.get("apiVersion") == API_VERSION


def load(path: Path, assignments: Sequence[str] | None = None) -> Manifest:
    objects = _objects(path)
    documents = [obj for obj in objects if _is_ours(obj)]
    if not documents:
        found = ", ".join(sorted({str(obj.get("kind")) for obj in objects})) or "nothing"
        raise InputError(
            f"{path}: kind: the file holds {found}, and no {KIND}. See examples/quickstart.yaml."
        )
    runs = []
    for number, document in enumerate(documents, 1):
        for assignment in assignments or ():
            _set(document, assignment)
        source = f"{path}, run {number}" if len(documents) > 1 else str(path)
        runs.append(parse_run(document | {"status": None}, source))  # as `kubectl apply` ignores a status
    companions = [obj for obj in objects if obj.get("kind") in ("ConfigMap", "Secret")]
    for obj in companions:
        if not isinstance(obj.get("metadata"), dict) or "name" not in obj["metadata"]:
            raise InputError(f"{path}: metadata.name: a {obj['kind']} has no name. Give it one.")
    return Manifest(path, runs, companions)
