"""An import writes no retired key of trainerArgs."""

import pytest

from api.retired_cases import VALUES
from grpo_api.trainer_args import TrainerArgs
from grpo_cli.importing.notes import Topic
from importing.recipes import notes_on, refusal, run_of


@pytest.mark.parametrize("key", sorted(VALUES.keys() & TrainerArgs.model_fields))
def test_retired_key_is_left_out_and_reported(key):
    run = run_of(**{key: VALUES[key][0]})
    assert key not in run.written.get("trainerArgs", {})
    assert [note.topic for note in run.notes if key in note.keys] == [Topic.DIFFERS]
    assert "retired" in notes_on(run, key)


def test_default_of_a_retired_key_is_left_out_as_having_no_effect():
    run = run_of(skip_memory_metrics=True)
    assert run.written == run_of().written
    assert [note.topic for note in run.notes if "skip_memory_metrics" in note.keys] == [Topic.NO_EFFECT]


def test_retired_optimiser_takes_its_arguments_along_and_a_kept_one_stays():
    assert run_of(optim="galore_adamw", optim_args="rank=4").written == run_of().written
    assert run_of(optim="sgd", optim_args="momentum=0.9").spec.trainer_args.optim_args == "momentum=0.9"


def test_older_name_of_a_retired_key_is_reported_too():
    assert "retired" in notes_on(run_of(use_transformers_paged=True), "use_transformers_paged")


def test_retired_key_that_is_asked_for_is_refused():
    message = refusal(options={"fields": {"trainerArgs.ignore_data_skip": True}})
    assert "--set trainerArgs.ignore_data_skip: is retired" in message
