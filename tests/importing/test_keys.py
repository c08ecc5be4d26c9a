"""What each key of a recipe becomes."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_api.errors import InputError
from grpo_api.managed_args import MANAGED_ARGS
from grpo_api.trainer_args import TrainerArgs
from grpo_api.validation import parse_run
from grpo_api.yaml_files import dump_documents, parse_documents
from grpo_cli.importing.command import converted
from grpo_cli.importing.open_r1 import keys
from grpo_cli.importing.open_r1.rewards import PARAMETERS
from importing.recipes import GRPO, SFT, from_text, notes_on, refusal, run_of, text_of, value_at

seeded = settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None, max_examples=40)
PUSH = {"push_to_hub": True, "hub_model_id": "org/out"}
TOKEN = "hf_" + "a1" * 17


def test_a_bare_recipe_gets_the_defaults_of_its_time():
    assert run_of().written == {
        "model": {"name": "org/model"},
        "dataset": {"name": "org/data", "promptColumn": "problem", "maxPromptTokens": 512},
        "rewards": [{"name": "accuracy"}],
        "algorithm": {"loss": "bnpo", "beta": 0.04},
        "training": {"epochs": 3, "sharding": "ZeRO3", "gradientCheckpointing": False},
        "rollout": {"maxCompletionTokens": 256, "temperature": 0.9, "topK": 50},
        "workers": {"gpus": 7},
        "checkpoints": {"every": 500},
        "trainerArgs": {"use_bias_correction_kl": False, "vllm_importance_sampling_correction": False},
    }


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"beta": 0}, {"algorithm.beta": 0, "trainerArgs.use_bias_correction_kl": None}),
        ({"seed": 42, "num_train_epochs": 1.0}, {"training.seed": None, "training.epochs": None}),
        ({"scale_rewards": False}, {"algorithm.scaleRewards": "none"}),
        ({"scale_rewards": True}, {"algorithm.scaleRewards": None}),
        ({"scale_rewards": "batch"}, {"algorithm.scaleRewards": "batch"}),
        ({"top_k": -1}, {"rollout.topK": 0}),
        ({"vllm_mode": "server"}, {"rollout.topK": 0, "rollout.temperature": 1, "algorithm.beta": 0.04}),
        ({"vllm_mode": "colocate"}, {"rollout.engine": "Colocated", "workers.gpus": 8}),
        ({"vllm_tensor_parallel_size": 2}, {"rollout.gpus": 2, "workers.gpus": 6}),
        ({"dtype": "bfloat16"}, {"algorithm.loss": None, "trainerArgs": None, "dataset.promptColumn": None}),
        ({"use_vllm": None}, {"rollout.engine": "Transformers", "workers.gpus": 8}),
        ({"bf16": None}, {"model.dtype": "float32"}),
        ({"bf16": None, "torch_dtype": "bfloat16"}, {"model.dtype": None}),
        ({"bf16": None, "fp16": True}, {"model.dtype": "float16"}),
        ({"max_steps": 9, "num_train_epochs": 2}, {"training.maxSteps": 9, "training.epochs": None}),
        (
            {"max_steps": 750, "warmup_steps": 10, "warmup_ratio": 0.5},
            {"training.warmupSteps": 10, "training.warmupRatio": None},
        ),
        ({"save_steps": 0.07}, {"checkpoints.every": "7%"}),
        ({"save_strategy": "epoch"}, {"checkpoints.every": "33.3333%"}),
        ({"save_strategy": False}, {"checkpoints": None}),
        ({"dataset_name": "rows.jsonl"}, {"dataset.path": "rows.jsonl", "dataset.name": None}),
        ({"use_peft": True}, {"training.lora.dropout": 0.05, "training.sharding": None}),
        ({"use_peft": True, "lora_target_modules": "all-linear"}, {"training.lora.targetModules": None}),
        ({"reward_funcs": None}, {"rewards.2.name": "tag_count"}),
        ({"reward_funcs": ["format", "format"]}, {"rewards.1.alias": "format_2"}),
        ({"reward_funcs": ["mine:score"]}, {"rewards.0": {"name": "custom", "function": "mine:score"}}),
        ({"reward_funcs": ["cosine"]}, {"rewards.0": {"name": "cosine", "minValueWrong": 0}}),
        ({"reward_funcs": ["soft_overlong_punishment"]}, {"rewards.0.maxTokens": 16384}),
        ({"reward_funcs": ["code_format"], "code_language": "cpp"}, {"rewards.0.language": "cpp"}),
        ({"reward_funcs": ["code"], "e2b_router_url": "router:8000"}, {"sandbox": None}),
        ({"reward_funcs": ["code"], "code_provider": "e2b"}, {"sandbox.provider": "E2B"}),
        ({"benchmarks": ["all"]}, {"benchmarks.5.name": "lcb_v4"}),
        (PUSH, {"hub": {"repo": "org/out", "secretName": "hf"}}),
        (PUSH | {"push_to_hub": False}, {"hub": None}),
        ({"callbacks": ["push_to_hub_revision"], "hub_model_id": "org/out"}, {"hub.repo": "org/out"}),
        (PUSH | {"hub_model_id": "out", "options": {"hub_owner": "me"}}, {"hub.repo": "me/out"}),
        ({"push_to_hub": True, "output_dir": "a/b/", "options": {"hub_owner": "me"}}, {"hub.repo": "me/b"}),
        ({"report_to": "wandb"}, {"logging.wandb.project": "huggingface", "logging.tensorboard": False}),
        ({"adam_beta2": 0.95}, {"trainerArgs.adam_beta2": 0.95}),
        ({"learning_rate": "3e-6", "seed": "7"}, {"training.learningRate": 3e-6, "training.seed": 7}),
        ({"model_name_or_path": "org/Big-32B"}, {"rollout.sidecar": None}),
        ({"model_name_or_path": "org/Qwen2.5-7B"}, {"storage.size": "400Gi", "rollout.sidecar": None}),
        ({"options": {"fields": {"storage.className": "fast"}}}, {"storage.className": "fast"}),
        ({"attn_implementation": "flash_attention_2", "options": {"gpus": 0}}, {"model.attention": None}),
    ],
)
def test_grpo_key_becomes_field(changes, expected):
    written = run_of(**changes).written
    assert {path: value_at(written, path) for path in expected} == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"sequences.maxTokens": 2048, "workers.gpus": 8, "trainerArgs.packing_strategy": None}),
        ({"packing": True}, {"trainerArgs.packing_strategy": "wrapped"}),
        ({"max_length": None, "max_seq_length": 64}, {"sequences.maxTokens": 64}),
        ({"use_liger_kernel": True}, {"trainerArgs.use_liger_kernel": True}),
        ({"dataset_text_field": "text"}, {"dataset.textColumn": None}),
        ({"dataset_text_field": "body"}, {"dataset.textColumn": "body"}),
        (
            {"system_prompt": "Hi", "benchmarks": ["gpqa"]},
            {"dataset.systemPrompt": None, "benchmarks.0.systemPrompt": "Hi"},
        ),
    ],
)
def test_sft_key_becomes_field(changes, expected):
    run = run_of(SFT, **changes)
    assert (run.spec.kind, {path: value_at(run.written, path) for path in expected}) == ("SFTRun", expected)


def test_values_are_read_as_people_write_them():
    lines = "hub_model_revision: 05.30\nmodel_revision: 1e10\ntop_k:\nbeta: 1e-3\nbeta: 0.001\n"
    spec = from_text(text_of(**PUSH) + lines).spec
    assert (spec.hub.revision, spec.model.revision) == ("05.30", "1e10")
    assert (spec.rollout.top_k, spec.algorithm.beta) == (0, 0.001)


@pytest.mark.parametrize(
    ("changes", "key", "words"),
    [
        ({"advantage": "rank"}, "advantage", "fork"),
        ({"learning_rat": 0.1}, "learning_rat", "did you mean learning_rate?"),
        ({"load_in_4bit": True}, "load_in_4bit", "no quantised"),
        ({"load_in_4bit": False}, "load_in_4bit", "switched off"),
        ({"lora_r": 8}, "lora_r", "use_peft is off"),
        ({"cosine_max_len": 8}, "cosine_max_len", "no reward"),
        ({"benchmarks": ["mmlu"]}, "benchmarks", "mmlu"),
        ({"callbacks": ["mine"]}, "callbacks", "mine"),
        ({"use_liger_kernel": True}, "use_liger_kernel", "deprecated"),
        ({"sapo_temperature_neg": 2.0}, "sapo_temperature_neg", "no effect without algorithm.loss sapo"),
        ({"dataloader_num_workers": 4}, "dataloader_num_workers", "reads its prompts by itself"),
        ({"max_prompt_length": 9}, "max_prompt_length", "dropped"),
    ],
)
def test_key_is_named_with_its_reason(changes, key, words):
    assert words in notes_on(run_of(**changes), key)


def test_a_hub_id_with_no_owner_is_left_to_the_token():
    assert run_of(**PUSH | {"hub_model_id": "out"}).spec.hub.repo == "out"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reward_funcs": ["acuracy"]}, ["reward_funcs: acuracy", "did you mean accuracy?"]),
        ({"reward_funcs": ["judge"], "dataset_name": "${ME}/d"}, ["judge", "${ME}/d is a placeholder"]),
        ({"model_name_or_path": "<model>"}, ["model_name_or_path: <model> is a placeholder"]),
        ({"reward_weights": [1, 2]}, ["reward_weights: has 2 weights for 1"]),
        ({"reward_weights": ["high"]}, ["reward_weights (as spec.rewards[0].weight)"]),
        ({"learning_rate": 3}, ["learning_rate (as spec.training.learningRate)", "not 3"]),
        ({"num_generations": 1}, ["num_generations (as", "at least 2"]),
        ({"loss_type": "drgrpo"}, ["loss_type (as", "did you mean dr_grpo?"]),
        ({"use_vllm": "maybe"}, ["use_vllm: must be true or false"]),
        ({"dataset_name": None}, ["dataset_name: is missing"]),
        ({"dataset_mixture": {"datasets": []}}, ["dataset_mixture"]),
        ({"options": {"fields": {"storage.sise": "1Gi"}}}, ["--set storage.sise", "did you mean size?"]),
    ],
)
def test_bad_value_is_told_by_the_key_of_the_recipe(changes, words):
    message = refusal(**changes)
    assert message.startswith("recipe.yaml: ")
    assert [word for word in words if word not in message] == []


def test_no_secret_is_copied():
    run = run_of(
        reward_funcs=["code"],
        hub_token="swordfish",
        judge_api_key="swordfish",
        env={"HF_TOKEN": "swordfish"},
        e2b_router_url="http://me:swordfish@router",
        model_init_kwargs={"token": "swordfish", "use_cache": False},
    )
    documents, told = converted([run], None, as_sweep=False)
    assert "swordfish" not in dump_documents(documents) + told
    assert run.spec.trainer_args.model_init_kwargs == {"use_cache": False}
    assert [
        key for key in ("hub_token", "judge_api_key", "env", "model_init_kwargs") if key not in told
    ] == []
    message = refusal(run_name=f"run {TOKEN}")
    assert ("run_name" in message, TOKEN in message) == (True, False)


KEYS = sorted(
    {*MANAGED_ARGS, *keys.SHARED_FIELDS, *keys.GRPO_FIELDS, *keys.SFT_FIELDS, *keys.LORA_FIELDS, *PARAMETERS}
    | {*list(TrainerArgs.model_fields)[:20], *GRPO, "use_peft", "callbacks", "benchmarks", "torch_dtype", "x"}
)
VALUES = [
    None,
    True,
    False,
    0,
    1,
    2,
    4,
    -1,
    0.5,
    float("inf"),
    float("nan"),
    "",
    "text",
    [],
    ["a"],
    [{}],
    {"a": 1},
]


@settings(seeded, max_examples=200)
@given(
    st.sampled_from([GRPO, SFT, GRPO | PUSH | {"use_peft": True, "reward_funcs": ["cosine", "code"]}]),
    st.dictionaries(st.sampled_from(KEYS), st.sampled_from(VALUES), max_size=3),
    st.sampled_from([None, 0, 4]),
)
def test_any_recipe_is_refused_by_key_or_gives_a_valid_manifest_and_loses_no_key(base, changes, gpus):
    recipe = base | changes
    try:
        run = from_text(dump_documents([recipe]), gpus=gpus)
    except InputError as error:
        message = str(error)
    else:
        documents, told = converted([run], None, as_sweep=False)
        assert parse_run(parse_documents(dump_documents(documents), "")[0], "").spec == run.spec
        assert [key for key in recipe if key not in run.carried and key not in told] == []
        return
    assert any(key in message for key in changes), message


@pytest.mark.slow
def test_every_option_of_trl_changes_the_spec_or_is_in_a_note():
    """Whether a key was carried is judged here by the result, and not by the importer's own record."""
    base = GRPO | PUSH | {"vllm_mode": "server", "max_steps": 100}
    unchanged, lost = run_of(base).spec.model_dump_json(), []
    # Of the values below, these two take only `false`, which rightly changes nothing.
    for key in {*MANAGED_ARGS, *TrainerArgs.model_fields} - {*base, "deepspeed", "fp16"}:
        outcomes = set()
        for value in (True, False, 4, 0.25):
            try:
                run = run_of(base, **{key: value})
            except InputError:
                continue
            outcomes |= {run.spec.model_dump_json(), *(["noted"] if notes_on(run, key) else [])}
            if len(outcomes) > 1:
                break
        lost += [key] * (outcomes == {unchanged})
    assert lost == []


def test_owner_that_no_repository_takes_is_noted():
    owner = {"hub_owner": "me"}
    assert notes_on(run_of(options=owner), "--hub-owner")
    assert notes_on(run_of(options=owner, push_to_hub=True, hub_model_id="org/m"), "--hub-owner")
    assert not notes_on(run_of(options=owner, push_to_hub=True, hub_model_id="m"), "--hub-owner")


@pytest.mark.parametrize(
    ("base", "slip", "meant"),
    [
        (GRPO, "weight_dekay", "weight_decay"),
        (GRPO, "sead", "seed"),
        (GRPO, "Num_Processes", "num_processes"),
        (SFT, "weight_dekay", "weight_decay"),
        (SFT, "packing_stratgy", "packing_strategy"),
    ],
)
def test_a_misspelt_key_gets_the_nearest_name(base, slip, meant):
    assert f"did you mean {meant}?" in notes_on(run_of(base, **{slip: 1}), slip)


@pytest.mark.parametrize("base", [GRPO, SFT])
def test_a_misspelt_option_in_set_gets_the_nearest_name(base):
    assert "did you mean weight_decay?" in refusal(
        base, options={"fields": {"trainerArgs.weight_dekay": 0.1}}
    )
