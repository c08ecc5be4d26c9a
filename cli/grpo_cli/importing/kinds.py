"""Tells what kind of file a source is, and hands it to the importer of that kind."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from grpo_api.errors import InputError
from grpo_api.yaml_files import read_source
from grpo_cli.importing.draft import Imported
from grpo_cli.importing.layers import VERL_LAYERS, composed
from grpo_cli.importing.open_r1.recipes import import_grpo, import_sft
from grpo_cli.importing.qrag.recipe import import_qrag
from grpo_cli.importing.ragen.config import import_ragen
from grpo_cli.importing.rllm.config import import_rllm
from grpo_cli.importing.source import Options, Source
from grpo_cli.importing.verl.config import import_verl
from grpo_cli.importing.verl.scripts import is_script, script_source

_ONLY_RECIPES = (
    "`grpo import` reads the GRPO and SFT recipes of open-r1 and TRL, verl's scripts, and configs of verl, "
    "RAGEN, rLLM and Q-RAG"
)
_AS_LAUNCHER = "Name a recipe, and give this file with --accelerate"


@dataclass(frozen=True)
class Kind:
    marks: str
    """Top-level keys, any one of which shows the kind."""
    name: str
    importer: Callable[[Source, Options], Imported] | None = None
    advice: str = _ONLY_RECIPES
    flags: str = "--accelerate --hub-owner --trl"


# The first that matches holds.
KINDS = (
    Kind("apiVersion", "a Kubernetes manifest", advice="It needs no import; try `grpo validate`"),
    Kind("compute_environment distributed_type", "an accelerate config", advice=_AS_LAUNCHER),
    Kind("zero_optimization train_micro_batch_size_per_gpu", "a DeepSpeed config", advice=_AS_LAUNCHER),
    Kind("es_manager agent_proxy", "a RAGEN config", import_ragen, flags="--steps"),
    Kind("rllm", "an rLLM config", import_rllm, flags="--dataset --validation --workflow"),
    Kind("actor_rollout_ref", "a verl config", import_verl, flags="--steps"),
    Kind("envs", "a Q-RAG config", import_qrag, flags=""),
    Kind("log_history", "a trainer's state", advice="`grpo doctor` reads it"),
    Kind("architectures model_type", "a model's config"),
    Kind("base_model", "an Axolotl config"),
    Kind("finetuning_type", "a LLaMA-Factory config"),
    Kind(
        "reward_funcs reward_weights num_generations num_iterations use_vllm scale_rewards "
        "reward_model_name_or_path reward_model_path reward_model",
        "a GRPO recipe",
        import_grpo,
    ),
    Kind(
        "beta",
        "a recipe for preference training, such as DPO",
        advice="If it is for GRPO, add reward_funcs to it",
    ),
    Kind("max_completion_length", "a GRPO recipe", import_grpo),
    Kind(
        "packing max_length max_seq_length dataset_text_field dataset_num_proc completion_only_loss",
        "an SFT recipe",
        import_sft,
    ),
    Kind(
        "model_name_or_path",
        "a recipe that does not show whether it is for GRPO or SFT",
        advice="Add reward_funcs to it for GRPO, or max_length for SFT",
    ),
)


def source_of(path: Path, keys: Mapping[str, str]) -> Source:
    """`keys` are what `--set` gives without a dot: a recipe's keys, or a script's variables."""
    path = Path("/dev/stdin") if path == Path("-") else path
    text = read_source(path)
    if is_script(text, path):
        return script_source(text, path, keys)
    source = Source.parse(text, path)
    for key, value in keys.items():
        source = source.with_value(key, value)
    return source


def imported(source: Source, options: Options) -> Imported:
    is_layered = isinstance(source.values.get("defaults"), list)
    keys = set(source.values)
    if is_layered:
        whole, layers = composed(source)
        keys = set(whole.values)
        if any(each in VERL_LAYERS for each in layers.missing):
            keys.add("actor_rollout_ref")  # which those layers hold
    for kind in KINDS:
        if mark := next((key for key in kind.marks.split() if key in keys), None):
            if kind.importer:
                if flag := next((flag for flag in options.flags if flag not in kind.flags.split()), None):
                    raise InputError(f"{source.path}: {flag}: does not apply to {kind.name}. Remove it.")
                return kind.importer(source, options)
            raise InputError(f"{source.path}: {mark}: this is {kind.name}. {kind.advice}.")
    raise InputError(f"{source.path}: model_name_or_path: is missing, so this is no recipe. {_ONLY_RECIPES}.")
