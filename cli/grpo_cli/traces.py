"""`grpo traces`: the episodes that a run or a benchmark has kept."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from grpo_api import formats
from grpo_api.errors import InputError
from grpo_cli.stored_runs import readable
from grpo_trainer.core.episode import Episode
from grpo_trainer.episodes import traces as files
from grpo_trainer.storage import trace_files

if TYPE_CHECKING:
    from grpo_trainer.storage.objects.run_store import RunStore


def _file(source: Path, step: int | None) -> Path:
    if not source.is_dir():
        return source
    formats.RUN_FOLDER.check_folder(source)
    if not (kept := trace_files.by_step(source)):
        raise InputError(
            f"{source}: there are no traces in it. Give the folder of a run with tools, an environment or "
            "a workflow, or a benchmark's episodes.jsonl."
        )
    if not (earlier := [number for number in kept if step is None or number <= step]):
        raise InputError(
            f"--step {step}: the oldest traces that are kept are of step {min(kept)}. Ask for a later one."
        )
    return kept[earlier[-1]]


def _pull_batch(step: int | None, store: "RunStore") -> None:
    """Fetches the one file that `_file` will choose, or else the oldest, which its refusal names."""
    kept = sorted(f"{trace_files.TRACES}/{name}" for name in store.bucket.sizes(trace_files.TRACES))
    earlier = [name for name in kept if step is None or Path(name) <= trace_files.path_of(Path(), step)]
    store.records.pull({"format.json", *(earlier[-1:] or kept[:1])}.__contains__)


def _lines(episode: Episode) -> Iterator[str]:
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    yield f"=== {episode.task}: {episode.ending}, {reward}" + ", a success" * episode.is_success
    if episode.error:
        yield episode.error
    for trajectory in episode.trajectories:
        for messages, step in trajectory.shown_steps():
            yield from (f"--- {message['role']}\n{message['content']}" for message in messages)
            earned = (
                trajectory.reward if step.reward is None and step is trajectory.steps[-1] else step.reward
            )
            yield f"--- {trajectory.role}{'' if earned is None else f' (reward {earned:g})'}\n{step.reply}"
            yield from (f"--- tool: {call}" for call in step.calls)
    if episode.end_state:
        yield f"--- tests: {episode.end_state}"


def traces(
    source: Annotated[
        str,
        typer.Argument(
            metavar="RUN", help="A run's folder or URL, or a file of episodes.", show_default=False
        ),
    ],
    step: Annotated[
        int | None, typer.Option(metavar="N", help="The batch that this step trained on. Default: the last.")
    ] = None,
    failed: Annotated[bool, typer.Option("--failed", help="Only those that raised or timed out.")] = False,
    tool_errors: Annotated[
        bool, typer.Option("--tool-errors", help="Only those in which a call to a tool had an error.")
    ] = False,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Episodes to print. Default: all.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="One line each, with token ids and log-probabilities.")
    ] = False,
) -> None:
    """Read the episodes that a run has played."""
    with readable(source, partial(_pull_batch, step)) as folder:
        episodes = (each for each in files.read_episodes(_file(folder, step)) if each.error or not failed)
        _print(episodes, limit, tool_errors=tool_errors, as_json=as_json)


def _print(episodes: Iterator[Episode], limit: int | None, *, tool_errors: bool, as_json: bool) -> None:
    if tool_errors:
        episodes = (
            each for each in episodes if any(call.error for turn in each.steps for call in turn.calls)
        )
    for episode in islice(episodes, limit):
        if as_json:
            print(json.dumps(files.row(episode)))
        else:  # a model's text must not steer the terminal
            print(
                "".join(c for c in "\n".join(_lines(episode)) if c.isprintable() or c in "\n\t"), end="\n\n"
            )
