"""The recipes that open-r1 and its forks have published."""

import json
import os

import pytest
import yaml

from grpo_api.errors import InputError
from grpo_api.validation import parse_object
from grpo_api.variants import members_of
from grpo_api.yaml_files import dump_documents
from grpo_cli import manifests
from grpo_cli.importing.command import converted
from grpo_operator.plan import first_objects
from grpo_operator.settings import Settings
from importing.recipes import import_file, notes_on, public
from support.hub_standin import WRITE_TOKEN, Repo, running_hub
from support.local import grpo, metrics_of, status_of

GRPO_DEFAULTS = {
    "loss_type": "bnpo",
    "top_k": 50,
    "beta": 0.04,
    "temperature": 0.9,
    "top_p": 1.0,
    "epsilon": 0.2,
    "num_iterations": 1,
    "scale_rewards": True,
    "mask_truncated_completions": False,
    "vllm_importance_sampling_correction": False,
    "dataset_prompt_column": "problem",
}
SFT_DEFAULTS = {"packing_strategy": "wrapped", "average_tokens_across_devices": False}
ONLY_NOTED = {
    *("do_eval", "eval_strategy", "per_device_eval_batch_size", "hub_strategy", "vllm_device"),
    *("logging_first_step", "output_dir", "overwrite_output_dir", "e2b_router_url"),
    "parallel_code_exec_per_proc",
}
# The loop logs every step, whatever a recipe says.
ALWAYS = {"logging_steps": 1, "logging_strategy": "steps"}
# How to read a key of a recipe back from the spec `s` and the settings `c`, where these lack its name.
READ_BACK = {
    "model_name_or_path": lambda s, c: s.model.name,
    "model_revision": lambda s, c: s.model.revision,
    "torch_dtype": lambda s, c: c.model_init_kwargs["dtype"],
    "attn_implementation": lambda s, c: c.model_init_kwargs["attn_implementation"],
    "dataset_name": lambda s, c: s.dataset.name,
    "dataset_config": lambda s, c: s.dataset.config,
    "dataset_prompt_column": lambda s, c: s.dataset.prompt_column,
    "system_prompt": lambda s, c: s.dataset.system_prompt,
    "max_prompt_length": lambda s, c: s.max_sequence_tokens - s.rollout.max_completion_tokens,
    "max_completion_length": lambda s, c: s.rollout.max_completion_tokens,
    "vllm_gpu_memory_utilization": lambda s, c: s.rollout.gpu_memory_utilization,
    "top_k": lambda s, c: s.rollout.top_k,
    "top_p": lambda s, c: s.rollout.top_p,
    "loss_type": lambda s, c: c.loss,
    "num_generations": lambda s, c: s.algorithm.generations,
    "num_iterations": lambda s, c: s.algorithm.iterations,
    "mask_truncated_completions": lambda s, c: s.algorithm.mask_truncated,
    "reward_weights": lambda s, c: [reward.weight for reward in s.rewards],
    "num_train_epochs": lambda s, c: s.training.epochs or 1,
    "max_steps": lambda s, c: s.training.max_steps or -1,
    "log_completions": lambda s, c: s.logging.completions,
    "report_to": lambda s, c: [name for name in ("tensorboard", "wandb") if getattr(s.logging, name)],
    "run_name": lambda s, c: s.trainer_args.run_name,
    "warmup_ratio": lambda s, c: c.get_warmup_steps(1000) / 1000,
    "scale_rewards": lambda s, c: {"group": True, "none": False}[s.algorithm.scale_rewards],
    "use_vllm": lambda s, c: s.has_sidecar,
    "reward_funcs": lambda s, c: [reward.name for reward in s.rewards],
    "benchmarks": lambda s, c: [benchmark.name for benchmark in s.benchmarks],
    "callbacks": lambda s, c: ["push_to_hub_revision"] * bool(s.hub.repo),
    "push_to_hub": lambda s, c: bool(s.hub.repo),
    "hub_model_id": lambda s, c: s.hub.repo.removeprefix("me/"),
    "hub_model_revision": lambda s, c: s.hub.revision,
    "wandb_entity": lambda s, c: s.logging.wandb.entity,
    "wandb_project": lambda s, c: s.logging.wandb.project,
    "save_steps": lambda s, c: s.checkpoints.interval(1000) / 1000,
    "save_total_limit": lambda s, c: s.checkpoints.keep,
}


def config_of(spec, folder):
    """The learner's settings under TRL's names, and the arguments before they gave way to one CPU."""
    from transformers import TrainingArguments
    from trl import SFTConfig

    from grpo_trainer.learner.config import learner_config
    from grpo_trainer.learner.loss_config import loss_config

    learner, is_sft = learner_config(spec, folder, has_flash_attention=True), spec.kind == "SFTRun"
    on_cpu = {"use_cpu": True, "bf16": False, "deepspeed": None}
    config = (SFTConfig if is_sft else TrainingArguments)(**learner.arguments | on_cpu)
    vars(config).update({} if is_sft else vars(loss_config(spec)), model_init_kwargs=learner.model_arguments)
    return config, learner.arguments


def differences(file, defaults, folder):
    recipe, run = defaults | yaml.safe_load(file.read_text()), import_file(file, hub_owner="me")
    (folder / "run.yaml").write_text(dump_documents(converted([run], None, as_sweep=False)[0]))
    (loaded,) = manifests.load(folder / "run.yaml").runs
    assert first_objects(loaded, "PyTorchJob", Settings.from_environment({}))
    spec, (config, arguments) = loaded.spec, config_of(loaded.spec, folder)
    assert arguments["deepspeed"]["zero_optimization"]["stage"] == 3
    found = {}
    for key in recipe:
        if key in ONLY_NOTED or (key, spec.kind) == ("use_liger_kernel", "GRPORun"):
            assert notes_on(run, key), key
        elif key == "save_strategy":
            each_epoch = spec.checkpoints.interval(1000) * recipe["num_train_epochs"] == 1000
            found[key] = "steps" if "save_steps" in recipe else "epoch" if each_epoch else None
        elif key in ALWAYS:
            found[key] = ALWAYS[key]
        elif key == "bf16":
            found[key] = arguments[key]
        else:
            found[key] = READ_BACK[key](spec, config) if key in READ_BACK else getattr(config, key)
    if recipe.get("beta"):
        assert not config.use_bias_correction_kl
    return {(file.name, key): (recipe[key], value) for key, value in found.items() if value != recipe[key]}


def test_every_recipe_gives_the_trainer_its_values(tmp_path):
    files = public("open-r1/*.yaml")
    assert len(files) == 31
    assert [found for file in files if (found := differences(file, GRPO_DEFAULTS, tmp_path))] == []


def test_the_sft_recipe_gives_the_trainer_its_values(tmp_path):
    assert differences(*public("other/sft-*.yaml"), SFT_DEFAULTS, tmp_path) == {}


def test_one_sweep_holds_them_all():
    runs = [import_file(file) for file in public("open-r1/*.yaml")]
    (sweep,), _ = converted(runs, None, as_sweep=True)
    assert [member.run.spec for member in members_of(parse_object(sweep, ""), "")] == [r.spec for r in runs]


@pytest.mark.parametrize("name", ["ioi", "never-saves", "open-rs", "x-r1-lora"])
def test_a_forks_recipe_imports(name):
    assert import_file(*public(f"community/{name}.yaml")).spec.kind == "GRPORun"


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("community/countdown.yaml", "reward_funcs"),
        ("community/custom-keys.yaml", "(?s)HF_USERNAME.*skywork-qwen3-8b"),
        ("community/placeholders.yaml", "<dataset-path>"),
    ],
)
def test_what_cannot_be_imported_is_named(pattern, words):
    with pytest.raises(InputError, match=words):
        import_file(*public(pattern))


@pytest.mark.acceptance
@pytest.mark.parametrize("reward", ["accuracy", "code", "binary_code", "weighted_binary_code_reward"])
def test_a_recipe_of_each_reward_set_trains_on_the_cpu(reward, tiny_model, tmp_path):
    recipes = {file: yaml.safe_load(file.read_text()) for file in public("open-r1/*.yaml")}
    file = next(file for file, recipe in recipes.items() if reward in recipe["reward_funcs"])
    tests = [{"language": "python", "test_cases": [{"input": "", "output": f"{n}\n"}]} for n in range(8)]
    rows = [{"problem": f"Print {n}.", "solution": str(n), "verification_info": tests[n]} for n in range(8)]
    changes = {
        "model_name_or_path": tiny_model,
        "hub_model_id": "tester/tiny",
        "dataset_name": "team/rows",
        "num_generations": 4,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 1,
        "max_completion_length": 8,
        "max_steps": 4,
    }
    options = [part for key, value in changes.items() for part in ("--set", f"{key}={value}")]
    # The public benchmarks are data too, and the stand-in has none of it.
    done = grpo("import", file, "--gpus", 2, "--set", "benchmarks=[]", *options)
    assert done.returncode == 0, done.stderr
    (tmp_path / "run.yaml").write_text(done.stdout)
    with running_hub() as hub:
        data = "\n".join(map(json.dumps, rows)).encode()
        hub.repos["team/rows"] = Repo(private=False, files={"train.jsonl": data})
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": WRITE_TOKEN, "WANDB_API_KEY": "0" * 40}
        assert os.environ["WANDB_MODE"] == "offline"
        done = grpo("run", tmp_path / "run.yaml", "--cpu", "--dir", tmp_path / "run", env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        assert recipes[file]["hub_model_revision"] in hub.repos["tester/tiny"].branches
    metrics = metrics_of(tmp_path / "run")
    assert (status_of(tmp_path / "run")["phase"], len(metrics)) == ("Succeeded", 4)
    assert [name for name in recipes[file]["reward_funcs"] if f"rewards/{name}/mean" not in metrics[0]] == []
