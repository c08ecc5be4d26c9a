"""Scripts and configs of verl itself."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from grpo_api.errors import InputError
from grpo_cli.importing.command import converted
from grpo_cli.importing.kinds import imported, source_of
from grpo_cli.importing.notes import Topic
from grpo_cli.importing.source import Options
from grpo_cli.importing.verl.grading import BUILT_IN
from grpo_cli.importing.verl.overrides import value_of
from grpo_cli.importing.verl.scripts import script_source
from importing.agents import ACTOR, ROLLOUT
from importing.recipes import notes_on, value_at
from support.local import GRPO

SAMPLES = Path(__file__).with_name("verl_samples")
MODEL = "actor_rollout_ref.model"
LEAST = (
    f"python3 -m verl.trainer.main_ppo algorithm.adv_estimator=grpo {MODEL}.path=org/model {ROLLOUT}.n=4 "
    "data.train_files=/data/train.parquet"
)
OVERLONG = " ".join(
    f"+reward.reward_kwargs.overlong_buffer_cfg.{each}"
    for each in ("enable=True", "len=64", "penalty_factor=1")
)
FILTER = "algorithm.filter_groups.enable=True algorithm.filter_groups.metric"


def sample(name, variables=None, **options):
    return imported(source_of(SAMPLES / name, variables or {}), Options(**options))


def from_script(text, variables=None, path=Path("run.sh"), **options):
    return imported(script_source(text, path, variables or {}), Options(**options))


def refusal(text, variables=None):
    with pytest.raises(InputError) as caught:
        from_script(text, variables)
    return str(caught.value)


def test_a_script_keeps_its_batch_its_updates_and_its_intervals():
    spec = sample("gsm8k.sh", {"HOME": "/data"}).spec
    assert (spec.batch_size, spec.episodes.updates, spec.checkpoints.every) == (128 * 6, 4, 10 * 4)
    assert (spec.training.learning_rate, spec.training.epochs, spec.workers.gpus) == (2e-6, 3, 4)
    assert (spec.algorithm.loss, spec.algorithm.beta, spec.algorithm.kl) == ("dapo", 0.002, "low_var_kl")
    assert (spec.dataset.path, spec.rewards[0].function) == ("/data/gsm8k/train.parquet", BUILT_IN)
    assert [(each.path, each.temperature) for each in spec.benchmarks] == [("/data/gsm8k/test.parquet", 0)]


def test_dapo_keeps_its_filter_its_penalty_and_each_of_its_files():
    run = sample("dapo.sh")
    spec = run.spec
    assert (spec.episodes.groups, spec.training.warmup_steps, spec.algorithm.epsilon_high) == (64, 20, 0.3)
    assert run.written["algorithm"]["dynamicSampling"] == {"maxRounds": 6, "needs": "MixedSuccess"}
    assert [each.dataset.path.split("/")[-2] for each in spec.mixture] == ["easy", "hard"]
    for each in spec.mixture:
        assert (each.rewards[1].weight, each.rewards[1].ramp_tokens) == (0.5, 2048)
        assert 0 < each.workflow.success_reward < 1 - 0.5
    assert [(each.alias, each.samples) for each in spec.benchmarks] == [("aime24", 4), ("aime25", 4)]
    assert "equal share" in notes_on(run, "data.train_files")
    assert len(sample("dapo.sh", {"PENALTY": "none"}).spec.mixture[0].rewards) == 1


def test_a_config_layered_over_verls_keeps_its_function_and_follows_oc_select():
    spec = sample("layered.yaml").spec
    assert (spec.rewards[0].function, spec.rollout.max_completion_tokens) == ("units:grade", 300)
    assert (spec.algorithm.loss, spec.episodes.advantages.method) == ("dr_grpo", "Mean")
    assert (spec.passes_per_batch, spec.training.max_steps, spec.training.lora.rank) == (4, 200, 8)


@pytest.mark.parametrize("name", ["gsm8k.sh", "dapo.sh", "layered.yaml"])
def test_every_key_is_carried_or_has_a_note_that_knows_it(name):
    run = sample(name, {"HOME": "/data"} if name == "gsm8k.sh" else {})
    assert set(run.source.values) <= run.carried.union(*(note.keys for note in run.notes))
    assert not [note for note in run.notes if "unknown here" in note.text]


@pytest.mark.parametrize(
    ("overrides", "path", "value"),
    [
        (f"{ROLLOUT}.n=8 ++{ROLLOUT}.n=6", "algorithm.generations", 6),
        (f"{ACTOR}.optim.lr=1e-5 '~{ACTOR}.optim.lr'", "training.learningRate", None),
        (
            f"data.train_batch_size=8 '{ACTOR}.ppo_mini_batch_size=${{data.train_batch_size}}'",
            "episodes.updates",
            None,
        ),
        (f"{ROLLOUT}.response_length=99", "rollout.maxCompletionTokens", 99),
        ("data.prompt_key=messages", "dataset.promptColumn", "messages"),
        ("data.train_files=\"['/a b/c.parquet']\"", "dataset.path", "/a b/c.parquet"),
        ("data.shuffle=False", "trainerArgs.shuffle_dataset", False),
        ("data.val_files=/v.parquet data.val_max_samples=9", "benchmarks.0.limit", 9),
        (f"{MODEL}.lora.rank=4", "training.lora", {"rank": 4, "alpha": 32}),
        (f"{ACTOR}.optim.clip_grad=0.5", "training.maxGradNorm", 0.5),
        (f"{ACTOR}.optim.lr_decay_style=cosine", "training.scheduler", "cosine"),
        (f"{OVERLONG} +reward.reward_kwargs.max_resp_len=256", "rewards.1.maxTokens", 256),
        (f"{FILTER}=seq_final_reward", "algorithm.dynamicSampling", {"maxRounds": 32}),
        ("reward.custom_reward_function.path=/code/mine.py", "rewards.0.function", "mine:compute_score"),
        ('trainer.logger=\'["console","wandb"]\' trainer.project_name=p', "logging.wandb.project", "p"),
    ],
)
def test_an_override_reaches_its_field(overrides, path, value):
    assert value_at(from_script(f"{LEAST} {overrides}").written, path) == value


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("1e3", 1000),
        ("null", None),
        ("no", "no"),
        ("007", "007"),
        ("'8'", "8"),
        ("", ""),
        ("/données/lr=1/a.parquet", "/données/lr=1/a.parquet"),
        ("[a, 'b,c']", ["a", "b,c"]),
        ('{"a": false}', {"a": False}),
        ("${a.b}/c", "${a.b}/c"),
    ],
)
def test_a_value_has_the_type_that_hydra_gives_it(text, value):
    assert (value_of(text), type(value_of(text))) == (value, type(value))


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("algorithm.adv_estimator=gae", "needs a critic"),
        ("algorithm.adv_estimator=remax", "--set algorithm.adv_estimator=grpo"),
        ("algorithm.use_kl_in_reward=True", "use_kl_loss"),
        ("reward_model.enable=True", "is not run here"),
        ("reward_model.reward_manager=mine", "is not known here"),
        ("reward_model.sandbox_fusion.url=x", "code-tests"),
        (f"{ROLLOUT}.multi_turn.enable=True", "tools"),
        (f"{ROLLOUT}.agent.default_agent_loop=tool_agent", "workflow"),
        (f"{ROLLOUT}.n=1", "at least 2"),
        (f"{ACTOR}.policy_loss.loss_mode=gspo", "vanilla"),
        (f"{ACTOR}.optim.lr=1e-6,2e-6", "not one value"),
        (f"{ROLLOUT}.dtype=[half]", "must be text"),
        ("algorithm.rollout_correction.rollout_is=turn", "token, sequence"),
        ("data.custom_cls.path=rows.py", "Parquet"),
        ("data.gen_batch_size=96", "give both one value"),
        ("data.reward_fn_key=kind", "data_source"),
        ("data.train_files=~/a.parquet", "whole path"),
        ("data.train_files=hdfs://a/b.parquet", "no URL"),
        ("data.train_files=/data", "must name"),
        ("data.train_files=$HOME/a.parquet", "$HOME is not set in the script; add --set HOME=VALUE"),
        ("trainer.nnodes=$(wc -l < hosts)", "the output of a command"),
    ],
)
def test_what_would_train_something_else_is_refused_by_its_key(override, words):
    message = refusal(f"{LEAST} {override}")
    assert (override.partition("=")[0] in message, words in message) == (True, True), message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f"{LEAST} \\\n# data.seed=1 \\\ndata.seed=2", "line 3: this key is cut off"),
        (f"{LEAST} \\ \ndata.seed=2", "line 2: this key is cut off"),
        (f"{LEAST} trainer.experiment_name=a\xa0data.seed=1", "no-break space"),
        (f"{LEAST} 'trainer.experiment_name=a data.seed=1'", "are one argument"),
        (f"{LEAST} data.prompt_key=\u2018text\u2019", "straight quotes"),
        (f"{LEAST} data.seed=}}1", "not one value"),
        (f"{LEAST} $MORE", "--set MORE=VALUE"),
        (f"{LEAST} trainer.project_name=a b", "after trainer.project_name is no KEY=VALUE"),
        (f"{LEAST}\n{LEAST} data.seed=1", "line 2: verl is started here and on line 1"),
        (LEAST.replace("main_ppo", "fsdp_sft_trainer"), "another program"),
        (f"echo {LEAST}", "no command of this script starts"),
        (f"{LEAST} --config-name mine", "mine.yaml is not found"),
        (f"{LEAST} {OVERLONG} reward_model.reward_manager=naive", "only the reward manager dapo"),
    ],
)
def test_a_script_that_cannot_be_read_as_meant_is_refused(text, words):
    assert words in refusal(text)


def test_a_config_that_the_script_names_is_read_below_its_overrides(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/mine.yaml").write_text(
        "defaults: [ppo_trainer]\ndata: {seed: 1, train_batch_size: 512}"
    )
    run = from_script(f"{LEAST} --config-path=conf -cn mine data.seed=2", path=tmp_path / "run.sh")
    assert (run.spec.training.seed, run.spec.episodes.groups) == (2, 512)


def test_set_changes_variables_keys_and_fields():
    reward = {"name": "accuracy", "column": "reward_model.ground_truth"}
    fields = {"data.train_files": "/a.parquet", "trainer.val_before_train": False, "trainer.test_freq": -1}
    run = sample("gsm8k.sh", {"rate": "3e-6"}, fields=fields | {"rewards.0": reward, "data.seed": 5})
    assert (run.spec.training.learning_rate, run.spec.training.seed) == (3e-6, 5)
    assert (run.spec.dataset.path, run.written["rewards"]) == ("/a.parquet", [reward])
    assert "--set seed: the script reads no such variable" in refusal(LEAST, {"seed": "1"})


def test_secrets_reach_neither_the_manifest_nor_the_notes():
    key, token = "0123abcd" * 5, "hf_" + "b2" * 17
    start = f"export WANDB_API_KEY={key}\nwandb login {key}\nHF_TOKEN={token} {LEAST}"
    documents, told = converted([from_script(f"{start} +trainer.api_key={key}")], None, as_sweep=False)
    told += refusal(f"{start} trainer.logger=wandb trainer.project_name=$WANDB_API_KEY")
    told += refusal(f"{start} {key}") + refusal(f"{start} {MODEL}.path={token}")
    assert "$WANDB_API_KEY, $HF_TOKEN" in told
    assert (key in f"{documents}{told}", token in f"{documents}{told}") == (False, False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_from_windows_reads_the_same(tmp_path, encoding):
    file = tmp_path / "launch.txt"
    file.write_bytes((SAMPLES / "dapo.sh").read_text().replace("\n", "\r\n").encode(encoding))
    assert sample(file).spec == sample("dapo.sh").spec


def test_a_command_line_comes_from_standard_input():
    command = [GRPO, "import", "-", "--set", "+data.seed=7"]
    done = subprocess.run(command, input=LEAST, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert yaml.safe_load(done.stdout)["spec"]["training"]["seed"] == 7


OPTIM, MEGATRON, FSDP = f"{ACTOR}.optim", f"{ACTOR}.megatron", f"{ACTOR}.fsdp_config"
EXTRA, CORRECTION = f"{OPTIM}.override_optimizer_config", "algorithm.rollout_correction"
WEIGHTS = "trainerArgs.vllm_importance_sampling"
OFFLOADED = {"training.offload": "OptimizerAndParameters"}
FLOOR = {"training.scheduler": "cosine_with_min_lr", "training.schedulerArgs": {"min_lr_rate": 0.25}}


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (f"{MODEL}.lora_rank=8", {"training.sharding": "FSDP2"}),
        (f"{MODEL}.lora_rank=8 trainer.n_gpus_per_node=1", {"training.sharding": None}),
        (f"{MEGATRON}.optimizer_offload=True", OFFLOADED),
        (f"{ACTOR}.veomni.param_offload=True", OFFLOADED),
        (f"+{EXTRA}.optimizer_cpu_offload=True", OFFLOADED),
        (f"{MEGATRON}.context_parallel_size=2", {"training.contextParallel": 2}),
        (f"{FSDP}.ulysses_sequence_parallel_size=3", {"training.contextParallel": 3}),
        (f"{MEGATRON}.dtype=float16", {"model.dtype": "float16"}),
        (f"{FSDP}.dtype=bfloat16 +{FSDP}.mixed_precision.param_dtype=fp32", {"model.dtype": "float32"}),
        (f"{FSDP}.dtype=bfloat16 {ROLLOUT}.dtype=float16", {"model.dtype": None}),
        (f"+{EXTRA}.eps=1e-15", {"trainerArgs.adam_epsilon": 1e-15}),
        (f"+{EXTRA}.adam_beta2=0.9", {"trainerArgs.adam_beta2": 0.9}),
        (f"{OPTIM}.lr=4e-6 {OPTIM}.lr_decay_style=cosine {OPTIM}.min_lr=1e-6", FLOOR),
        (f"{OPTIM}.decay_type=cosine {OPTIM}.min_lr_factor=0.25", FLOOR),
        ("model_engine=veomni", {"training.scheduler": "cosine"}),
        (
            f"{MODEL}.lora.rank=4 {MODEL}.lora.target_modules=[linear_fc1,linear_proj]",
            {"training.lora.targetModules": ["gate_proj", "up_proj", "o_proj"]},
        ),
        (f"{ACTOR}.use_kl_loss=True {ACTOR}.kl_loss_type=k3+", {"algorithm.kl": "mse"}),
        (
            f"{CORRECTION}.rollout_is=sequence",
            {f"{WEIGHTS}_correction": None, f"{WEIGHTS}_mode": "sequence_truncate", f"{WEIGHTS}_clip_max": 2},
        ),
        (
            f"{CORRECTION}.rollout_is=token {CORRECTION}.rollout_is_threshold=0.25_4.0",
            {f"{WEIGHTS}_mode": "token_mask", f"{WEIGHTS}_clip_min": 0.25, f"{WEIGHTS}_clip_max": 4},
        ),
        (f"{ACTOR}.tis_imp_ratio_cap=5", {f"{WEIGHTS}_correction": None, f"{WEIGHTS}_clip_max": 5}),
        (f"{ACTOR}.tis_imp_ratio_cap=-1", {f"{WEIGHTS}_correction": False}),
        (f"{FILTER}=acc data.gen_batch_size=4096 trainer.total_epochs=2", {"training.epochs": 0.5}),
        (
            "algorithm.filter_groups.enable=True data.gen_batch_size=1 trainer.total_epochs=2",
            {"training.epochs": 2},
        ),
    ],
)
def test_a_setting_holds_under_each_of_its_names(overrides, expected):
    run = from_script(f"{LEAST} {overrides}")
    assert {path: value_at(run.written, path) for path in expected} == expected
    assert "unknown here" not in str(run.notes)


@pytest.mark.parametrize(
    ("beside", "key", "harmless", "value"),
    [
        ("", f"{EXTRA}.amsgrad", "null", "True"),
        ("", f"{OPTIM}.optimizer", "adam", "sgd"),
        ("", f"{OPTIM}.lr_decay_steps", "null", 9),
        (f"{OPTIM}.lr_decay_style=linear", f"{OPTIM}.min_lr", 0, 1e-7),
        (f"{OPTIM}.lr_warmup_steps=0", f"{OPTIM}.lr_warmup_steps_ratio", 0, 0.1),
        ("model_engine=megatron", f"{OPTIM}.betas", "[0.9,0.999]", "[0.8,0.9]"),
        ("", f"{FSDP}.model_dtype", "float32", "bf16"),
        ("", f"{FSDP}.qat.enable", False, True),
        ("", f"{MEGATRON}.router_replay.mode", "disabled", "R2"),
        ("", f"{MEGATRON}.dist_checkpointing_path", "null", "/saves/9"),
        ("", f"{MEGATRON}.override_transformer_config.moe_aux_loss_coeff", "null", 0.1),
        ("trainer.nnodes=2", f"{MEGATRON}.context_parallel_size", 2, 4),
        (f"{MODEL}.lora.rank=4", f"{MODEL}.lora.type", "lora", "dora"),
        (f"{MODEL}.lora.rank=4", f"{MODEL}.lora.target_modules", "[linear_q]", "[router]"),
        ("", f"{ROLLOUT}.dtype", "bfloat16", "float16"),
        ("", f"{ROLLOUT}.engine_kwargs.vllm.hf_overrides.rope_theta", "null", 9),
        ("", f"{CORRECTION}.rollout_is_batch_normalize", False, True),
        ("trainer.total_epochs=1", "trainer.total_training_steps", "null", 900),
    ],
)
def test_a_key_is_said_to_differ_only_when_it_does(beside, key, harmless, value):
    def differences(given):
        notes = from_script(f"{LEAST} {beside} ++{key}={given}").notes
        return [note.text for note in notes if note.topic is Topic.DIFFERS and key in note.keys]

    assert (len(differences(harmless)), len(differences(value))) == (0, 1)
    assert "unknown here" not in differences(value)[0]


@pytest.mark.parametrize(
    ("overrides", "path", "value"),
    [
        (f"{ACTOR}.clip_ratio=0.1", "algorithm.epsilon", 0.1),
        ("algorithm.kl_ctrl.kl_coef=0.03", "algorithm.beta", 0.03),
        (f"{ACTOR}.use_kl_loss=True +actor_rollout_ref.ref.model.path=org/big", "algorithm.beta", 0.001),
    ],
)
def test_the_flags_that_a_refusal_offers_lift_it(overrides, path, value):
    script = f"{LEAST} {overrides}"
    flags = re.findall(r"--set ([\w.]+)=([\w.]*\w)", refusal(script))
    run = from_script(script, fields={key: yaml.safe_load(text) for key, text in flags})
    assert value_at(run.written, path) == value


def test_only_a_script_that_may_be_for_an_old_verl_is_told_so():
    newer = f"{LEAST} algorithm.kl_ctrl.kl_coef=0.1 algorithm.use_kl_in_reward=False"
    assert ["0.4 or later" in str(from_script(text).notes) for text in (LEAST, newer)] == [True, False]


def test_a_penalty_with_no_manager_says_which_one_is_taken():
    assert "naive" in str(from_script(f"{LEAST} {OVERLONG}").notes)


def test_an_engine_that_verl_leaves_open_is_vllm():
    assert "vLLM" in notes_on(from_script(f"{LEAST} '{ROLLOUT}.name=???'"), f"{ROLLOUT}.name")


def test_a_config_that_only_names_verls_layer_is_verls(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_text("defaults: [ppo_trainer, _self_]\nalgorithm: {adv_estimator: grpo}\n")
    with pytest.raises(InputError, match=f"{MODEL}.path: is missing"):
        imported(source_of(file, {}), Options())


def test_a_limit_on_vllms_context_is_said_to_differ():
    key = f"{ROLLOUT}.max_model_len"
    notes = from_script(f"{LEAST} {key}=256").notes
    assert [note.topic for note in notes if key in note.keys] == [Topic.DIFFERS]
