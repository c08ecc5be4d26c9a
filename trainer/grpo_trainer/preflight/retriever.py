"""The checks of a RetrieverRun, but for the Hub's."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import transformers

from grpo_api.errors import Outage
from grpo_api.preflight import Check
from grpo_api.reader import Reader, ReaderSidecar
from grpo_api.retrieval import RetrievalBenchmark
from grpo_api.retriever import RetrieverRunSpec
from grpo_api.training import Model
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.preflight import disk, steps
from grpo_trainer.preflight.benchmarks import check_held_out
from grpo_trainer.preflight.footprint import RUNTIME_BYTES
from grpo_trainer.preflight.memory import ASSUMED_GPU_BYTES
from grpo_trainer.preflight.model import bytes_to_download
from grpo_trainer.preflight.other_inputs import check_resume
from grpo_trainer.preflight.shape import number_bytes, quantity_bytes
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.uploads import check_uploads
from grpo_trainer.preflight.verdicts import noting, passed, size, verdict, warning
from grpo_trainer.retriever.benchmark import benchmark_questions, comparison_of
from grpo_trainer.retriever.model_folder import origin_of, read_config, read_saved
from grpo_trainer.retriever.reader import ReaderClient
from grpo_trainer.retriever.survey import survey, training_questions
from grpo_trainer.retriever.tokens import Tokens
from grpo_trainer.runtime.failures import describe
from grpo_trainer.storage import model_files

# For each parameter of one encoder. There are two, in float32, and each has a target and AdamW's two moments.
_EXPORT_BYTES, _CHECKPOINT_BYTES, _GRADIENT_BYTES = 8, 32, 8
_READER_WAIT_SECONDS = 10


@dataclass(frozen=True)
class _Sizes:
    parameters: int
    activation_bytes: int
    """Of the longest micro-batch."""
    download_bytes: int


def _traced_tokens(spec: RetrieverRunSpec, tokens: Tokens) -> int:
    """For one transition, the most that pass through an encoder with a gradient."""
    retrieval, is_cosine = spec.retrieval, spec.model.scoring == "Cosine"
    is_ranked = is_cosine and spec.algorithm.ranking_weight
    passages = spec.algorithm.top_k + retrieval.picks if is_ranked else 1
    whole = is_cosine + passages * (not spec.training.freeze_passage_encoder)
    return tokens.longest_state + whole * retrieval.max_passage_tokens


def _sizes(spec: RetrieverRunSpec) -> _Sizes:
    model, folder = spec.model, model_files.fetch_description(spec.model)
    tokenizer = model_files.load_tokenizer(model, folder)
    tokens = Tokens(tokenizer, spec.retrieval, origin_of(model, folder, read_saved(folder)))
    config = read_config(model, folder, spec.retrieval, tokens)
    with torch.device("meta"):
        skeleton = transformers.AutoModel.from_config(config, trust_remote_code=model.trust_remote_code)
    width = 12 * config.hidden_size + 4 * getattr(config, "intermediate_size", 4 * config.hidden_size)
    read = spec.training.per_device_batch_size * _traced_tokens(spec, tokens)
    return _Sizes(
        sum(parameter.numel() for parameter in skeleton.parameters()),
        number_bytes(spec) * width * config.num_hidden_layers * read,
        bytes_to_download(model, folder),
    )


def _check_memory(spec: RetrieverRunSpec, sizes: _Sizes) -> Check:
    certain = sizes.parameters * (_CHECKPOINT_BYTES + _GRADIENT_BYTES)
    cast = 2 * 2 * sizes.parameters if spec.dtype != "float32" else 0
    runtime = RUNTIME_BYTES if spec.workers.gpus else 0
    total = certain + cast + sizes.activation_bytes + runtime
    limits = spec.workers.resources.limits if spec.workers.resources else {}
    given = spec.preflight.gpu_memory if spec.workers.gpus else limits.get("memory")
    assumed = ASSUMED_GPU_BYTES if spec.workers.gpus else math.inf
    room = quantity_bytes(given) if given else assumed
    summary = f"Each trainer needs about {size(total)}, with {size(certain)} of weights and optimiser."
    if total <= room:
        return passed("memory", summary)
    fix = "Lower spec.training.perDeviceBatchSize or spec.model.layers, or use a smaller model."
    has = f"It has {size(room)}{'' if given else ' (assumed; set spec.preflight.gpuMemory)'}."
    return verdict(
        "memory", "Error" if given and certain > room else "Warning", "OutOfMemory", f"{summary} {has} {fix}"
    )


def _check_disk(spec: RetrieverRunSpec, sizes: _Sizes, run_dir: Path | None) -> Check:
    needed = disk.for_saves(
        spec,
        steps.count_saves(spec, spec.training.max_steps),
        checkpoint=sizes.parameters * _CHECKPOINT_BYTES,
        export=sizes.parameters * _EXPORT_BYTES,
        download_bytes=sizes.download_bytes,
    )
    return disk.check_disk(spec, needed, disk.Volume.holding(run_dir) if run_dir else None)


def _check_served_reader(reader: Reader) -> Check:
    own = reader.sidecar or ReaderSidecar()
    if own.volume_mounts or any("revision" in argument for argument in own.args or ()):
        return warning("reader", "NotChecked", "The sidecar's own mounts or args say where its model is.")
    try:
        model = Model(name=reader.model)
        bytes_to_download(model, model_files.fetch_description(model))
    except RunFailure as error:
        raise RunFailure(error.reason, str(error).replace("spec.model.name", "spec.reader.model")) from None
    return passed("reader", f"The sidecar can load {reader.model}.")


def _check_endpoint(reader: Reader, key: str | None) -> Check:
    """A reader that is down only warns, since training waits for it."""
    if reader.secret_name and key is None:
        return warning(
            "reader", "NotChecked", "The key is in a Secret. To check it here, set READER_API_KEY."
        )
    patience = min(reader.retry_seconds, _READER_WAIT_SECONDS)
    client = ReaderClient(reader.model_copy(update={"retry_seconds": patience}), key=key)
    try:
        (reply,) = client.answer([("In which city is the tower?", ["The tower is in Paris."])])
    except Outage as error:
        return warning("reader", "ReaderAway", str(error))
    if not reply:
        fix = "Raise spec.reader.maxCompletionTokens, or turn thinking off with spec.reader.chatTemplateArgs."
        return warning("reader", "NoAnswer", f"The reader gave no answer to an easy question. {fix}")
    return passed("reader", f"{reader.model} answers.")


def _check_benchmark(spec: RetrieverRunSpec, benchmark: RetrievalBenchmark) -> Check:
    """Only ever warns, since spec.evaluation may give the benchmark's pods other volumes."""
    try:
        count = sum(1 for _ in benchmark_questions(benchmark, spec.dataset, spec.retrieval))
    except Exception as cause:
        return warning("benchmarks", describe(cause, 0).reason, str(cause))
    return passed("benchmarks", f"{benchmark.label}: {count:,} questions can be read.")


def check_retriever(spec: RetrieverRunSpec, here: Surroundings) -> list[Check]:
    found: list[Check] = []
    with noting("data", found):
        data = survey(spec, training_questions(spec))
        note = data.warning(spec)
        summary = f"{data.questions:,} questions, with {data.passages:,} passages."
        found.append(warning("data", "OutOfReach", note) if note else passed("data", summary))
        if data.dropped:
            found.append(warning("data", "BadRows", data.dropped))
        found += steps.check_steps(spec, data.questions)
    if here.has_model:
        with noting("model", found):
            sizes = _sizes(spec)
            found.append(
                passed("model", f"Each encoder of {spec.model.label} has {sizes.parameters:,} parameters.")
            )
            found += [_check_memory(spec, sizes), _check_disk(spec, sizes, here.run_dir)]
            found += check_uploads(spec, sizes.parameters * _EXPORT_BYTES, spec.training.max_steps)
    if spec.reader:
        with noting("reader", found):
            found.append(
                _check_endpoint(spec.reader, here.reader_key)
                if spec.reader.url
                else _check_served_reader(spec.reader)
            )
    if spec.resume_from and here.resume_dir:
        with noting("resume", found):
            found.append(check_resume(spec, here.resume_dir, spec.training.max_steps))
    has_data = not any(check.name == "data" and check.level == "Error" for check in found)
    for benchmark in spec.benchmarks:
        found.append(_check_benchmark(spec, benchmark))
        if has_data and found[-1].level == "Passed":
            found += check_held_out(benchmark.label, partial(comparison_of, benchmark, spec))
    return found
