"""`grpo eval`: benchmarks any model, with the code of the benchmark Job."""

import contextlib
import json
import logging
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from grpo_api.benchmarks import BenchmarkBase, results_path
from grpo_api.contract import Env
from grpo_api.errors import InputError
from grpo_api.retrieval import RETRIEVAL_SCORES
from grpo_api.text import read_text
from grpo_cli import evaluate_retriever
from grpo_cli.entries import (
    BENCHMARK_NAMES,
    benchmark_fields,
    environment_fields,
    named_fields,
    parse_benchmarks,
    parse_reward,
)
from grpo_cli.evaluate_language import Engine, Work, prepared
from grpo_cli.streams import stdout_to_stderr
from grpo_cli.summary_display import for_people

if TYPE_CHECKING:
    from grpo_trainer.benchmarks.folder import ProblemResult, Summary
    from grpo_trainer.benchmarks.job import Measure

_NAMES = ", ".join(name for name in BENCHMARK_NAMES if name != "workflow")  # only a run has one

# The library speaks of a manifest's fields.
_OPTIONS = {
    "spec.model.name": "MODEL",
    "spec.model.revision": "--revision",
    "spec.model.chatTemplate": "--chat-template",
    "spec.model.trustRemoteCode": "--trust-remote-code",
    "spec.hub.readSecretName, or HF_TOKEN": "HF_TOKEN",
    "spec.hub.readSecretName": "HF_TOKEN",
    "spec.model": "MODEL",
    "spec.reader.": "--reader's ",
    "set promptColumn": "set --prompt-column",
    "completionsPath": "--completions",
    "that the trainer can see": "on this machine",
    "; on a cluster, the benchmark's pod must mount the file": "",
}


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def evaluate(
    benchmark: Annotated[
        list[str],
        _option(
            "NAME",
            f"One of {_NAMES}. Fields of a manifest may follow, as in "
            "`lcb,release=v6,topP=0.9` or `{name: lcb, release: v6}`. Repeat it for several.",
            "--benchmark",
            "-b",
        ),
    ],
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A Hub id or a folder. Leave it out with --completions."),
    ] = None,
    path: Annotated[str | None, _option("FILE", "The problems, instead of the Hub's.", "--path")] = None,
    limit: Annotated[int | None, _option("N", "Use only the first N problems.")] = None,
    samples: Annotated[int | None, _option("N", "Completions for each problem.")] = None,
    temperature: Annotated[float | None, _option("T", "Of sampling; 0 is greedy. Default: 0.6.")] = None,
    max_completion_tokens: Annotated[
        int | None,
        _option("N", "The longest completion. Default: 32768, or 1024 for custom and environment."),
    ] = None,
    system_prompt: Annotated[str | None, _option("TEXT", "A system message for each prompt.")] = None,
    reward: Annotated[
        str | None, _option("NAME", "custom: the reward, as `grpo score` takes it.", "--reward", "-r")
    ] = None,
    prompt_column: Annotated[
        str | None, _option("NAME", "custom: the column of prompts. Default: prompt.")
    ] = None,
    environment: Annotated[
        str | None,
        _option("NAME", "environment: one, as in `sokoban,boxes=2`, or all `spec.environment` in braces."),
    ] = None,
    completions: Annotated[
        str | None, _option("FILE", "Grade these (`id`, `completion`) and generate none.")
    ] = None,
    output: Annotated[
        Path | None,
        _option(
            "DIR", "Keep the results in DIR/<benchmark>. The same command again resumes.", "--output", "-o"
        ),
    ] = None,
    baseline: Annotated[
        Path | None,
        _option("DIR", "Show the gain over an earlier --output, or over step 0 of a run's folder."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one line of JSON for each benchmark.")
    ] = False,
    engine: Annotated[
        Engine | None, typer.Option(help="What generates. Default: vllm with GPUs, else transformers.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="GPUs for vLLM, or for a retriever. Default: all.")
    ] = None,
    dtype: Annotated[str | None, _option("TYPE", "Precision on GPUs. Default: bfloat16.")] = None,
    revision: Annotated[
        str | None, _option("REF", "The model's branch, tag or commit on the Hub. Default: main.")
    ] = None,
    chat_template: Annotated[Path | None, _option("FILE", "A Jinja template to replace the model's.")] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    ] = False,
    router: Annotated[
        str | None, _option("URL", f"Use this sandbox router, with the token in {Env.SANDBOX_TOKEN}.")
    ] = None,
    reader: Annotated[
        str | None,
        _option(
            evaluate_retriever.READER_FORM,
            "answer_em, answer_f1: the reader, with any more of its fields. Its key is in READER_API_KEY.",
        ),
    ] = None,
) -> None:
    """Benchmark a model, or grade its completions. Starts the built-in sandbox when it needs one."""
    shared = {
        "path": path,
        "limit": limit,
        "samples": samples,
        "temperature": temperature,
        "maxCompletionTokens": max_completion_tokens,
        "systemPrompt": system_prompt,
        "completionsPath": completions,
        "environment": environment and environment_fields(environment),
    }
    for_custom = {"reward": reward and parse_reward(reward).to_json(), "promptColumn": prompt_column}
    described = {
        "name": model,
        "revision": revision,
        "dtype": dtype,
        "chatTemplate": chat_template and read_text(chat_template),
        "trustRemoteCode": trust_remote_code or None,
    }
    if revision is not None and model and os.path.isdir(model):  # noqa: PTH112 (false for too long a name)
        raise InputError(f"--revision: {model} is a folder, which has no revisions. Remove it.")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("grpo_trainer").setLevel(logging.INFO)
    entries = [benchmark_fields(text) for text in benchmark]
    with _explained(), contextlib.ExitStack() as stack:
        if reader or any(entry["name"] in RETRIEVAL_SCORES for entry in entries):
            others = {"engine": engine, "router": router}
            tests = evaluate_retriever.parse_benchmarks(entries, shared | for_custom | others)
            asked = named_fields(reader, "model", "--reader") if reader else None
            scorer = evaluate_retriever.RetrieverScorer(described, asked, gpus, tests)
            work: Work = [(each, partial(scorer.measure, each)) for each in tests]
        else:
            benchmarks = parse_benchmarks(benchmark, shared, for_custom)
            work = stack.enter_context(prepared(benchmarks, described, engine, gpus, router))
        baselines = [_baseline(baseline, each) if baseline else [] for each, _ in work]
        output = output or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for (each, measure), before in zip(work, baselines, strict=True):
            with stdout_to_stderr():
                summary = _run(each, measure, output / each.label, before)
            print(json.dumps(summary.to_json()) if as_json else for_people(summary), flush=True)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Bad input leaves as InputError, in the words of this command."""
    try:
        from grpo_trainer.core.errors import RewardError

        try:
            yield
        except (InputError, RewardError) as error:
            pattern = "|".join(map(re.escape, _OPTIONS))
            raise InputError(re.sub(pattern, lambda found: _OPTIONS[found[0]], str(error))) from None
    except ModuleNotFoundError as error:
        raise InputError(
            f"grpo eval needs {error.name}: pip install 'grpo-operator[trainer,sandbox]'."
        ) from None


def _baseline(folder: Path, benchmark: BenchmarkBase) -> list["ProblemResult"]:
    from grpo_trainer.benchmarks.folder import SUMMARY, ResultsFolder
    from grpo_trainer.benchmarks.protocols import differences

    for place in (folder / benchmark.label, folder / results_path(benchmark.label, 0), folder):
        if finished := ResultsFolder(place).finished():
            settings, results, _ = finished
            if changed := differences(settings.benchmark, benchmark):
                print(
                    f"{place} had another {', '.join(changed)}, so the gain is not the model's alone.",
                    file=sys.stderr,
                )
            return results
    raise InputError(
        f"--baseline {folder}: there is no {benchmark.label}/{SUMMARY} in it. Give the --output of a "
        "finished `grpo eval`, or the folder of a run with this benchmark."
    )


def _run(
    benchmark: BenchmarkBase, measure: "Measure", path: Path, baseline: Sequence["ProblemResult"]
) -> "Summary":
    from grpo_trainer.benchmarks.folder import ResultsFolder
    from grpo_trainer.benchmarks.scoring import with_gain

    folder = ResultsFolder(path)
    with folder.held():
        results, summary = measure(folder)
        summary = with_gain(summary, results, baseline)
        folder.write_summary(summary)
    if baseline and summary.gain is None:
        raise InputError(
            f"--baseline: it shares no problem with {benchmark.label}, whose score is {summary.score:.3f}. "
            "Score both on the same file."
        )
    return summary
