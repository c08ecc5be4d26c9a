"""The keys of trainerArgs that change no numbers, each with the object of a library that acts on it."""

import logging
import os
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import accelerate
import datasets
import torch
import transformers
import wandb
from transformers import TrainingArguments

from grpo_trainer.learner import learner

_SPIED = {
    "prepare": (accelerate.Accelerator, "prepare"),
    "arguments": (TrainingArguments, "get_process_log_level"),
    "load": (torch.utils.data.DataLoader, "__iter__"),
    "map": (datasets.Dataset, "map"),
    "embed": (torch.nn.Embedding, "forward"),
    "clear": (learner, "clear_device_cache"),
}


def watch(train, caplog):
    """Calls `train`, and returns what the libraries were given. W&B is a stand-in; the rest do their work."""
    verbosity = transformers.logging.get_verbosity()
    with ExitStack() as stack, caplog.at_level("INFO", "grpo_trainer"):
        stack.enter_context(mock.patch.dict(os.environ))
        stack.callback(torch.use_deterministic_algorithms, False)
        stack.callback(transformers.logging.set_verbosity, verbosity)
        spies = {
            name: stack.enter_context(mock.patch.object(*at, autospec=True, side_effect=getattr(*at)))
            for name, at in _SPIED.items()
        }
        tracker = stack.enter_context(mock.patch.multiple(wandb, init=mock.DEFAULT, log=mock.DEFAULT))
        caplog.clear()
        train()
        accelerator, model, _ = spies["prepare"].call_args.args
        return SimpleNamespace(
            **spies,
            **tracker,
            accelerator=accelerator,
            model=model,
            text=caplog.text,
            verbosity=transformers.logging.get_verbosity(),
            is_deterministic=torch.are_deterministic_algorithms_enabled(),
        )


def _ddp(name):
    return lambda seen: getattr(seen.accelerator.ddp_handler, name)


def _argument(name):
    """Transformers' arguments act on these themselves, as they join the ranks and choose a rank's level."""
    return lambda seen: getattr(seen.arguments.call_args.args[0], name)


def _loader(name):
    return lambda seen: getattr(seen.load.call_args.args[0], name)


def _start_method(seen):
    context = _loader("multiprocessing_context")(seen)
    return context and context.get_start_method()


def _is_reentrant(seen):
    return seen.model.model.layers[0]._gradient_checkpointing_func.keywords["use_reentrant"]


# By key: a value, and a test of what a run was seen to do, which holds only with that value.
_SHARED = {
    "ddp_broadcast_buffers": (False, lambda seen: not _ddp("broadcast_buffers")(seen)),
    "ddp_bucket_cap_mb": (7, lambda seen: _ddp("bucket_cap_mb")(seen) == 7),
    "ddp_find_unused_parameters": (True, _ddp("find_unused_parameters")),
    "ddp_static_graph": (True, _ddp("static_graph")),
    "ddp_timeout": (77, lambda seen: _argument("ddp_timeout")(seen) == 77),
    "full_determinism": (True, lambda seen: seen.is_deterministic),
    "gradient_checkpointing_kwargs": ({"use_reentrant": True}, _is_reentrant),
    "log_level": ("error", lambda seen: seen.verbosity == logging.ERROR),
    "log_level_replica": ("critical", lambda seen: _argument("log_level_replica")(seen) == "critical"),
    "log_on_each_node": (True, _argument("log_on_each_node")),
    "pad_to_multiple_of": (64, lambda seen: seen.embed.call_args.args[1].shape[1] % 64 == 0),
    "run_name": ("mine", lambda seen: seen.init.call_args.kwargs["name"] == "mine"),
    "torch_empty_cache_steps": (1, lambda seen: seen.clear.called),
    "use_cache": (True, lambda seen: seen.model.config.use_cache),
}
REACH = {
    "GRPORun": _SHARED
    | {
        "log_unique_prompts": (True, lambda seen: len(seen.log.call_args.args[0]["completions"].data) == 4),
        "num_completions_to_print": (3, lambda seen: seen.text.count(" was answered ") == 3),
    },
    "SFTRun": _SHARED
    | {
        "padding_free": (True, lambda seen: len(seen.embed.call_args.args[1]) == 1),
        "dataloader_in_order": (False, lambda seen: not _loader("in_order")(seen)),
        "dataloader_multiprocessing_context": ("fork", lambda seen: _start_method(seen) == "fork"),
        "dataloader_num_workers": (1, _loader("num_workers")),
        "dataloader_persistent_workers": (True, _loader("persistent_workers")),
        "dataloader_prefetch_factor": (3, lambda seen: _loader("prefetch_factor")(seen) == 3),
        "dataset_num_proc": (
            1,
            lambda seen: any(call.kwargs.get("num_proc") for call in seen.map.call_args_list),
        ),
    },
}
_TRACKED = {"logging": {"wandb": {"project": "mine"}}}
CONTEXTS = {
    "GRPORun": {
        "logging": _TRACKED["logging"] | {"completions": True},
        "update": {"packed": False},
        "rollout": {"maxCompletionTokens": 4},
    },
    "SFTRun": _TRACKED
    | {"sequences": {"maxTokens": 24, "packing": True}, "trainerArgs": {"packing_strategy": "wrapped"}},
}
