"""What the importers of RAGEN and rLLM share."""

import contextlib
import re
import shlex

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from grpo_api.errors import InputError
from grpo_api.validation import parse_object
from grpo_api.variants import members_of
from grpo_api.yaml_files import dump_documents
from grpo_cli import manifests
from grpo_cli.importing.command import converted
from grpo_cli.importing.ragen import keys as ragen
from grpo_cli.importing.rllm import keys as rllm
from grpo_cli.main import app
from importing import recipes
from importing.agents import ACTOR, RAGEN, RLLM, ROLLOUT, keys_of, refusal, run_of, text_of
from importing.recipes import import_file, notes_on, public, value_at
from support.runs import ROOT

seeded = settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None, max_examples=25)
OPTIM, PARALLEL = f"{ACTOR}.optim", f"{ROLLOUT}.tensor_model_parallel_size"
EIGHT = {"trainer.n_gpus_per_node": 8, PARALLEL: 1}


def test_the_examples_of_the_docs_give_valid_manifests(tmp_path, monkeypatch):
    page = (ROOT / "docs/reference/importing.md").read_text()
    examples = re.findall(
        r"```yaml\n(.*?)```\s+```console\n\$ grpo (.*?) > run.yaml\n(.*?)```", page, re.DOTALL
    )
    monkeypatch.chdir(tmp_path)
    for config, command, told in examples:
        (tmp_path / command.split()[1]).write_text(config)
        done = CliRunner().invoke(app, shlex.split(command))
        assert done.stderr.startswith(told)
        (tmp_path / "run.yaml").write_text(done.stdout)
        assert manifests.load(tmp_path / "run.yaml").runs[0].spec.has_episodes
    assert len(examples) == 2


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"training.scheduler": "constant", "training.weightDecay": 0.01, "trainerArgs.delta": 3}),
        ({}, {"algorithm.loss": "dapo", "algorithm.epsilonHigh": None, "algorithm.beta": 0}),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum"}, {"algorithm.loss": "luspo"}),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, {"algorithm.loss": "dr_grpo"}),
        (
            {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_type": "k2"},
            {"algorithm.beta": 0.001, "algorithm.kl": "mse"},
        ),
        ({f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0}, {"algorithm.kl": None}),
        ({f"{ACTOR}.clip_ratio": 0.1}, {"algorithm.epsilon": 0.2}),
        (
            {f"{OPTIM}.lr_warmup_steps": 2, f"{OPTIM}.lr_warmup_steps_ratio": 0.5},
            {"training.scheduler": "constant_with_warmup", "training.warmupSteps": 12},
        ),
        (
            {f"{OPTIM}.warmup_style": "cosine", f"{OPTIM}.min_lr_ratio": 0.1},
            {"training.scheduler": "cosine_with_min_lr", "training.schedulerArgs": {"min_lr_rate": 0.1}},
        ),
        ({f"{OPTIM}.betas": [0.8, 0.95]}, {"trainerArgs.adam_beta1": 0.8, "trainerArgs.adam_beta2": 0.95}),
        ({f"{ACTOR}.fsdp_config.optimizer_offload": True}, {"training.offload": "OptimizerAndParameters"}),
        ({f"{ROLLOUT}.dtype": "float16", **EIGHT}, {"training.sharding": "ZeRO3"}),
        (
            {f"{ACTOR}.fsdp_config.fsdp_size": 16, "trainer.nnodes": 4, **EIGHT},
            {"training.nodesPerReplica": 2},
        ),
        (
            {f"{ACTOR}.fsdp_config.fsdp_size": 16, "trainer.nnodes": 3, **EIGHT},
            {"training.nodesPerReplica": 3},
        ),
        ({f"{ACTOR}.ulysses_sequence_parallel_size": 4, **EIGHT}, {"training.contextParallel": 4}),
        (
            {f"{ACTOR}.ulysses_sequence_parallel_size": 4, **EIGHT, PARALLEL: 2},
            {"training.contextParallel": 2},
        ),
        ({f"{ROLLOUT}.top_k": "20"}, {"rollout.topK": 20, "benchmarks.0.topK": 0}),
        ({"trainer.logger": ["wandb"], "trainer.project_name": "p"}, {"logging.wandb.project": "p"}),
        (
            {"trainer.save_freq": 2, "trainer.max_actor_ckpt_to_keep": 5},
            {"checkpoints.every": 12, "checkpoints.keep": 5},
        ),
    ],
)
def test_keys_of_verl_become_fields(changes, expected):
    spec = run_of(RLLM, changes).spec.to_json()
    assert {path: value_at(spec, path) for path in expected} == expected


def test_a_null_bound_falls_back_to_clip_ratio():
    actor = {"clip_ratio": 0.1, "clip_ratio_low": None, "clip_ratio_high": 0.3}
    algorithm = run_of(RLLM, {ACTOR: actor}).spec.algorithm
    assert (algorithm.epsilon, algorithm.epsilon_high) == (0.1, 0.3)


@seeded
@given(*(st.integers(least, 9) for least in (1, 2, 1, 1, 1)), st.sampled_from([None, 0, 3]))
def test_the_run_takes_as_many_steps_as_verl_whatever_the_gpus(tasks, n, mini, epochs, batches, gpus):
    changes = {
        "data.train_batch_size": tasks,
        f"{ROLLOUT}.n": n,
        f"{ACTOR}.ppo_mini_batch_size": mini,
        f"{ACTOR}.ppo_epochs": epochs,
        "trainer.total_training_steps": batches,
    }
    spec = run_of(RLLM, changes, gpus=gpus).spec
    steps = [None for _ in range(batches * epochs) for _ in range(0, tasks * n * 3, mini * n)]
    assert (spec.training.max_steps, spec.batch_size) == (len(steps), tasks * n)
    assert spec.checkpoints.every == 7 * spec.passes_per_batch


@pytest.mark.parametrize(
    ("total", "parallel", "asked", "expected"),
    [
        (1, 2, None, ("Colocated", 1, 0, "DDP")),
        (8, 1, None, ("Colocated", 8, 0, "FSDP2")),
        (8, 2, None, ("Sidecar", 6, 2, "FSDP2")),
        (8, 8, None, ("Sidecar", 4, 4, "FSDP2")),
        (2, 2, None, ("Sidecar", 1, 1, "DDP")),
        (8, 4, 2, ("Sidecar", 2, 4, "FSDP2")),
        (8, 4, 0, ("Transformers", 0, 0, "DDP")),
    ],
)
def test_gpus_are_shared_out(total, parallel, asked, expected):
    spec = run_of(RLLM, {"trainer.n_gpus_per_node": total, PARALLEL: parallel}, gpus=asked).spec
    assert (spec.engine, spec.workers.gpus, spec.sidecar_gpus, spec.training.sharding) == expected


def test_nodes_are_the_configs_unless_the_flag_is_given(tmp_path):
    (file := tmp_path / "c.yaml").write_text(text_of(RLLM | {"trainer.nnodes": 3}))
    found = [
        CliRunner().invoke(app, ["import", str(file), *flags]).stdout for flags in ([], ["--nodes", "1"])
    ]
    assert ["nodes: 3" in manifest for manifest in found] == [True, False]


def other(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value * 2 if value > 0 else 2
    return [*value, "other"] if isinstance(value, list) else "0,1"


@pytest.mark.parametrize("name", ["ragen-rubikscube-eval", "rllm-solver-judge"])
def test_each_published_key_is_in_a_note_or_changes_the_result(name):
    (file,) = public(f"other/{name}.yaml")
    run, keys = import_file(file), keys_of(file.read_text())
    assert "unknown here" not in str(run.notes)
    assert run_of(keys).spec == run.spec
    for key in (key for key in keys if not notes_on(run, key)):
        with contextlib.suppress(InputError):
            changed = run_of(keys, {key: other(keys[key])})
            assert changed.spec != run.spec or notes_on(changed, key), key


@pytest.mark.slow
@pytest.mark.parametrize(("base", "upstream"), [(RAGEN, ragen.RAGEN), (RLLM, rllm.RLLM)])
def test_each_known_key_that_is_changed_changes_the_spec_or_is_in_a_note(base, upstream):
    usual = run_of(base).spec
    known = upstream.defaults | {key: off for key, (off, _) in upstream.lacking.items()}
    for key in (key for key in known if not key.startswith("custom_envs") or ".SimpleSokoban." in key):
        with contextlib.suppress(InputError):
            run = run_of(base, {key: other(base.get(key, known[key]))})
            assert run.spec != usual or notes_on(run, key), key
            assert "unknown here" not in notes_on(run, key), key


KEYS = sorted({*ragen.RAGEN.defaults, *rllm.RLLM.defaults})
ODD = [0, -2, 0.5, 10**400, float("nan"), float("inf"), True, "", "x", "${data}", [], [[1], None], {"a": 1}]


@settings(seeded, max_examples=60)
@given(st.sampled_from([RAGEN, RLLM]), st.sampled_from(KEYS), st.integers(0, 1), st.sampled_from(ODD))
def test_any_value_gives_a_run_or_a_message_that_names_the_file(base, key, cut, value):
    key = ".".join(key.split(".")[: -cut or None]) or key
    with contextlib.suppress(InputError):
        run_of(base, {key: value})
        return
    assert refusal(base, {key: value}).startswith("config.yaml: ")


def test_no_secret_reaches_the_manifest_the_notes_or_an_error():
    secrets = {"rllm.sdk.proxy.admin_token": "swordfish", "trainer.wandb_api_key": "swordfish"}
    documents, told = converted([run_of(RLLM, secrets)], None, as_sweep=False)
    assert ("swordfish" in dump_documents(documents) + told, "trainer.wandb_api_key: a secret" in told) == (
        False,
        True,
    )
    for key in secrets:
        message = refusal(RLLM, secrets | {"actor_rollout_ref.model.path": f"org/${{{key}}}"})
        assert (f"refers to the secret {key}" in message, "swordfish" in message) == (True, False)


def test_a_broken_reference_under_a_key_without_effect_is_not_resolved():
    key = f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"
    assert notes_on(run_of(RLLM, {key: "${gone}", f"{ACTOR}.kl_loss_coef": "${oc.env:KL}"}), key)


def test_defaults_that_are_written_out_are_named():
    def assumed(changes):
        return [key for note in run_of(RLLM, changes).notes for key in note.keys if "weight_decay" in key]

    assert (assumed({}), assumed({f"{OPTIM}.weight_decay": 0.01})) == ([f"{OPTIM}.weight_decay=0.01"], [])


def test_set_reaches_keys_that_the_file_lacks_and_fields():
    fields = {f"{OPTIM}.lr": 0.1, "algorithm.norm_adv_by_std_in_grpo": False, "algorithm.generations": 3}
    spec = run_of(RLLM, {f"{ROLLOUT}.n": 1}, fields=fields | {"model.name": "org/m-70B"}).spec
    assert (spec.training.learning_rate, spec.episodes.advantages.method) == (0.1, "Mean")
    assert (spec.algorithm.generations, spec.storage.size) == (3, "3850Gi")


def test_set_reaches_an_item_of_a_list():
    spec = run_of(RAGEN, fields={"es_manager.train.env_configs.tags.0": "rubikscube"}).spec
    assert spec.environment.mix[0].name == "rubiks_cube"


def test_an_override_that_is_pasted_into_the_file_is_refused():
    with pytest.raises(InputError, match=r"trainer\.save_freq: a name with dots is no path"):
        recipes.from_text(text_of(RLLM) + "trainer.save_freq: 5")


def test_files_that_defaults_names_are_read_from_beside_the_config(tmp_path):
    envs = {"custom_envs.SimpleSokoban.env_config.num_boxes": 2, "custom_envs.Shop.env_type": "${gone}"}
    (tmp_path / "envs.yaml").write_text(text_of(envs))
    (tmp_path / "base.yaml").write_text(text_of(RAGEN | {"defaults": ["ppo_trainer", "envs", "top"]}))
    top = tmp_path / "top.yaml"
    top.write_text("defaults: [base]\nes_manager: {train: {group_size: 4}}")
    run = import_file(top)
    assert (run.spec.environment.mix[0].boxes, run.spec.batch_size) == (2, 32)
    assert notes_on(run, "custom_envs.Shop") == "no group plays it"
    top.write_text("defaults: [_self_, base]\nes_manager: {train: {group_size: 4}}")
    assert import_file(top).spec.batch_size == 128
    top.write_text("defaults: [base, mine]")
    with pytest.raises(InputError, match=r"top\.yaml: defaults: mine\.yaml is not beside this file"):
        import_file(top)


def test_a_flag_of_another_kind_of_file_is_refused():
    assert (
        refusal(RAGEN, dataset="a") == "config.yaml: --dataset: does not apply to a RAGEN config. Remove it."
    )
    assert "--steps: does not apply to an rLLM config" in refusal(RLLM, steps=5)
    assert "--trl: does not apply" in refusal(RLLM, trl="0.17")
    assert "--workflow: does not apply to a GRPO recipe" in recipes.refusal(options={"workflow": "a:b"})


def test_a_sweep_gives_each_config_the_spec_that_it_has_alone():
    runs = [
        run_of(RAGEN),
        run_of(RAGEN, {f"{ROLLOUT}.rollout_filter_ratio": 1, "lora.rank": 4}),
        run_of(RLLM),
    ]
    (sweep,), _ = converted(runs, "all", as_sweep=True)
    members = members_of(parse_object(sweep, "sweep"), "sweep")
    assert [member.run.spec for member in members] == [run.spec for run in runs]
