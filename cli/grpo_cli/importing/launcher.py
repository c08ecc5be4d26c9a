"""Reads the sharding from an accelerate or DeepSpeed config."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.sharding import FSDP_OPTIMIZERS
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.notes import Note, Topic
from grpo_cli.importing.source import Source

_STAGES = {"0": "DDP", "1": "ZeRO2", "2": "ZeRO2", "3": "ZeRO3"}
_DEVICES = {"none": False, "false": False, "cpu": True, "nvme": True}
_UNSHARDED = ("no", "false", "multi_gpu", "multi_cpu")
# By name and by number. FSDP2 has only a switch.
_FULL = ("full_shard", "1", "hybrid_shard", "4", "true")
_KEPT_WHOLE = ("shard_grad_op", "2", "hybrid_shard_zero2", "_hybrid_shard_zero2", "5", "false")
_HYBRID = ("hybrid_shard", "4", "hybrid_shard_zero2", "_hybrid_shard_zero2", "5")
_UNREAD = {
    ("num_processes", "num_machines"): (
        Topic.DIFFERS,
        "not read from this file, as launch scripts override them; the recipe's own, --nodes and --gpus are",
    ),
    ("optimizer", "scheduler"): (Topic.DIFFERS, "DeepSpeed's own is not used; the recipe's settings hold"),
    (
        "mixed_precision",
        "bf16",
        "fp16",
        "gradient_clipping",
        "gradient_accumulation_steps",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
    ): (Topic.NO_EFFECT, "the recipe decides these, and not the launcher's config"),
}
_OURS = (Topic.NO_EFFECT, "settings of the launcher, which the operator replaces")


@dataclass(frozen=True)
class Sharding:
    sharding: str
    offload: str = "None"
    notes: list[Note] = field(default_factory=list)
    nodes_per_replica: int | None = None


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _unread(values: Json, read: tuple[str, ...]) -> Iterator[Note]:
    for key in (key for key in values if key not in read):
        topic, reason = next((said for keys, said in _UNREAD.items() if key in keys), _OURS)
        yield Note(topic, (key,), reason)


def _section(source: Source, key: str) -> Json:
    if not isinstance(section := source.values.get(key), dict):
        raise InputError(f"{source.path}: {key}: is missing or has no keys below it. Indent its settings.")
    return section


def _zero(path: Path, stage: tuple[str, Any], devices: Json, notes: list[Note]) -> Sharding:
    """`devices` holds the optimiser's key and device, and then the parameters'."""
    key, number = stage[0], _word(stage[1])
    if number not in _STAGES:
        raise InputError(f"{path}: {key}: is no stage of ZeRO. Write 0, 1, 2 or 3.")
    if number == "1":
        notes.append(Note(Topic.DIFFERS, (key,), "stage 1 becomes 2, which computes the same in less memory"))
    for name, device in devices.items():
        if _word(device) not in _DEVICES:
            raise InputError(f"{path}: {name}: is no device to offload to. Write none, cpu or nvme.")
        if _word(device) == "nvme":
            notes.append(Note(Topic.DIFFERS, (name,), "the offload goes to CPU memory, and not to NVMe"))
    wanted = [_DEVICES[_word(device)] for device in devices.values()]
    done = [number != "0" and (wanted[0] or (wanted[1] and number == "3")), wanted[1] and number == "3"]
    for name, is_wanted, is_done in zip(devices, wanted, done, strict=True):
        if is_wanted and not is_done:
            notes.append(Note(Topic.NO_EFFECT, (name,), "this stage of ZeRO has no such offload"))
        elif is_done and not is_wanted:
            notes.append(Note(Topic.DIFFERS, (name,), "the optimiser is offloaded with the parameters"))
    offload = "OptimizerAndParameters" if done[1] else "Optimizer" if done[0] else "None"
    return Sharding(_STAGES[number], offload, notes)


def _deepspeed(source: Source) -> Sharding:
    zero = _section(source, "zero_optimization") if "zero_optimization" in source.values else {}
    offloads = {key: zero.get(key) for key in ("offload_optimizer", "offload_param")}
    devices = {key: item.get("device") if isinstance(item, dict) else item for key, item in offloads.items()}
    if zero.get("cpu_offload") is True:  # the older spelling
        devices["offload_optimizer"] = "cpu"
    read = ("stage", "cpu_offload", *offloads)
    notes = [*_unread(source.values, ("zero_optimization",)), *_unread(zero, read)]
    return _zero(source.path, ("zero_optimization.stage", zero.get("stage", 0)), devices, notes)


def _accelerate_deepspeed(source: Source, notes: list[Note]) -> Sharding:
    section = _section(source, "deepspeed_config")
    if file := section.get("deepspeed_config_file"):
        inner = _deepspeed(linked(source, "deepspeed_config_file", str(file)))
        notes += [*_unread(section, ("deepspeed_config_file",)), *inner.notes]
        return Sharding(inner.sharding, inner.offload, notes)
    devices = {key: section.get(key) for key in ("offload_optimizer_device", "offload_param_device")}
    notes += _unread(section, ("zero_stage", *devices))
    if "zero_stage" not in section:
        notes.append(Note(Topic.ASSUMED, ("zero_stage",), "not set, so accelerate's default of 2 holds"))
    return _zero(source.path, ("zero_stage", section.get("zero_stage", 2)), devices, notes)


def from_fsdp(path: Path, key: str, strategy: Any, *, offloads: bool, notes: list[Note]) -> Sharding:
    if (word := _word(strategy)) in ("no_shard", "3"):
        return Sharding("DDP", notes=notes)
    if word not in (*_FULL, *_KEPT_WHOLE):
        raise InputError(f"{path}: {key}: is no strategy of FSDP. Write FULL_SHARD or SHARD_GRAD_OP.")
    if word in _KEPT_WHOLE:
        notes.append(Note(Topic.DIFFERS, (key,), "weights are sharded again after each forward pass"))
    return Sharding(
        "FSDP2", "OptimizerAndParameters" if offloads else "None", notes, 1 if word in _HYBRID else None
    )


def carry_sharding(draft: Draft, chosen: Sharding, *keys: str) -> None:
    """Comes after the precision and the optimiser, with some of which ZeRO3 must stand in for FSDP2."""
    optimiser = draft.at("trainerArgs.optim") or FSDP_OPTIMIZERS[0]
    obstacle = "float16" if draft.at("model.dtype") == "float16" else None
    obstacle = obstacle if optimiser in FSDP_OPTIMIZERS else f"the optimiser {optimiser}"
    if chosen.sharding == "FSDP2" and obstacle:
        draft.note(Topic.DIFFERS, keys, f"ZeRO3 shards the model, since FSDP2 does not work with {obstacle}")
        chosen = replace(chosen, sharding="ZeRO3", nodes_per_replica=None)
    draft.put("training.sharding", chosen.sharding, *keys)
    draft.put("training.offload", chosen.offload, *keys)
    draft.put("training.nodesPerReplica", chosen.nodes_per_replica, *keys)
    for note in chosen.notes:
        draft.note(note.topic, note.keys, note.text)


def _accelerate(source: Source) -> Sharding:
    kind = _word(source.values.get("distributed_type"))
    own = {"deepspeed": "deepspeed_config", "fsdp": "fsdp_config"}.get(kind, "")
    notes = list(_unread(source.values, ("distributed_type", own)))
    if kind == "deepspeed":
        return _accelerate_deepspeed(source, notes)
    if kind == "fsdp":
        section, keys = _section(source, own), ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")
        key = next((key for key in keys if section.get(key) is not None), own)
        notes += _unread(section, (key, "fsdp_offload_params"))
        offloads = _word(section.get("fsdp_offload_params")) == "true"
        return from_fsdp(source.path, key, section.get(key, "full_shard"), offloads=offloads, notes=notes)
    if kind not in _UNSHARDED:
        raise InputError(f"{source.path}: distributed_type: must be DEEPSPEED, FSDP, MULTI_GPU or NO.")
    return Sharding("DDP", notes=notes)


def linked(source: Source, key: str, name: str) -> Source:
    """Such a path starts where the job was launched, which is usually a folder above the file."""
    folders = (Path.cwd(), *source.path.absolute().parents)
    try:
        found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    except OSError:
        found = None
    if not found:
        flag = "--deepspeed" if "deepspeed" in key else "--accelerate"
        raise InputError(f"{source.path}: {key}: {name[:200]} is not there. Give that file with {flag}.")
    return Source.read(found)


def sharding_of(source: Source) -> Sharding:
    if source.values.keys() & {"distributed_type", "compute_environment"}:
        return _accelerate(source)
    if source.values.keys() & {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}:
        return _deepspeed(source)
    raise InputError(
        f"{source.path}: this is no accelerate or DeepSpeed config, as it has neither distributed_type nor "
        "zero_optimization. Check the path."
    )
