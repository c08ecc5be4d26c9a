"""What a recipe says of its own launch. `trl grpo` hands such keys to `accelerate launch`."""

from dataclasses import dataclass

from grpo_api.base import Json
from grpo_cli.importing import launcher
from grpo_cli.importing.draft import Draft
from grpo_cli.importing.fields import coerced
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Source

NODE_GPUS = 8
MOST_GPUS = 72
_CONFIG_KEYS = ("accelerate_config", "config_file")
_DEEPSPEED_KEYS = ("zero_stage", "offload_optimizer_device", "offload_param_device", "deepspeed_config_file")
_FSDP_KEYS = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward", "fsdp_offload_params")
_SWITCHES = {
    "use_deepspeed": ("DEEPSPEED", "deepspeed_config", _DEEPSPEED_KEYS),
    "use_fsdp": ("FSDP", "fsdp_config", _FSDP_KEYS),
    "multi_gpu": ("MULTI_GPU", None, ()),
}
# The configs that come with TRL, which a recipe names without a path.
_TRL_CONFIGS: dict[str, Json] = {
    "single_gpu": {"distributed_type": "NO"},
    "multi_gpu": {"distributed_type": "MULTI_GPU"},
    **{
        f"zero{n}": {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": n}}
        for n in (1, 2, 3)
    },
    **{f"fsdp{n}": {"distributed_type": "FSDP", "fsdp_config": {}} for n in (1, 2)},
}


@dataclass(frozen=True)
class Launch:
    nodes: int
    gpus: int | None
    """On each node. None if neither the recipe nor the command line says."""
    origin: str
    """What gave the GPUs, as a message names it."""
    config: tuple[str, Source] | None
    """The recipe's own accelerate config, with its key."""


def _own_config(draft: Draft) -> tuple[str, Source] | None:
    if draft.options.launcher:
        keys = [*_CONFIG_KEYS, *_SWITCHES, *_DEEPSPEED_KEYS, *_FSDP_KEYS]
        draft.leave_out(keys, Topic.DIFFERS, "the config on the command line holds instead")
        return None
    source = draft.source
    for key in _CONFIG_KEYS:
        if name := draft.get(key, str):
            if name in _TRL_CONFIGS:
                return key, Source(source.path, {**_TRL_CONFIGS[name], "num_processes": NODE_GPUS})
            return key, launcher.linked(source, key, name)
    for switch, (kind, section, names) in _SWITCHES.items():
        if draft.get(switch, bool):
            draft.account_for(*names)
            settings = (
                {section: {name: source.values[name] for name in names if draft.has(name)}} if section else {}
            )
            return switch, Source(source.path, {"distributed_type": kind, **settings})
    return None


def _count(draft: Draft, key: str, config: Source | None) -> int | None:
    """The recipe's own key holds over its config's."""
    if draft.has(key):
        count = draft.get(key, int)
    elif config is None or config.values.get(key) is None:
        return None
    elif str(config.values.get("distributed_type")).lower() in ("no", "false"):
        count = 1  # accelerate then starts one process, whatever the count
    else:
        count = coerced(config.values[key], {int})
    if type(count) is int and count >= 1:
        return count
    draft.refuse(key, "must be a whole number, at least 1")
    return None


def read_launch(draft: Draft) -> Launch:
    """The command line holds over the recipe, and the recipe over the config that it names."""
    options, config = draft.options, _own_config(draft)
    counted = config[1] if config else None
    if options.overrides_nodes or options.nodes > 1:
        nodes = options.nodes
        draft.leave_out(["num_machines"], Topic.DIFFERS, "--nodes holds instead")
    else:
        nodes = _count(draft, "num_machines", counted) or 1
        draft.account_for("num_machines")
    if options.gpus is not None:
        draft.leave_out(["num_processes"], Topic.DIFFERS, "--gpus holds instead, and sets the batch")
        return Launch(nodes, options.gpus, f"--gpus {options.gpus}", config)
    if (processes := _count(draft, "num_processes", counted)) is None:
        return Launch(nodes, None, "", config)
    draft.account_for("num_processes")
    gpus, left_over = divmod(processes, nodes)
    if left_over or gpus > MOST_GPUS:
        cause = f"{processes} processes in all do not go evenly on {nodes} node(s) of up to {MOST_GPUS} GPUs"
        draft.refuse("num_processes", f"{cause}; change --nodes, or give --gpus")
        return Launch(nodes, None, "", config)
    if gpus > NODE_GPUS:
        text = f"all {gpus} GPUs must be on one node; --nodes spreads the processes, and keeps the batch"
        draft.note(Topic.TO_DO, ["num_processes"], text)
    return Launch(nodes, gpus, f"num_processes {processes}", config)
