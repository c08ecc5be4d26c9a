"""Reads the options that stand for an entry of a manifest: `NAME,field=value`, or YAML in braces."""

import json
import re
from collections.abc import Sequence
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark, BenchmarkName
from grpo_api.errors import InputError
from grpo_api.field_types import fields_of
from grpo_api.modes import NO_EFFECT
from grpo_api.retrieval import RETRIEVAL_SCORES
from grpo_api.rewards import Reward, RewardName
from grpo_api.validation import cross_field_problems

BENCHMARK_NAMES = (*get_args(BenchmarkName), *RETRIEVAL_SCORES)


def _name_and_parameters(text: str) -> tuple[str, dict[str, str]]:
    name, *parameters = re.split(r",\s*(?=\w+=)", text.strip())
    return name, dict(parameter.split("=", 1) for parameter in parameters)


def parse_reward(text: str) -> Reward:
    """The reward that one --reward option describes."""
    fields: Any
    if text.lstrip().startswith("{"):
        try:
            fields = yaml.safe_load(text)
        except yaml.YAMLError as error:
            cause = getattr(error, "problem", error)
            raise InputError(
                f"--reward {text}: not valid YAML ({cause}). Put text in single quotes."
            ) from None
    else:
        name, parameters = _name_and_parameters(text)
        fields = {"name": "custom", "function": name} if ":" in name else {"name": name}
        fields.update(parameters)
    if fields.get("name") not in get_args(RewardName):
        raise InputError(
            f"--reward {text}: there is no reward {fields.get('name')!r}. Give one --reward for each, from "
            f"{', '.join(name for name in get_args(RewardName) if name != 'custom')}, or module:function."
        )
    try:
        reward = Reward.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        is_unknown = first["type"] == "extra_forbidden"
        cause = f"unknown; {Reward(name=fields['name']).takes()}" if is_unknown else first["msg"]
        raise InputError(f"--reward {text}: {first['loc'][0]}: {cause}.") from None
    if problems := reward.problems():
        raise InputError(f"--reward {text}: {problems[0].message}.")
    return reward


def parse_benchmarks(texts: Sequence[str], shared: Json, for_custom: Json) -> list[Benchmark]:
    """Options apply to every benchmark that does not set the same field itself."""
    entries = [benchmark_fields(text) for text in texts]
    has_custom = any(entry["name"] == "custom" for entry in entries)
    benchmarks: list[Benchmark] = []
    for text, entry in zip(texts, entries, strict=True):
        options = shared | (for_custom if entry["name"] == "custom" or not has_custom else {})
        fields = {name: value for name, value in options.items() if value is not None} | entry
        try:
            benchmark = Benchmark.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            known = ", ".join(fields_of(Benchmark))
            cause = first["msg"]
            if len(first["loc"]) == 1 and first["type"] == "extra_forbidden":
                cause = f"unknown; the fields are {known}"
            elif examples := getattr(fields_of(Benchmark).get(str(first["loc"][0])), "examples", None):
                cause = f"not in a known form; write it as {' or '.join(examples)}"
            raise InputError(f"--benchmark {text}: {'.'.join(map(str, first['loc']))}: {cause}.") from None
        if benchmark.name == "workflow":
            raise InputError(
                f"--benchmark {text}: only a run has a workflow. Add this to its spec.benchmarks."
            )
        if benchmark.source is not None:
            raise InputError(f"--benchmark {text}: only a run's mixture has sources. Remove source.")
        if benchmark.name == "environment" and not benchmark.environment:
            raise InputError(f"--benchmark {text}: say what to play, as in --environment sokoban.")
        for problem in cross_field_problems(benchmark, ""):
            subject = f"{problem.field} " * problem.message.startswith(NO_EFFECT)
            raise InputError(f"--benchmark {text}: {subject}{problem.message}.")
        if benchmark.label in (other.label for other in benchmarks):
            raise InputError(f"--benchmark {text}: two are called {benchmark.label}. Add ,alias=NAME to one.")
        benchmarks.append(benchmark)
    return benchmarks


def named_fields(text: str, first: str, option: str) -> Json:
    fields: Json
    if text.lstrip().startswith("{"):
        try:
            # By way of JSON, which turns YAML's dates back into text.
            fields = json.loads(json.dumps(yaml.safe_load(text), default=str))
        except (yaml.YAMLError, ValueError, TypeError) as error:
            cause = getattr(error, "problem", error)
            raise InputError(f"{option}: not valid YAML ({cause}). Put text in quotes.") from None
    else:
        name, parameters = _name_and_parameters(text)
        fields = {first: name} | parameters
    return fields


def environment_fields(text: str) -> Json:
    fields = named_fields(text, "name", f"--environment {text}")
    return fields if "mix" in fields else {"mix": [fields]}


def benchmark_fields(text: str) -> Json:
    fields = named_fields(text, "name", "--benchmark")
    if fields.get("name") not in BENCHMARK_NAMES:
        raise InputError(
            f"--benchmark {text}: there is no benchmark {fields.get('name')!r}. Give one --benchmark for "
            f"each, from {', '.join(BENCHMARK_NAMES)}."
        )
    if isinstance(fields.get("reward"), str):
        fields["reward"] = parse_reward(fields["reward"]).to_json()
    return fields
