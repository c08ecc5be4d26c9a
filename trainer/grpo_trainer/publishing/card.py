"""The model card of a revision. Users' text appears only inside code blocks and the front matter."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from grpo_api.credentials import is_secret_key
from grpo_api.gains import gain_text
from grpo_api.hub import REPO
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.literal_secrets import without_literal_secrets
from grpo_api.pods import PodOptions
from grpo_api.redaction import redacted
from grpo_api.reports import PublishOrder
from grpo_api.run import Run
from grpo_api.run_spec import RunSpec
from grpo_api.status import BenchmarkResult

# How a cluster runs the pods says nothing of the model, and it is where secrets and internal names turn up.
_POD_FIELDS = {field.alias for field in PodOptions.model_fields.values()}
_CLUSTER_FIELDS = (
    *("hub", "storage", "logging", "scheduling", "sidecar", "pool"),
    *("existingRouter", "claimName", "url"),
)
# Users' own code takes `options`, and only they know which of those are secret.
_PRIVATE = {"options", *_CLUSTER_FIELDS, *_POD_FIELDS}
_TEXT_TOKENS = ("bos_token", "eos_token", "pad_token")


def _is_credential(key: str) -> bool:
    return is_secret_key(key) or (key.lower().endswith("_token") and key not in _TEXT_TOKENS)


def _public(value: Any) -> Any:
    """Free-form arguments of libraries, such as `model_init_kwargs`, can take credentials too."""
    if isinstance(value, str):
        return redacted(value)
    if isinstance(value, dict):
        return {k: _public(v) for k, v in value.items() if k not in _PRIVATE and not _is_credential(k)}
    return [_public(item) for item in value] if isinstance(value, list) else value


def _block(value: Any) -> str:
    text = yaml.safe_dump(value, sort_keys=False, allow_unicode=True, width=110)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}yaml\n{text}{fence}"


def _row(result: BenchmarkResult) -> str:
    return f"| `{result.name}` | {result.text} | {gain_text(result)} |"


def _scores(order: PublishOrder) -> list[str]:
    if not order.scores:
        return []
    header = [
        "| Benchmark | Score ± standard error | Gain over step 0 (95% interval) |",
        "| --- | --- | --- |",
    ]
    parts = ["## Scores", "\n".join([*header, *map(_row, order.scores)])]
    parts += [f"`{each.name}` {text}." for each in order.scores for text in each.comparisons]
    return [*parts, order.best.text] if order.best else parts


def _usage(spec: RunSpec, order: PublishOrder) -> list[str]:
    source = f'"{order.repo}", revision="{order.revision}"'
    if not isinstance(spec, LanguageRunSpec):
        return [
            "A multi-step retriever, trained by grpo-operator by Q-learning, after Q-RAG. "
            "`model.safetensors` encodes the question with the passages chosen so far, and "
            "`model.action.safetensors` a candidate.",
            "```python\nfrom grpo_trainer.retriever.model import Retriever\n\n"
            f"retriever = Retriever.load({source})\npicks = retriever.retrieve(question, passages)\n```",
        ]
    adapter = " LoRA is merged into the weights; `adapter/` holds it apart." if spec.training.lora else ""
    return [
        f"Trained with {spec.kind.removesuffix('Run')} by grpo-operator.{adapter}",
        f"```python\nfrom transformers import pipeline\n\n"
        f'generate = pipeline("text-generation", {source})\n```',
    ]


def model_card(run: Run, order: PublishOrder, versions: Mapping[str, str]) -> str:
    spec, method = run.spec, run.kind.removesuffix("Run")
    is_language = isinstance(spec, LanguageRunSpec)
    metadata: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation" if is_language else "text-ranking",
        "tags": [method.lower(), "trl" if is_language else "q-rag", "grpo-operator"],
    }
    # The Hub refuses a card that names a base model or a data set in any other form.
    if re.fullmatch(REPO, spec.model.name or ""):
        metadata["base_model"] = spec.model.name
    names = dict.fromkeys(dataset.name or "" for dataset in spec.datasets.values())
    if on_hub := [name for name in names if re.fullmatch(REPO, name)]:
        metadata["datasets"] = on_hub
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {run.metadata.name}, step {order.step}",
        *_usage(spec, order),
        *_scores(order),
        "## Spec",
        _block(_public(without_literal_secrets(spec.to_json()))),
        "## Versions",
        _block(dict(versions)),
    ]
    return "\n\n".join(parts) + "\n"
