"""Several recipes, as several runs or as one sweep."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_api.errors import InputError
from grpo_api.validation import parse_object
from grpo_api.variants import members_of
from grpo_api.yaml_files import dump_documents, parse_documents
from grpo_cli.importing.command import converted
from importing.recipes import SFT, run_of

seeded = settings(phases=[Phase.generate], derandomize=True, deadline=None, database=None, max_examples=20)
CHANGES = [
    {"learning_rate": 1e-5},
    {"max_steps": 5},
    {"use_peft": True},
    {"use_vllm": False},
    {"report_to": ["wandb"]},
    {"report_to": ["wandb"], "wandb_run_group": "mine"},
    {"push_to_hub": True},
    {"benchmarks": ["gpqa"]},
    {"benchmarks": ["aime24", "gpqa"]},
    {"reward_funcs": ["code", "format"]},
    {"generation_kwargs": {"a.b": 1, "c": None}},
    {"generation_kwargs": {"a.b": 2}},
    {"dataset_name": "rows.csv"},
]


def members(runs, name=None):
    documents, _ = converted(runs, name, as_sweep=True)
    (sweep,) = parse_documents(dump_documents(documents), "")
    return [member.run for member in members_of(parse_object(sweep, ""), "")]


@seeded
@given(st.lists(st.lists(st.sampled_from(CHANGES), max_size=5), min_size=1, max_size=4))
def test_runs_of_a_sweep_equal_the_single_imports(recipes):
    runs = [
        run_of(hub_model_id=f"org/m{n}", **{key: value for each in changes for key, value in each.items()})
        for n, changes in enumerate(recipes)
    ]
    assert [member.spec for member in members(runs)] == [run.spec for run in runs]


@pytest.mark.parametrize("key", ["chat_template_kwargs", "lr_scheduler_kwargs", "generation_kwargs"])
def test_a_variant_keeps_the_nulls_and_dotted_keys_of_a_free_form_map(key):
    runs = [run_of(**{key: value}) for value in ({"a.b": 1, "c": 1}, {"a.b": 2, "c": None})]
    assert [member.spec for member in members(runs)] == [run.spec for run in runs]


def test_variants_are_named_after_their_files_and_hold_only_differences():
    runs = [run_of(file=f"Qwen_v05.{n}0.yaml", seed=n) for n in (1, 2)]
    (sweep,), _ = converted(runs, None, as_sweep=True)
    assert sweep["metadata"]["name"] == "qwen"
    assert sweep["spec"]["variants"] == [{"name": "v05-10"}, {"name": "v05-20", "set": {"training.seed": 2}}]


def test_recipes_that_share_a_branch_get_one_each_in_a_sweep_and_a_note_without():
    runs = [run_of(file=f"{name}.yaml", push_to_hub=True, hub_model_id="org/m") for name in "ab"]
    assert [member.spec.hub.revision for member in members(runs)] == ["main-a", "main-b"]
    assert "one branch" in converted(runs, None, as_sweep=False)[1]


@seeded
@given(st.lists(st.text("aB1._- é", max_size=60), min_size=1, max_size=3), st.sampled_from([None, "n" * 30]))
def test_any_file_names_give_valid_distinct_names(stems, name):
    runs = [run_of(file=f"{stem}.yaml") for stem in stems * 2]
    documents, _ = converted(runs, name, as_sweep=False)
    assert len({parse_object(each, "").metadata.name for each in documents}) == len(runs)
    assert len({member.metadata.name for member in members(runs, name)}) == len(runs)


def test_a_file_named_config_takes_the_models_name():
    (document,), _ = converted([run_of(file="config_demo.yaml")], None, as_sweep=False)
    assert document["metadata"]["name"] == "model-demo"


def test_a_sweep_refuses_an_sft_recipe():
    with pytest.raises(InputError, match=r"sft\.yaml: a sweep holds only GRPO"):
        members([run_of(), run_of(SFT, file="sft.yaml")])
