"""Writes a first manifest, with a comment on each part."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpo_api import API_VERSION
from grpo_api.base import Json
from grpo_api.validation import parse_run
from grpo_api.yaml_files import dump_documents
from grpo_cli.init.tasks import Columns, Task

_HEAD = """\
# grpo preflight FILE     checks the data, the rewards and the memory
# grpo run FILE           trains on this machine
# kubectl apply -f FILE   trains on a cluster
"""
_BOXED = "Reason step by step, and put your final answer in \\boxed{}."
_SYSTEM_PROMPTS = {
    Task.MATHS: _BOXED,
    Task.TOOLS: f"Use Python for any calculation. {_BOXED}",
    Task.CODE: "Answer with the whole program, in one Python code block.",
    Task.COUNTDOWN: "Put your final expression between <answer> and </answer>.",
}
_FUNCTION = '''\
def reward(completions, **columns):
    """Returns a number for each completion. `columns` has a list for each other column of the data."""
    return {}
'''
_MATCH = "[float(str(answer).strip() in text) for text, answer in zip(completions, columns[{!r}])]"
_BRIEF = "[1 / (1 + len(text) / 100) for text in completions]"

Part = tuple[str, str, Any]
"""A key of the spec, its comment, and its value."""


@dataclass(frozen=True)
class Wishes:
    name: str
    model: str
    dataset: Json
    held_out: Json | None
    gpus: int
    columns: Columns


def _reward(wishes: Wishes) -> tuple[str, Json]:
    column = wishes.columns.answer
    match wishes.columns.task:
        case Task.CODE:
            return "1 if the program passes all tests, in a sandbox.", {
                "name": "binary_code",
                "column": column,
            }
        case Task.COUNTDOWN:
            return "1 if the expression reaches the target.", {"name": "countdown"}
        case Task.CUSTOM:
            own = {"function": "my_reward:reward", "configMap": wishes.name, "input": "Text"}
            return "The function in the ConfigMap above.", {"name": "custom", **own}
    return "1 if the final answer equals that in the column.", {"name": "accuracy", "column": column}


def _workers(gpus: int, servers: int = 0) -> Iterator[Part]:
    if gpus:
        what = "GPUs that train. vLLM has rollout.gpus more." if servers else "GPUs on each node."
        yield "workers", f"{what} Add `nodes` for more machines.", {"gpus": gpus - servers}


def _updates(trainers: int, full_rate: float) -> Part:
    if trainers > 1:
        return (
            "training",
            "All weights train, sharded over the GPUs.",
            {"learningRate": full_rate, "sharding": "FSDP2"},
        )
    comment = "LoRA needs the least memory. Without it all weights train, at a tenth of this rate."
    return "training", comment, {"learningRate": round(10 * full_rate, 9), "lora": {"rank": 16}}


def _of_grpo(wishes: Wishes) -> Iterator[Part]:
    task, gpus, (meaning, reward) = wishes.columns.task, wishes.gpus, _reward(wishes)
    prompts = {"promptColumn": wishes.columns.prompt}
    prompts |= {"systemPrompt": _SYSTEM_PROMPTS[task]} if task in _SYSTEM_PROMPTS else {}
    yield "dataset", "One prompt in each row.", wishes.dataset | prompts
    if task is Task.TOOLS:
        yield "tools", "The model may run Python, in a sandbox, before it answers.", [{"name": "python"}]
    yield "rewards", f"{meaning} Several rewards are added up, by their `weight`.", [reward]
    yield (
        "algorithm",
        "Completions of each prompt. GRPO learns from how their rewards differ.",
        {"generations": 8},
    )
    servers = -(-gpus // 4) if gpus > 1 else 0
    key, comment, training = _updates(gpus - servers, 1e-6)
    if task is Task.TOOLS:
        yield "episodes", "Prompts in each step.", {"groups": 8 * gpus or 2}
    else:
        training |= {"perDeviceBatchSize": 8, "gradientAccumulationSteps": 8 if gpus else 2}
        comment += " A step has GPUs x perDeviceBatchSize x gradientAccumulationSteps completions."
    yield key, comment, training | {"maxSteps": 200 if gpus else 20}
    engine: Json = {"gpus": servers} if servers else {"engine": "Colocated"} if gpus else {}
    yield (
        "rollout",
        "Longer completions are cut off.",
        engine | {"maxCompletionTokens": 1024 if gpus else 256},
    )
    yield from _workers(gpus, servers)
    if wishes.held_out:
        how = {"name": "workflow"} if task is Task.TOOLS else {"name": "custom", "reward": reward}
        comment = "Scores the starting model and each export, on rows that training never sees."
        yield "benchmarks", comment, [how | {"alias": "held-out"} | wishes.held_out]


def _of_sft(wishes: Wishes) -> Iterator[Part]:
    columns = wishes.columns
    named = {"messagesColumn" if columns.holds_messages else "textColumn": columns.prompt}
    if columns.answer:
        named = {"promptColumn": columns.prompt, "completionColumn": columns.answer}
    yield "dataset", "The examples to imitate.", wishes.dataset | named
    yield "sequences", "Longer examples are cut.", {"maxTokens": 2048 if wishes.gpus else 512}
    yield _updates(wishes.gpus, 1e-5)
    yield from _workers(wishes.gpus)


def _of_retriever(wishes: Wishes) -> Iterator[Part]:
    yield "dataset", "Questions, each with its passages and the gold ones among them.", wishes.dataset
    yield "retrieval", "As many picks as a question has gold passages.", {"picks": wishes.columns.picks}
    batch = {"perDeviceBatchSize": 32, "gradientAccumulationSteps": 1}
    steps = {"learningRate": 5e-5, "warmupSteps": 3, "maxSteps": 1000 if wishes.gpus else 40}
    yield "training", "A step has GPUs x perDeviceBatchSize picks.", steps | batch
    yield from _workers(wishes.gpus)
    if wishes.held_out:
        comment = "Holds each export against plain similarity, on questions that training never sees."
        yield "benchmarks", comment, [{"name": "fact_f1"} | wishes.held_out]


def _config_map(wishes: Wishes) -> str:
    answer = wishes.columns.answer
    code = _FUNCTION.format(_MATCH.format(answer) if answer else _BRIEF)
    does = "pays for a completion that contains the answer" if answer else "pays for being brief"
    body = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": wishes.name}}
    text = dump_documents([body | {"data": {"my_reward.py": code}}])
    return f"\n# Put your reward here. This one only {does}.\n{text}---\n"


def manifest(wishes: Wishes) -> str:
    """Raises InvalidRun if a name or a path is one that the API refuses."""
    kinds = {Task.SFT: ("SFTRun", _of_sft), Task.RETRIEVER: ("RetrieverRun", _of_retriever)}
    kind, parts_of = kinds.get(wishes.columns.task, ("GRPORun", _of_grpo))
    parts: list[Part] = [
        ("model", "A model on the Hub, or a folder.", {"name": wishes.model}),
        *parts_of(wishes),
        ("checkpoints", "How often the model is exported, and so scored and published.", {"every": "25%"}),
    ]
    head: Json = {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": wishes.name}}
    parse_run(head | {"spec": {key: value for key, _, value in parts}}, "grpo init")
    spec = "".join(
        textwrap.fill(comment, 100, initial_indent="# ", subsequent_indent="# ")
        + f"\n{dump_documents([{key: value}])}"
        for key, comment, value in parts
    )
    spec += "# To publish each export: hub: {repo: my-org/my-model, secretName: hf}\n"
    if "path" in wishes.dataset:
        spec += "# On a cluster, mount the data with workers.volumes and workers.volumeMounts.\n"
    code = _config_map(wishes) if wishes.columns.task is Task.CUSTOM else ""
    return f"{_HEAD}{code}{dump_documents([head])}spec:\n{textwrap.indent(spec, '  ')}"
