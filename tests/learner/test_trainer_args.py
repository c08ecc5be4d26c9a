"""No key of trainerArgs is accepted and then ignored. Each is in a row of one of these tables."""

import importlib.util
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
import torch

from api.retired_cases import VALUES as RETIRED_VALUES
from grpo_api.retired_args import RETIRED, RETIRED_OPTIMIZERS
from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs
from grpo_api.validation import parse_run
from grpo_operator.resources import vllm
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.learner import models, supervised
from grpo_trainer.learner.config import learner_config
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.learner.network import join_ranks, make_accelerator
from grpo_trainer.learner.optimizer import make_optimizer
from grpo_trainer.orchestrator.example_batches import ExampleBatches
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.sampling.colocated import llm_options
from learner import key_effects, key_reach
from learner.key_effects import Context, apart, compare, outcome, steps, train
from support.architectures import model_of
from support.local import distance, weights_of
from support.runs import ROOT, make_spec, manifest, sft_manifest
from support.tiny_model import write_tiny_experts

LIMIT = 1e-4
MODELS = {"GRPORun": TrainerArgs, "SFTRun": SFTArgs}
EFFECTS = {"GRPORun": key_effects.OF_GRPO, "SFTRun": key_effects.OF_SFT}
# A key with a test of its own in this module.
ALONE = {
    "activation_offloading": "test_passes_on_a_gpu_offload_their_activations",
    "average_tokens_across_devices": "test_tokens_are_counted_on_each_rank_alone",
    "dataloader_pin_memory": "test_loader_is_asked_to_pin_memory",
    "liger_kernel_config": "test_liger_gets_the_model_and_its_settings",
    "tf32": "test_tf32_is_asked_of_the_device",
    "torch_compile": "test_accelerate_is_asked_to_compile",
    "torch_compile_backend": "test_accelerate_is_asked_to_compile",
    "torch_compile_mode": "test_accelerate_is_asked_to_compile",
    "use_liger_kernel": "test_liger_gets_the_model_and_its_settings",
    "vllm_structured_outputs_regex": "../sampling/test_sidecar.py::"
    "test_options_reach_vllm_and_leave_the_seed_alone",
}
# By key: a value, and where vLLM or the correction finds it. test_importance.py tests the weights themselves.
OF_VLLM = {
    "vllm_enable_sleep_mode": (True, lambda spec: llm_options(spec, 0)["enable_sleep_mode"]),
    "vllm_model_impl": ("transformers", lambda spec: llm_options(spec, 0)["model_impl"]),
    **{
        key: (value, lambda spec, key=key: getattr(loss_config(spec), key))
        for key, value in {
            "vllm_importance_sampling_clip_max": 2,
            "vllm_importance_sampling_clip_min": 0.5,
            "vllm_importance_sampling_correction": False,
            "vllm_importance_sampling_mode": "sequence_mask",
        }.items()
    },
}
OPTIMISERS = get_args(get_args(TrainerArgs.model_fields["optim"].annotation)[0])
TRAINED_OPTIMISERS = {effect.value for effect in key_effects.OF_GRPO if effect.key == "optim"}
PACKAGES = {
    "adamw_anyprecision": "torchdistx",
    "adamw_torch_4bit": "torchao",
    "adamw_torch_8bit": "torchao",
    "grokadamw": "grokadamw",
    "stable_adamw": "optimi",
}


@pytest.mark.parametrize("kind", MODELS)
def test_every_key_is_in_a_row(kind):
    retired = {key for key, each in RETIRED.items() if not each.choices}
    own = {effect.key for effect in EFFECTS[kind]} | key_reach.REACH[kind].keys()
    assert MODELS[kind].model_fields.keys() - own - retired - ALONE.keys() - OF_VLLM.keys() == set()
    assert own <= MODELS[kind].model_fields.keys() - retired


@pytest.mark.parametrize("key", ALONE)
def test_row_names_a_test_that_exists(key):
    file, _, name = ALONE[key].rpartition("::")
    source = (Path(__file__).parent / file if file else Path(__file__)).read_text()
    assert f"\ndef {name}(" in source


@pytest.fixture(scope="module")
def model_dirs(tmp_path_factory, tiny_model):
    return {"dense": tiny_model, "experts": write_tiny_experts(tmp_path_factory.mktemp("experts"))}


@pytest.fixture(scope="module")
def baseline(tmp_path_factory, model_dirs):
    """Gives the outcome of a context as it is. Each is trained once."""
    known = {}

    def baseline(kind, context):
        if (name := (kind, repr(context))) not in known:
            train(kind, folder := tmp_path_factory.mktemp("baseline"), model_dirs[context.model], context)
            known[name] = outcome(folder)
        return known[name]

    return baseline


# A GRPORun's rows take the longest. These are sibling keys, or reach code that an SFTRun's rows have covered.
_REPEATED = (
    "adam_",
    "optim",
    "model_init",
    "neftune",
    "entropy_coef_",
    "ref_model_",
    "vespo_lambda",
    "vespo_k_neg",
)


def _tier(kind, effect):
    is_repeated = kind == "GRPORun" and effect.key.startswith(_REPEATED)
    return pytest.mark.acceptance if is_repeated else pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "effect"),
    [
        pytest.param(kind, effect, id=f"{kind}-{effect.key}={effect.value}", marks=_tier(kind, effect))
        for kind, effects in EFFECTS.items()
        for effect in effects
    ],
)
def test_key_changes_the_run_as_in_stock_trl(tmp_path, model_dirs, baseline, kind, effect):
    model_dir = model_dirs[effect.context.model]
    if effect.has_oracle:
        difference, ours, stock = compare(kind, tmp_path, model_dir, effect.changed)
        assert difference < LIMIT
        for name in ("loss", "grad_norm", *effect.metrics):
            wanted = pytest.approx([row[name] for row in stock], rel=1e-3, abs=1e-5)
            assert [row[name] for row in ours] == wanted, name
    else:
        train(kind, tmp_path, model_dir, effect.changed)
    (weights, logged), (plain_weights, plain_logged) = outcome(tmp_path), baseline(kind, effect.context)
    if effect.moves_weights:
        assert apart(weights, plain_weights, weights_of(model_dir)) > 10 * LIMIT
    else:
        assert logged[-1][effect.metrics[0]] != plain_logged[-1].get(effect.metrics[0])


@pytest.mark.slow
def test_adaptive_entropy_goes_on_from_its_checkpoint(tmp_path, tiny_model):
    context = key_effects.ADAPTIVE.having({"checkpoints": {"every": 1, "keep": 3}}, entropy_coef_delta=0.2)
    train("GRPORun", tmp_path / "whole", tiny_model, context)
    same_data = {"dataset": {"path": str(*tmp_path.glob("whole/*/rows.jsonl"))}}
    resumed = context.having(same_data | {"resumeFrom": {"folder": str(tmp_path / "whole/ours"), "step": 1}})
    train("GRPORun", tmp_path / "resumed", tiny_model, resumed)
    (weights, logged), (whole_weights, _) = outcome(tmp_path / "resumed"), outcome(tmp_path / "whole")
    assert [row["entropy_coef"] for row in logged[-2:]] == pytest.approx([0.5, 0.7])
    assert distance(weights, whole_weights) == 0


@pytest.mark.acceptance
def test_tokens_are_counted_on_each_rank_alone(tmp_path, tiny_model):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "learner.key_effects", tmp_path, tiny_model]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, cwd=ROOT / "tests", env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "difference.json").read_text()) < LIMIT
    (weights, _), (plain_weights, _) = outcome(tmp_path / "with"), outcome(tmp_path / "without")
    assert apart(weights, plain_weights, weights_of(tiny_model)) > 10 * LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_keys_reach_what_acts_on_them_and_change_no_numbers(tmp_path, tiny_model, caplog, kind):
    rows, context = key_reach.REACH[kind], Context(key_reach.CONTEXTS[kind])

    def seen_in(name, context):
        seen = key_reach.watch(lambda: train(kind, tmp_path / name, tiny_model, context), caplog)
        return {key for key, (_, is_seen) in rows.items() if is_seen(seen)}

    assert seen_in("without", context) == set()
    assert seen_in("with", context.having(**{key: value for key, (value, _) in rows.items()})) == set(rows)
    (weights, _), (plain_weights, _) = outcome(tmp_path / "with"), outcome(tmp_path / "without")
    assert apart(weights, plain_weights, weights_of(tiny_model)) < LIMIT


def config_of(kind, folder, spec=None, **keys):
    document = (sft_manifest if kind == "SFTRun" else manifest)(trainerArgs=keys, **spec or {})
    config = learner_config(parse_run(document, "test").spec, folder, has_flash_attention=False)
    return replace(config, arguments=config.arguments | {"use_cpu": True, "bf16": False})


@pytest.mark.parametrize("kind", MODELS)
def test_liger_gets_the_model_and_its_settings(tmp_path, tiny_model, kind):
    """Its kernels need a GPU, so Transformers' function that applies them is a stand-in."""
    keys = {"use_liger_kernel": True, "liger_kernel_config": {"rope": False}}
    config = config_of(kind, tmp_path, {"workers": {"gpus": 1}}, **keys)
    with mock.patch.object(models, "apply_liger_kernel", autospec=True) as apply:
        models.prepare_for_training(
            model := models.load_model(config, tiny_model), config, join_ranks(config)
        )
    apply.assert_called_once_with(model, {"rope": False, "fused_linear_cross_entropy": False})


def test_passes_on_a_gpu_offload_their_activations():
    """TRL's context needs a GPU, so it is a stand-in."""
    arguments = SimpleNamespace(
        activation_offloading=True, use_cpu=False, max_length=8, padding_free=False, packing=False
    )
    objective = supervised.SupervisedObjective()
    objective.adapt(model_of("dense"), 0)
    with mock.patch.object(supervised, "get_act_offloading_ctx_manager", autospec=True) as make:
        objective.start(SimpleNamespace(arguments=arguments, model="model", ranks=Ranks()), None)
    make.assert_called_once_with(model="model")
    assert objective.around_pass() is make.return_value


@pytest.mark.parametrize("is_pinned", [None, True])
def test_loader_is_asked_to_pin_memory(tmp_path, is_pinned):
    arguments = join_ranks(config := config_of("SFTRun", tmp_path, dataloader_pin_memory=is_pinned))
    arguments.dataloader_pin_memory = config.arguments["dataloader_pin_memory"]  # turned off without a GPU
    batches = ExampleBatches([{}], 0, arguments, SimpleNamespace(saver=SimpleNamespace(resume_from=None)))
    assert batches._loader.pin_memory == bool(is_pinned)


def test_offloading_without_a_gpu_is_the_specs_fault(tmp_path, tiny_model):
    with pytest.raises(RunFailure, match="activation_offloading: it needs a GPU"):
        train("SFTRun", tmp_path, tiny_model, Context().having(activation_offloading=True))


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU may have it")
@pytest.mark.parametrize("kind", MODELS)
def test_tf32_is_asked_of_the_device(tmp_path, kind):
    with pytest.raises(RunFailure, match="tf32 requires Ampere"):
        join_ranks(config_of(kind, tmp_path, tf32=True))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, ("NO", "default")),
        ({"torch_compile": True}, ("INDUCTOR", "default")),
        ({"torch_compile_backend": "eager"}, ("EAGER", "default")),
        ({"torch_compile_mode": "max-autotune"}, ("INDUCTOR", "max-autotune")),
    ],
)
def test_accelerate_is_asked_to_compile(tmp_path, kind, keys, wanted):
    plugin = make_accelerator(join_ranks(config_of(kind, tmp_path, **keys))).state.dynamo_plugin
    assert (plugin.backend.value, plugin.mode) == wanted


@pytest.mark.acceptance
@pytest.mark.parametrize("kind", MODELS)
def test_compiled_model_trains_to_the_same_weights(tmp_path, tiny_model, baseline, kind):
    context, graphs = steps(Context(), 2), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    train(kind, tmp_path, tiny_model, context.having(torch_compile_backend="eager"))
    assert graphs["unique_graphs"] > before
    assert apart(outcome(tmp_path)[0], baseline(kind, context)[0], weights_of(tiny_model)) < LIMIT


@pytest.mark.parametrize("key", OF_VLLM)
def test_key_reaches_vllm_or_its_correction(key):
    (value, read), colocated = OF_VLLM[key], {"rollout": {"engine": "Colocated"}}
    assert read(make_spec(**colocated, trainerArgs={key: value})) == value != read(make_spec(**colocated))


def test_sidecar_is_told_which_implementation_to_use():
    spec = make_spec(workers={"gpus": 1}, trainerArgs={"vllm_model_impl": "transformers"})
    assert "--model-impl=transformers" in vllm.policy_sidecar(spec, "log")


@pytest.mark.parametrize("name", sorted({*OPTIMISERS} - TRAINED_OPTIMISERS - {*RETIRED_OPTIMIZERS}))
def test_optimiser_without_its_package_says_what_to_do(tmp_path, name):
    if importlib.util.find_spec(package := PACKAGES.get(name, "bitsandbytes")):
        pytest.skip(f"{package} is installed")
    arguments = join_ranks(config_of("GRPORun", tmp_path, optim=name))
    with pytest.raises(RunFailure, match=rf"optim: {name} .*{package}.*spec\.workers\.image") as caught:
        make_optimizer(torch.nn.Linear(2, 2), arguments)
    assert caught.value.reason == "InvalidSpec"


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_stored_run_is_warned_of_each_retired_key_and_trains_as_without(
    tmp_path, tiny_model, baseline, caplog, kind
):
    known = MODELS[kind].model_fields.keys() - {"optim"}
    keys = {key: retired for key, (retired, _) in RETIRED_VALUES.items() if key in known}
    train(kind, tmp_path, tiny_model, Context().having(**keys))
    warned = [record.message for record in caplog.records if "no longer has an effect" in record.message]
    assert [message.split()[0] for message in warned] == [f"spec.trainerArgs.{key}" for key in keys]
    assert distance(outcome(tmp_path)[0], baseline(kind, Context())[0]) == 0


@pytest.mark.parametrize("kind", MODELS)
def test_stored_run_with_a_retired_optimiser_ends_and_says_how_to_go_on(tmp_path, tiny_model, kind):
    with pytest.raises(
        RunFailure, match=r"optim: .*retired.*earlier image in spec\.workers\.image"
    ) as caught:
        train(kind, tmp_path, tiny_model, Context().having(optim="schedule_free_sgd"))
    assert caught.value.reason == "InvalidSpec"
