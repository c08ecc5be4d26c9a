"""Scripts and configs of verl itself."""

import subprocess
from pathlib import Path

import pytest
import yaml

from grpo_api.errors import InputError
from grpo_cli.importing.command import converted
from grpo_cli.importing.kinds import imported, source_of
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
