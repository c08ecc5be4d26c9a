"""Reads the runs and sweeps in a manifest file, with changes from the command line."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from grpo_api import API_VERSION
from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.kinds import RESOURCES, SWEEP
from grpo_api.overrides import NoSuchPlace, assign, parts_of
from grpo_api.retired_args import newly_retired
from grpo_api.run import Resource, Run
from grpo_api.sweep import GRPOSweep, GRPOSweepSpec
from grpo_api.validation import InvalidRun, parse_object
from grpo_api.variants import members_of
from grpo_api.yaml_files import parse_documents, read_documents

FileArgument = Annotated[
    Path, typer.Argument(metavar="FILE", help="A manifest with runs or sweeps.", show_default=False)
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Change the spec, as in `training.maxSteps=5` or `rewards.0.weight=2`. `null` unsets a field.",
    ),
]
_OF_THE_SWEEP = {field.alias for field in GRPOSweepSpec.model_fields.values()}


@dataclass(frozen=True)
class Manifest:
    path: Path
    objects: list[Run | GRPOSweep]
    companions: list[Json]
    """The file's ConfigMaps and Secrets."""

    @property
    def runs(self) -> list[Run]:
        """With those of each sweep."""
        return [run for obj in self.objects for run in runs_of(obj, str(self.path))]

    def work_dir(self, run: Run) -> Path:
        """Relative paths start at the manifest, unless they lead somewhere only from the current folder."""
        data = (dataset.path for dataset in run.spec.datasets.values())
        paths = [path for path in (*data, run.spec.model.name) if path]
        only_from_here = any(Path(path).exists() and not (self.path.parent / path).exists() for path in paths)
        return Path.cwd() if only_from_here else self.path.parent


def runs_of(obj: Run | GRPOSweep, source: str) -> list[Run]:
    return [obj] if isinstance(obj, Run) else [member.run for member in members_of(obj, source)]


def refuse_retired(obj: Run | GRPOSweep, source: str, stored: Resource | None = None) -> None:
    """Refuses a retired key of `trainerArgs`, unless the object as it was stored earlier has it too."""
    earlier = runs_of(stored, source) if isinstance(stored, Run | GRPOSweep) else []
    specs = {run.metadata.name: run.spec for run in earlier}
    found = (newly_retired(run.spec, specs.get(run.metadata.name)) for run in runs_of(obj, source))
    if problems := list(dict.fromkeys(problem for each in found for problem in each)):
        raise InvalidRun(source, problems)


def _set(document: Json, assignment: str) -> None:
    path, equals, text = assignment.partition("=")
    if not (path and equals):
        raise InputError(f"--set {assignment}: write it as FIELD=VALUE, such as training.maxSteps=5.")
    is_of_template = document.get("kind") == SWEEP and parts_of(path)[0] not in _OF_THE_SWEEP
    whole = ".".join(["spec", *["template", "spec"] * is_of_template, *parts_of(path)])
    try:
        assign(document, f"spec.{whole}", next(iter(parse_documents(text, f"--set {path}")), None))
    except NoSuchPlace:
        raise InputError(f"--set {path}: the manifest has no such place. Lists count from 0.") from None


def _objects(path: Path) -> list[Json]:
    objects = []
    for document in read_documents(path):
        if not isinstance(document, dict) or not isinstance(document.get("kind"), str):
            is_recipe = isinstance(document, dict) and "model_name_or_path" in document
            fix = f"Start it with `apiVersion: {API_VERSION}` and `kind: GRPORun`."
            raise InputError(
                f"{path}: kind: this is not a Kubernetes manifest. "
                + ("It is a recipe, which `grpo import` turns into one." if is_recipe else fix)
            )
        items = document.get("items") if document["kind"] == "List" else None
        objects += (
            [item for item in items if isinstance(item, dict)] if isinstance(items, list) else [document]
        )
    return objects


def _is_ours(obj: Json) -> bool:
    """A slip in one of the two fields is reported as that, and not passed over as another kind."""
    return str(obj.get("kind")).lower() in map(str.lower, RESOURCES) or obj.get("apiVersion") == API_VERSION


def load(path: Path, assignments: Sequence[str] | None = None) -> Manifest:
    """An assignment goes to every run and sweep. In a sweep, a field of a run means that of its template."""
    objects = _objects(path)
    documents = [obj for obj in objects if _is_ours(obj)]
    if not documents:
        found = ", ".join(sorted({str(obj.get("kind")) for obj in objects})) or "nothing"
        raise InputError(
            f"{path}: kind: the file holds {found}, and no GRPORun, SFTRun, RetrieverRun or GRPOSweep. See "
            "examples/quickstart.yaml."
        )
    ours = []
    for number, document in enumerate(documents, 1):
        for assignment in assignments or ():
            _set(document, assignment)
        source = f"{path}, run {number}" if len(documents) > 1 else str(path)
        parsed = parse_object(document | {"status": None}, source)  # as `kubectl apply` ignores a status
        assert isinstance(parsed, Run | GRPOSweep)
        runs_of(parsed, source)
        ours.append(parsed)
    companions = [obj for obj in objects if obj.get("kind") in ("ConfigMap", "Secret")]
    for obj in companions:
        if not isinstance(obj.get("metadata"), dict) or "name" not in obj["metadata"]:
            raise InputError(f"{path}: metadata.name: a {obj['kind']} has no name. Give it one.")
    return Manifest(path, ours, companions)


def load_new(path: Path, assignments: Sequence[str] | None = None) -> Manifest:
    """Loads objects that are yet to be created."""
    manifest = load(path, assignments)
    for obj in manifest.objects:
        refuse_retired(obj, f"{path}, {obj.metadata.name}" if len(manifest.objects) > 1 else str(path))
    return manifest
