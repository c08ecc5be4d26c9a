"""`grpo import`: reads the files and the options, and prints the manifest and the notes."""

import re
import sys
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from grpo_api.base import Json
from grpo_api.credentials import holds_secret
from grpo_api.errors import InputError
from grpo_api.overrides import parts_of
from grpo_api.redaction import redacted
from grpo_api.run_spec import RunSpec
from grpo_api.spec import GRPORunSpec
from grpo_api.validation import parse_run
from grpo_api.yaml_files import dump_documents, parse_documents
from grpo_cli.importing import names, sweeps
from grpo_cli.importing.draft import Imported, document
from grpo_cli.importing.notes import Note, Topic, laid_out
from grpo_cli.importing.open_r1.launch import MOST_GPUS
from grpo_cli.importing.source import Options, Source


class TrlChoice(StrEnum):
    V0_17 = "0.17"
    V0_18 = "0.18"
    CURRENT = "current"


def _episode_batch(spec: GRPORunSpec) -> str:
    episodes, steps = spec.episodes, spec.passes_per_batch
    groups = f"{spec.algorithm.generations} for each of {episodes.groups} tasks"
    kept = f", filtered to {episodes.filter.share:.0%} of the tasks" if episodes.filter else ""
    trained = f"trained on in {steps} optimiser step{'s' * (steps > 1)}"
    return f"effective batch {spec.batch_size} episodes ({groups}){kept}, {trained}"


def effective_batch(spec: RunSpec) -> str:
    if isinstance(spec, GRPORunSpec) and spec.has_episodes:
        return _episode_batch(spec)
    workers, per_pass = spec.workers, spec.training.per_device_batch_size
    size = spec.batch_size if isinstance(spec, GRPORunSpec) else spec.step_size
    devices = f"{workers.world_size} {'GPU' if workers.gpus else 'CPU'}{'s' * (workers.world_size > 1)}"
    count = size // (workers.world_size * per_pass)
    product = f"{devices} x {count} micro-batch{'es' * (count > 1)} of {per_pass}"
    if not isinstance(spec, GRPORunSpec):
        unit = "transitions" if spec.kind == "RetrieverRun" else "sequences"
        return f"effective batch {size} {unit} ({product})"
    generations = spec.algorithm.generations
    groups = f"{generations} for each of {size // generations} prompts"
    return f"effective batch {size} completions ({product}), {groups}"


def _assignments(assignments: Sequence[str]) -> tuple[dict[str, str], Json]:
    """Those to keys of the recipe, and those to fields of the spec."""
    keys, fields = {}, {}
    for assignment in assignments:
        key, equals, text = assignment.lstrip("+").partition("=")  # as Hydra adds a key
        if not (equals and re.fullmatch(r"[\w.\[\]/-]+", key)):
            raise InputError("--set: write it as KEY=VALUE, such as max_steps=5 or storage.size=500Gi.")
        if "." not in key:
            keys[key] = text
        elif holds_secret(text):
            raise InputError(f"--set {key}: this looks like a token. Put it in a Secret, and name that.")
        else:
            fields[".".join(parts_of(key))] = next(iter(parse_documents(text, f"--set {key}")), None)
    return keys, fields


def _import_all(files: Sequence[Path], keys: dict[str, str], options: Options) -> list[Imported]:
    from grpo_cli.importing import kinds  # no other command needs the importers, or OmegaConf

    runs = []
    errors: dict[str, None] = {}
    for file in files:
        try:
            runs.append(kinds.imported(kinds.source_of(file, keys), options))
        except InputError as error:
            errors[str(error)] = None  # a slip in the launcher's config comes up for each recipe
    if errors:
        raise InputError("\n".join(errors))
    return runs


def converted(runs: Sequence[Imported], name: str | None, *, as_sweep: bool) -> tuple[list[Json], str]:
    """The manifest's documents, and what to tell the user."""
    if as_sweep:
        sweep = sweeps.folded(runs, name)
        documents, extra = [sweep.document], [sweep.notes] * len(runs)
        titles = [member.run.metadata.name for member in sweep.members]
    else:
        titles = names.run_names(runs, name)
        documents = [document(run.spec.kind, t, run.written) for t, run in zip(titles, runs, strict=True)]
        for each in documents:
            parse_run(each, "--name")
        clash = Note(Topic.TO_DO, (), "runs would publish to one branch; give each its own spec.hub.revision")
        extra = [[clash] * is_shared for is_shared in sweeps.sharing_a_branch(runs)]
    lines = [f"{title}: {effective_batch(run.spec)}." for title, run in zip(titles, runs, strict=True)]
    notes = {title: [*run.notes, *more] for title, run, more in zip(titles, runs, extra, strict=True)}
    return documents, redacted("\n".join([*lines, laid_out(notes)]))


def import_(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE",
            help="Recipes of open-r1, scripts of verl, or configs of verl, RAGEN, rLLM or Q-RAG. "
            "- is standard input.",
            show_default=False,
        ),
    ],
    nodes: Annotated[
        int | None,
        typer.Option(min=1, max=512, metavar="N", help="Training nodes. Default: the config's, or 1."),
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=MOST_GPUS,
            metavar="N",
            help="Trainer GPUs on each node, without vLLM's. Default: the file's, or what is left of 8, "
            "or the nearest count that fits the batch. 0 trains on the CPU.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The name of the run or sweep, or the start of several runs' names.",
        ),
    ] = None,
    launcher: Annotated[
        Path | None,
        typer.Option(
            "--accelerate",
            "--deepspeed",
            metavar="FILE",
            help="A config of either, for sharding and offload.",
        ),
    ] = None,
    hub_owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="The user or organisation of a Hub id that names none.")
    ] = None,
    trl: Annotated[
        TrlChoice | None,
        typer.Option(help="The TRL whose defaults the recipe relied on. Default: the oldest with its keys."),
    ] = None,
    dataset: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="rLLM: a Hub id or a file. Default: the tutorial's countdown tasks."
        ),
    ] = None,
    validation: Annotated[
        str | None,
        typer.Option(metavar="ROWS", help="rLLM: the held-out rows, as a split of the data set or a file."),
    ] = None,
    workflow: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="rLLM: single_turn, multi_turn, solver_judge (the default), or module:function.",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="verl, RAGEN: batches to train on. Default: the config's, or RAGEN's 200.",
        ),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Write one GRPOSweep of all the recipes.")] = False,
    set_: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Change a key of the recipe or a variable of the script, as in `max_steps=5`, or with a dot "
            "a field of the spec, as in `storage.className=fast`.",
        ),
    ] = None,
) -> None:
    """Turn recipes into a manifest on standard output. Notes go to standard error."""
    try:
        keys, fields = _assignments(set_ or ())
        config = Source.read(launcher) if launcher else None
        options = Options(
            nodes or 1,
            gpus,
            config,
            hub_owner,
            trl.value if trl else None,
            fields,
            dataset=dataset,
            validation=validation,
            workflow=workflow,
            steps=steps,
            overrides_nodes=bool(nodes),
        )
        documents, told = converted(_import_all(files, keys, options), name, as_sweep=sweep)
    except InputError as error:
        raise InputError(redacted(str(error))) from None
    print(told, file=sys.stderr, flush=True)
    # A manifest is UTF-8 whatever the terminal's encoding is.
    sys.stdout.buffer.write(dump_documents(documents).encode())
