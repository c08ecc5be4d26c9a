"""Turns a GRPO recipe into a GRPORun, and an SFT recipe into an SFTRun."""

import json

from grpo_api.credentials import is_secret_key
from grpo_api.managed_args import MANAGED_ARGS, MANAGED_SFT_ARGS
from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs
from grpo_cli.importing.draft import Draft, Imported
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.open_r1 import keys, outputs, training, versions
from grpo_cli.importing.open_r1.hardware import carry_hardware
from grpo_cli.importing.open_r1.rewards import PARAMETERS, carry_rewards
from grpo_cli.importing.source import Options, Source

_VLLM_FIELDS = {
    "vllm_gpu_memory_utilization": "rollout.gpuMemoryUtilization",
    "vllm_tensor_parallel_size": "rollout.tensorParallel",
}
_SCALES = {"true": "group", "yes": "group", "on": "group", "false": "none", "no": "none", "off": "none"}
# Defaults that decide what is learned, so that the reader hears of them when they are filled in.
_TOLD = (
    "loss_type top_k beta temperature max_prompt_length max_completion_length num_train_epochs "
    "gradient_checkpointing use_bias_correction_kl average_tokens_across_devices"
)
_LIGER = (
    "TRL has deprecated Liger for GRPO, where it changes only memory and speed; "
    "--set trainerArgs.use_liger_kernel=true keeps it"
)
_KNOWN = {
    *keys.SHARED_FIELDS,
    *keys.GRPO_FIELDS,
    *keys.SFT_FIELDS,
    *keys.HUB_DATASET_FIELDS,
    *keys.LORA_FIELDS,
    *outputs.HUB_FIELDS,
    *outputs.WANDB_FIELDS,
    *PARAMETERS,
    *("num_train_epochs", "max_steps", "warmup_steps", "save_steps", "save_strategy", "save_total_limit"),
    *("reward_funcs", "reward_weights", "scale_rewards", "torch_dtype", "use_vllm", "use_peft", "report_to"),
    *("hub_model_id", "push_to_hub", "benchmarks", "callbacks", "dataset_name"),
    *("num_processes", "num_machines", "accelerate_config", "mixed_precision"),
}


def _start(source: Source, kind: str, options: Options) -> tuple[Draft, str]:
    draft = Draft(source, kind, options)
    version = versions.version_of(draft)
    draft.defaults |= versions.DEFAULTS[kind][version]
    for key, path in keys.SHARED_FIELDS.items():
        draft.copy(key, path)
    training.carry_model(draft)
    training.carry_dataset(draft)
    training.carry_length(draft)
    training.carry_lora(draft)
    outputs.carry_checkpoints(draft)
    if draft.at("training.maxSteps"):
        del draft.defaults["num_train_epochs"]
    return draft, version


def _finish(draft: Draft, version: str) -> Imported:
    outputs.carry_hub(draft)
    outputs.carry_benchmarks(draft)
    outputs.carry_logging(draft)
    unclaimed = set(draft.unclaimed)
    for name in (SFTArgs if draft.kind == "SFTRun" else TrainerArgs).model_fields:
        if name in unclaimed or not draft.has(name):
            draft.copy(name, f"trainerArgs.{name}")
    carry_hardware(draft)
    for key in (key for key in _TOLD.split() if key in draft.defaults and not draft.has(key)):
        value = json.dumps(draft.defaults[key]).strip('"')
        draft.note(Topic.ASSUMED, [f"{key}={value}"], f"{versions.label(version)}'s default, where not set")
    _leave_out_the_rest(draft)
    return draft.finish()


def _leave_out_the_rest(draft: Draft) -> None:
    values = draft.source.values
    text = "a secret is never copied; put it in a Secret, as docs/reference/importing.md shows"
    draft.leave_out(filter(is_secret_key, filter(draft.has, values)), Topic.TO_DO, text)
    for names, reason in keys.LACKING.items():
        draft.leave_out(filter(values.get, names.split()), Topic.DIFFERS, reason)
    if str(values.get("eval_strategy")).lower() in ("steps", "epoch"):
        reason = next(reason for names, reason in keys.LACKING.items() if "do_eval" in names)
        draft.leave_out(["eval_strategy"], Topic.DIFFERS, reason)
    for (topic, reason), names in keys.LEFT_OUT.items():
        draft.leave_out(names.split(), topic, reason)
    draft.leave_out(" ".join(keys.LACKING).split(), Topic.NO_EFFECT, "switched off")
    draft.leave_out([key for key in values if not draft.has(key)], Topic.NO_EFFECT, "no value is given")
    is_sft = draft.kind == "SFTRun"
    options = (
        [*SFTArgs.model_fields, *MANAGED_SFT_ARGS] if is_sft else [*TrainerArgs.model_fields, *MANAGED_ARGS]
    )
    draft.note_unknown([*_KNOWN, *options])


def _engine(draft: Draft) -> None:
    mode, on_gpu = draft.get("vllm_mode", str), draft.options.gpus != 0
    if not (draft.get("use_vllm", bool) and on_gpu):
        if draft.get("use_vllm", bool):
            draft.note(Topic.DIFFERS, ["use_vllm"], "with --gpus 0 the trainer's model generates")
        draft.put("rollout.engine", "Transformers" if on_gpu else None, "use_vllm")
        draft.leave_out(["vllm_mode", *_VLLM_FIELDS], Topic.NO_EFFECT, "vLLM is not used")
        draft.defaults.pop("vllm_importance_sampling_correction", None)
        return
    if mode not in ("server", "colocate"):
        draft.refuse("vllm_mode", "must be server or colocate")
    draft.put("rollout.engine", "Colocated" if mode == "colocate" else None, "use_vllm", "vllm_mode")
    for key, path in _VLLM_FIELDS.items():
        draft.copy(key, path)
    if mode == "server" and draft.at("rollout.tensorParallel") not in (None, 1):
        draft.copy("vllm_tensor_parallel_size", "rollout.gpus")
    key = "vllm_importance_sampling_correction"
    if key in draft.defaults and not draft.has(key):
        text = "off, as it was then. Today's TRL corrects and logs the gap to vLLM's probabilities"
        draft.note(Topic.ASSUMED, [key], f"{text}; remove the line to have both")


def _prompts(draft: Draft) -> None:
    if not draft.has("dataset_prompt_column"):
        column = draft.at("dataset.promptColumn") or "prompt"
        text = f"not set, so `{column}`, as its script read it; --set dataset_prompt_column=NAME changes it"
        draft.note(Topic.ASSUMED, ["dataset_prompt_column"], text)
    text = "longer prompts are dropped and counted, where TRL cut off their start; preflight shows how many"
    draft.note(Topic.DIFFERS, ["max_prompt_length"], text)


def _no_limit(draft: Draft, *names: str) -> None:
    """An empty length meant no limit, which is not the default that an absent key gets."""
    for key in (key for key in draft.present(names) if not draft.has(key)):
        draft.defaults.pop(key, None)
        draft.note(Topic.TO_DO, [key], "a run needs a limit, so it is 1024 tokens; set the one that you want")


def import_grpo(source: Source, options: Options) -> Imported:
    draft, version = _start(source, "GRPORun", options)
    draft.kept |= versions.CHANGED
    _no_limit(draft, "max_prompt_length", "max_completion_length")
    for key, path in keys.GRPO_FIELDS.items():
        draft.copy(key, path)
    if source.values.get("top_k", 0) is None or draft.at("rollout.topK") == -1:  # both mean off
        draft.defaults["top_k"] = 0
        draft.put("rollout.topK", 0, "top_k")
    if scale := draft.get("scale_rewards", str):
        draft.put("algorithm.scaleRewards", _SCALES.get(scale.lower(), scale), "scale_rewards")
    if not draft.at("algorithm.beta"):  # with no KL term there is nothing to correct
        draft.defaults.pop("use_bias_correction_kl", None)
    draft.leave_out(["use_liger_kernel", "liger_kernel_config"], Topic.NO_EFFECT, _LIGER)
    _prompts(draft)
    _engine(draft)
    carry_rewards(draft)
    return _finish(draft, version)


def import_sft(source: Source, options: Options) -> Imported:
    draft, version = _start(source, "SFTRun", options)
    _no_limit(draft, "max_length")
    for key, path in keys.SFT_FIELDS.items():
        draft.copy(key, path)
    if draft.has("max_length") and draft.has("max_seq_length"):
        draft.note(Topic.DIFFERS, ["max_length"], "max_seq_length overrides it, as it did in TRL")
    if draft.at("dataset.textColumn") == "text":  # TRL's default, under which a column of messages came first
        del draft.spec["dataset"]["textColumn"]
    if not draft.at("sequences.packing"):
        draft.defaults.pop("packing_strategy", None)
    elif "packing_strategy" in draft.defaults and not draft.has("packing_strategy"):
        text = (
            "wrapped, as it was then, so examples are split and see each other; remove the line to end that"
        )
        draft.note(Topic.ASSUMED, ["packing_strategy"], text)
    return _finish(draft, version)
