import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from api.spec_cases import CASES, FIXED, FREE, NAMES, OBJECTS
from grpo_api.managed_args import MANAGED_ARGS, MANAGED_SFT_ARGS
from grpo_api.reports import MAX_RESULT_BYTES, Failure, ProgressReport, Result
from grpo_api.run import changed_fixed_fields
from grpo_api.sft_args import SFTArgs
from grpo_api.status import Progress
from grpo_api.trainer_args import TrainerArgs
from grpo_api.validation import InvalidRun, parse_object
from grpo_api.variants import members_of
from support.runs import make_spec, manifest, sft_manifest, sweep_manifest


def refusal(document):
    try:
        parse_object(document, "run.yaml")
    except InvalidRun as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("document", "field", "reason"), [*((manifest(**c), f, r) for c, f, r in CASES), *OBJECTS]
)
def test_spec_is_accepted_or_refused_with_field_and_reason(document, field, reason):
    message = refusal(document)
    if field is None:
        assert message is None
    else:
        assert message.startswith(f"run.yaml: {field}")
        assert reason in message


@pytest.mark.parametrize(("name", "reason"), NAMES)
def test_bad_name_is_refused_with_one_that_works(name, reason):
    message = refusal(manifest(name))
    if reason is None:
        assert message is None
    else:
        assert reason in message
        assert refusal(manifest(message.rsplit("try ", 1)[1])) is None


@pytest.mark.parametrize(
    ("changes", "hint"),
    [
        ({"training": {"learning_rate": 1e-6}}, "did you mean learningRate?"),
        ({"training": {"generations": 8}}, "did you mean spec.algorithm.generations?"),
        ({"rollouts": {}}, "did you mean rollout?"),
        ({"rewards": [{"name": "binarycode"}]}, "did you mean binary_code?"),
        ({"trainerArgs": {"num_generations": 8}}, "set spec.algorithm.generations instead"),
        ({"trainerArgs": {"adam_beta": 0.9}}, "did you mean adam_beta"),
        ({"trainerArgs": {"dataloader_num_workers": 2}}, "has no effect, since a GRPORun orders"),
        ({"model": {"revision": 5.3}}, "put it in quotes"),
        ({"workers": {"nodes": "2"}}, "remove the quotes"),
    ],
)
def test_slip_gets_its_fix(changes, hint):
    assert hint in refusal(manifest(**changes))


@pytest.mark.parametrize(
    ("make", "key", "hint"),
    [
        (manifest, "weight_dekay", "did you mean weight_decay? If so: set spec.training.weightDecay"),
        (sft_manifest, "weight_dekay", "did you mean weight_decay? If so: set spec.training.weightDecay"),
        (manifest, "weightDecay", "spec.training.weightDecay"),
        (manifest, "Learning-Rate", "spec.training.learningRate"),
        (manifest, "num_generatoins", "did you mean num_generations?"),
        (manifest, "temprature", "spec.rollout.temperature"),
        (manifest, "warmup_ratoi", "did you mean spec.training.warmupRatio?"),
        (manifest, "max_prompt_length", "set spec.dataset.maxPromptTokens instead"),
        (manifest, "save_step", "did you mean save_steps? If so: the run saves"),
        (manifest, "entropy_coeff", "did you mean entropy_coef?"),
        (manifest, "lr", "has no such option"),
        (manifest, "zzz", "has no such option"),
        (sft_manifest, "max_lenght", "spec.sequences.maxTokens"),
        (sft_manifest, "packing_stratgy", "did you mean packing_strategy?"),
    ],
)
def test_misspelt_option_of_trl_gets_the_nearest_name(make, key, hint):
    assert hint in refusal(make(trainerArgs={key: 1}))


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (manifest, [*TrainerArgs.model_fields, *MANAGED_ARGS]),
        (sft_manifest, [*SFTArgs.model_fields, *MANAGED_SFT_ARGS]),
    ],
)
def test_every_option_is_found_with_a_letter_doubled(make, names):
    lines = refusal(make(trainerArgs={name[0] + name: 1 for name in names})).splitlines()
    hints = dict(re.search(r"trainerArgs\.\w(\w+): .*did you mean (\S+)\?", line).groups() for line in lines)
    assert hints == {name: name for name in names}


@pytest.mark.parametrize(
    "sweep",
    [
        sweep_manifest(manifest(trainerArgs={"weight_dekay": 0.1})),
        sweep_manifest(manifest(), variants=[{"name": "a", "set": {"trainerArgs.weight_dekay": 0.1}}]),
        sweep_manifest(manifest(), variants=[{"name": "a", "unset": ["trainerArgs.weight_dekay"]}]),
    ],
)
def test_misspelt_option_in_a_sweep_gets_the_nearest_name(sweep):
    with pytest.raises(InvalidRun, match="did you mean weight_decay"):
        members_of(parse_object(sweep, "sweep.yaml"), "sweep.yaml")


def test_refused_secret_is_not_repeated():
    assert "hf_secret" not in refusal(manifest(workers={"env": [{"name": "HF_TOKEN", "value": "hf_secret"}]}))
    assert "hunter2" not in refusal(
        manifest(sandbox={"existingRouter": {"url": "http://me:hunter2@router", "secretName": "a"}})
    )


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.integers(1, 4), st.integers(0, 8), st.integers(1, 16), st.integers(1, 16), st.integers(2, 64))
def test_every_value_suggested_for_an_uneven_batch_works(nodes, gpus, size, passes, generations):
    def refusal_with(generations, passes):
        training = {"perDeviceBatchSize": size, "gradientAccumulationSteps": passes}
        workers, algorithm = {"nodes": nodes, "gpus": gpus}, {"generations": generations}
        return refusal(manifest(workers=workers, training=training, algorithm=algorithm))

    message = refusal_with(generations, passes)
    assert (message is None) == (nodes * max(gpus, 1) * size * passes % generations == 0)
    if message:
        fixes = dict(re.findall(r"(generations|AccumulationSteps) to (\d+(?: or \d+)*)", message))
        assert all(
            refusal_with(generations, int(n)) is None for n in fixes["AccumulationSteps"].split(" or ")
        )
        assert all(
            refusal_with(int(n), passes) is None for n in re.findall(r"\d+", fixes.get("generations", ""))
        )


def test_each_fixed_field_is_seen_to_change():
    assert set(FIXED) == {*make_spec().fixed_fields, "hub.repo"}
    for field, changes in FIXED.items():
        assert f"spec.{field}" in [p.field for p in changed_fixed_fields(make_spec(), make_spec(**changes))]
    assert changed_fixed_fields(make_spec(), make_spec(**FREE)) == []


@pytest.mark.parametrize(
    ("every", "total", "interval"), [(7, 100, 7), ("5%", 400, 20), ("7%", 100, 7), ("1%", 5, 1)]
)
def test_save_interval(every, total, interval):
    assert make_spec(checkpoints={"every": every}).checkpoints.interval(total) == interval


def test_result_fits_a_termination_message_and_keeps_the_end_of_the_error():
    time = "2026-01-01T00:00:00Z"
    progress = Progress(step=3, metrics={f"rewards/{'r' * 100}{n}/mean": 0.5 for n in range(64)})
    failure = Failure(
        reason="Crashed", message="漢" * 2000 + "the cause", is_retryable=True, rank=1, time=time
    )
    data = Result(failure=failure, report=ProgressReport(attempt=1, progress=progress)).encode()
    decoded = Result.model_validate_json(data)
    assert len(data) <= MAX_RESULT_BYTES
    assert decoded.failure.message.endswith("the cause")
    assert decoded.report.progress.step == 3
