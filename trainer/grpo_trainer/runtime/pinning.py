"""Holds each attempt and benchmark Job of a run to the model, data and benchmarks that it started with.

What is on the Hub is read at its pinned commit. A local file that has changed is refused.
"""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from grpo_api import formats, pins
from grpo_api.benchmarks import LIVECODEBENCH, Benchmark, BenchmarkBase
from grpo_api.errors import InputError
from grpo_api.pins import DataPins, Pin
from grpo_api.run_spec import RunSpec
from grpo_api.saved_work import has_saved
from grpo_api.training import ModelSource, RowSource
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data import benchmark_files
from grpo_trainer.hub.outages import hub_outages

logger = logging.getLogger(__name__)

Spec = TypeVar("Spec", bound=RunSpec)
Source = TypeVar("Source", ModelSource, RowSource)

# What Transformers loads. Notes, results and other checkpoints in the folder may come and go.
_MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", "*processor_config.json"),
    *("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*", "retriever.json"),
    *("tokenizer*", "*_tokens*.json", "vocab*", "merges.txt", "*.model", "*.tiktoken", "chat_template.*"),
)


@dataclass(frozen=True)
class _Input:
    name: str
    source: str
    path: str | None
    """None unless it is local."""
    patterns: Sequence[str] = ()
    find_commit: Callable[[], str | None] = lambda: None

    def as_it_is_now(self) -> Pin | None:
        """None if it cannot be found, which is for whatever loads it to explain."""
        if self.path is None:
            commit = self.find_commit()
            return Pin(source=self.source, commit=commit) if commit else None
        files = pins.fingerprints(Path(self.path), self.patterns)
        return (
            Pin(source=self.source, path=self.path, patterns=list(self.patterns), files=files)
            if files
            else None
        )


def _model(model: ModelSource) -> _Input:
    def find_commit() -> str:
        from grpo_trainer.storage.model_files import fetch_description  # it imports torch

        with hub_outages(f"the model {model.label}"):
            return fetch_description(model).name

    is_local = Path(model.location).is_dir()
    patterns = (*_MODEL_FILES, "*.py") if model.trust_remote_code else _MODEL_FILES
    source = model.label if model.revision == "main" else f"{model.label}@{model.revision}"
    return _Input(pins.MODEL, source, model.location if is_local else None, patterns, find_commit)


def _local(name: str, path: str) -> _Input:
    """A data file, or a folder of tasks."""
    return _Input(name, path, path, ["**/*"] if Path(path).is_dir() else ())


def _dataset(dataset: RowSource, name: str) -> _Input:
    """`name` is that of its source in a mixture."""

    def find_commit() -> str:
        import datasets

        from grpo_trainer.data.rows import load_rows

        if dataset.revision and pins.is_commit(dataset.revision):
            return dataset.revision
        try:
            # It downloads no rows, and with no Hub it names the copy in the cache.
            builder = datasets.load_dataset_builder(dataset.name, dataset.config, revision=dataset.revision)
        except Exception:
            load_rows(dataset)  # which fails too, and says why in our words
            raise
        return str(builder.hash)

    if dataset.name is None:
        return _local(pins.dataset_pin(name), str(dataset.path))
    source = f"{dataset.name}@{dataset.revision}" if dataset.revision else dataset.name
    folder = dataset.name if Path(dataset.name).is_dir() else None
    return _Input(pins.dataset_pin(name), source, folder, ["**/*"], find_commit)


def _benchmark(benchmark: BenchmarkBase) -> _Input | None:
    """None for one that plays an environment, or reads a split of the run's data."""
    name, path = pins.benchmark_pin(benchmark.label), getattr(benchmark, "path", None)
    if path and isinstance(benchmark, Benchmark) and benchmark.name in LIVECODEBENCH:
        return _Input(name, path, path, benchmark_files.release_files(benchmark))
    if path:
        return _local(name, path)
    if repository := benchmark_files.repository_of(benchmark.name):
        return _Input(name, repository, None, find_commit=lambda: benchmark_files.newest_commit(repository))
    return None


def _held(wanted: _Input, old: Pin) -> Pin:
    if old.commit and wanted.path is None:
        logger.info("%s is read at its pinned commit, %s", wanted.source, old.commit)
        return old
    try:
        new = wanted.as_it_is_now()
    except RunFailure:  # a folder that is gone is for whatever needs it to report
        return old
    if new and pins.changes(old, new):
        raise RunFailure("InputChanged", pins.refusal(wanted.name, old, new))
    return new or old


def _pin(wanted: _Input, run_dir: Path, *, is_binding: bool, inherited: Pin | None = None) -> Pin | None:
    """Holds the input to its pin, or else to the `inherited` one. With neither, pins it as it is."""
    old = pins.read_pin(run_dir, wanted.name)
    if old and old.source != wanted.source and has_saved(run_dir):
        return None  # the checkpoint refuses a changed spec, and the pin must outlast that
    old, inherited = (pin if pin and pin.source == wanted.source else None for pin in (old, inherited))
    if old and is_binding:
        return _held(wanted, old)
    if (new := _held(wanted, inherited) if inherited else wanted.as_it_is_now()) is None:
        return None
    if old and (changed := pins.changes(old, new)):
        logger.warning(
            "%s has changed (%s). No stored work rests on it, so it is pinned anew.", new.source, changed
        )
    elif old is None and pins.is_binding(run_dir, wanted.name):
        logger.warning(
            "%s had no pin, so a change until now goes unnoticed. It is pinned as it is.", new.source
        )
    if new != old:
        pins.write_pin(run_dir, wanted.name, new)
    return new


def _at_commit(source: Source, pin: Pin | None) -> Source:
    return source.model_copy(update={"revision": pin.commit}) if pin and pin.commit else source


def with_pins(spec: Spec, model: Pin | None, data: DataPins) -> Spec:
    """The spec to load from. Checkpoints keep the user's own."""
    datasets = {name: _at_commit(dataset, data.get(name)) for name, dataset in spec.datasets.items()}
    return spec.with_datasets(datasets).model_copy(update={"model": _at_commit(spec.model, model)})


def as_trained(spec: Spec, run_dir: Path) -> Spec:
    """The spec with its data at the commit that training reads."""
    return with_pins(spec, None, pins.read_dataset_pins(run_dir, spec.datasets))


def pin_inputs(spec: RunSpec, run_dir: Path, resume_dir: Path | None) -> tuple[Pin | None, DataPins]:
    """For rank 0, at the start of each attempt. Returns the pins of the model and of the data."""
    if resume_dir:
        formats.RUN_FOLDER.check_folder(resume_dir)
    # A checkpoint's adapters and reference model hold only with the model that it was trained from.
    inherited = pins.read_pin(resume_dir, pins.MODEL) if resume_dir else None
    is_binding = pins.is_binding(run_dir, pins.MODEL)
    model, data = _pin(_model(spec.model), run_dir, is_binding=is_binding, inherited=inherited), {}
    scored = [each for each in spec.benchmarks if pins.is_binding(run_dir, pins.benchmark_pin(each.label))]
    for name, dataset in spec.datasets.items():
        is_scored = any(_reads_split(benchmark, name) for benchmark in scored)
        is_binding = is_scored or pins.is_binding(run_dir, pins.dataset_pin(name))
        data[name] = _pin(_dataset(dataset, name), run_dir, is_binding=is_binding)
    # Their Jobs check these pins, and make those of files that only they can see.
    for wanted in filter(None, map(_benchmark, spec.benchmarks)):
        if pins.read_pin(run_dir, wanted.name) is None:
            with contextlib.suppress(InputError):
                _pin(wanted, run_dir, is_binding=False)
    return model, data


def _reads_split(benchmark: BenchmarkBase, source: str) -> bool:
    return bool(getattr(benchmark, "split", None)) and (getattr(benchmark, "source", None) or "") == source


def pin_for_benchmark(
    spec: Spec, benchmark: BenchmarkBase, run_dir: Path, *, loads_starting_model: bool
) -> tuple[Spec, str | None]:
    """For a benchmark Job. Returns the spec to load from, and the benchmark's commit on the Hub."""
    model = _pin(_model(spec.model), run_dir, is_binding=True) if loads_starting_model else None
    data = {
        name: _pin(_dataset(dataset, name), run_dir, is_binding=True)
        for name, dataset in spec.datasets.items()
        if _reads_split(benchmark, name)
    }
    own = None
    if wanted := _benchmark(benchmark):
        own = _pin(wanted, run_dir, is_binding=wanted.path is None or pins.is_binding(run_dir, wanted.name))
    return with_pins(spec, model, data), own.commit if own else None


def local_data_pins(spec: RunSpec) -> DataPins:
    """What a run would pin of its local data. It stores nothing."""
    wanted = {name: _dataset(dataset, name) for name, dataset in spec.datasets.items()}
    return {name: each.as_it_is_now() for name, each in wanted.items() if each.path}
