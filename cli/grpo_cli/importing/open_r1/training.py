"""The keys that GRPO and SFT recipes share, and that are more than a field under another name."""

from grpo_cli.importing.draft import Draft
from grpo_cli.importing.locations import LOCAL, MOUNT, is_file, is_folder
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.open_r1.keys import HUB_DATASET_FIELDS, LORA_FIELDS

_DTYPES = {"bfloat16": "bfloat16", "float16": "float16", "float32": "float32", "auto": "bfloat16"}


def carry_model(draft: Draft) -> None:
    if not (name := draft.get("model_name_or_path", str)):
        draft.refuse("model_name_or_path", "is missing; name a model on the Hub, or a folder")
    elif is_folder(name):
        draft.note(Topic.TO_DO, ["model_name_or_path"], MOUNT)
    key = "dtype" if draft.has("dtype") else "torch_dtype"
    draft.leave_out({"torch_dtype"} - {key}, Topic.NO_EFFECT, "dtype replaces it")
    loaded = _DTYPES.get((draft.get(key, str) or "float32").removeprefix("torch."))
    if not loaded:
        draft.refuse(key, f"must be one of {', '.join(_DTYPES)}")
    bf16, fp16 = draft.get("bf16", bool), draft.get("fp16", bool)
    if not (draft.has("bf16") or draft.has("fp16")) and draft.has("mixed_precision"):
        precision = draft.get("mixed_precision", str)
        bf16, fp16 = precision == "bf16" or bf16, precision == "fp16"
        if bf16 or fp16:
            draft.account_for("mixed_precision")
    draft.leave_out(["mixed_precision"], Topic.NO_EFFECT, "bf16, fp16 and the dtype decide the precision")
    if bf16 and fp16:
        draft.refuse("fp16", "bf16 is on too; keep one of them")
    # Mixed precision decides what is computed in, whatever is loaded. Today's TRL has bf16 on by default.
    dtype = "float16" if fp16 else loaded if bf16 is False else "bfloat16"
    draft.put("model.dtype", dtype, key, "bf16", "fp16")
    if dtype == "bfloat16" and draft.options.gpus != 0:
        del draft.spec["model"]["dtype"]


def carry_dataset(draft: Draft) -> None:
    key = next(filter(draft.has, ("dataset_name", "dataset_id_or_path")), "dataset_name")
    name = draft.get(key, str)
    if mixture := next(filter(draft.has, ("dataset_mixture", "datasets")), None):
        fix = "name one in dataset_name and remove this, and then list them all in spec.mixture"
        draft.refuse(mixture, f"only one data set is carried over; {fix}")
    elif not name:
        draft.refuse(key, "is missing; name a data set on the Hub, or a JSONL, JSON, CSV or Parquet file")
    elif is_file(name):
        draft.put("dataset.path", name, key)
        draft.leave_out(HUB_DATASET_FIELDS, Topic.NO_EFFECT, "a file has no subsets or splits")
    else:
        draft.put("dataset.name", name, key)
        for each, path in HUB_DATASET_FIELDS.items():
            draft.copy(each, path)
        if draft.at("dataset.split") == "train":
            del draft.spec["dataset"]["split"]
    if name and (name.startswith(LOCAL) or draft.at("dataset.path")):
        draft.note(Topic.TO_DO, [key], MOUNT)


def carry_length(draft: Draft) -> None:
    steps, warmup = max(draft.get("max_steps", int) or 0, 0), draft.get("warmup_steps", float)
    if steps:
        draft.put("training.maxSteps", steps, "max_steps")
        draft.leave_out(["num_train_epochs"], Topic.NO_EFFECT, "max_steps ends the run instead")
    else:
        epochs = draft.get("num_train_epochs", float)
        draft.put("training.epochs", None if epochs == 1 else epochs, "num_train_epochs", "max_steps")
    if not warmup:
        draft.account_for("warmup_steps")
    else:
        draft.drop("training.warmupRatio", Topic.NO_EFFECT, "warmup_steps overrides it")
        field, value = ("warmupRatio", warmup) if warmup < 1 else ("warmupSteps", int(warmup))
        draft.put(f"training.{field}", value, "warmup_steps")


def carry_lora(draft: Draft) -> None:
    draft.account_for("use_peft")
    if not draft.get("use_peft", bool):
        draft.leave_out(LORA_FIELDS, Topic.NO_EFFECT, "use_peft is off")
        return
    for key, path in LORA_FIELDS.items():
        draft.copy(key, path)
    targets = draft.at("training.lora.targetModules")
    if targets == ["all-linear"]:
        del draft.spec["training"]["lora"]["targetModules"]
    elif targets is None:
        draft.put("training.lora.targetModules", ["q_proj", "v_proj"], "lora_target_modules")
        text = "not set, so q_proj and v_proj, which PEFT takes for Llama, Qwen, Mistral and Gemma"
        draft.note(Topic.ASSUMED, ["lora_target_modules"], text)
