"""The API server refuses what `grpo validate` refuses."""

import asyncio
import json

import pytest

from api.retired_cases import HARMLESS_CASES, RETIRED_CASES
from api.spec_cases import CASES, FIXED, FREE, NAMES, OBJECTS
from cluster.harness import kubectl
from grpo_api.validation import parse_object
from grpo_api.variants import members_of
from grpo_operator.kinds import KINDS
from grpo_operator.kube_api import ApiError, connect
from grpo_operator.sweeps.plan import run_object
from support.runs import ROOT, manifest, merged, sweep_manifest

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("operator")]


def dry_run(document):
    """The object as the server would store it, or the server's refusal."""

    async def send():
        async with connect() as api:
            query = {"dryRun": "All", "fieldValidation": "Strict"}
            return await api.call("POST", KINDS[document["kind"]].path("default"), query=query, body=document)

    try:
        return asyncio.run(send())
    except ApiError as error:
        return str(error)


@pytest.mark.parametrize(
    ("document", "field", "reason"), [*((manifest(**c), f, r) for c, f, r in CASES), *OBJECTS]
)
def test_spec_is_accepted_or_refused_with_field_and_reason(document, field, reason):
    answer = dry_run(document)
    if field is None:
        assert isinstance(answer, dict), answer
        assert answer["spec"] == parse_object(document, "").spec.to_json()
    else:
        assert field in answer
        assert reason in answer


@pytest.mark.parametrize(("name", "reason"), NAMES)
def test_name(name, reason):
    answer = dry_run(manifest(name))
    assert isinstance(answer, dict) if reason is None else reason in answer


@pytest.mark.parametrize(("document", "key"), RETIRED_CASES)
def test_retired_key_is_refused_on_create(document, key):
    answer = dry_run(document)
    assert f"spec.trainerArgs.{key}: " in answer
    assert "is retired" in answer


@pytest.mark.parametrize("document", HARMLESS_CASES)
def test_retired_key_may_hold_its_default(document):
    assert isinstance(answer := dry_run(document), dict), answer


def test_update_may_keep_a_retired_key_and_may_not_add_one(team):
    def change(arguments, **spec):
        document = manifest("tune-1", storage={"modelCacheClaim": "absent"}, trainerArgs=arguments, **spec)
        return team.kubectl("apply", "-f-", objects=[document], check=False).stderr

    # Only a stored sweep can still make such a run.
    kept = {"optim": "lomo", "accelerator_config": {"split_batches": True}}
    run = manifest(storage={"modelCacheClaim": "absent"}, trainerArgs=kept)
    sweep = parse_object(sweep_manifest(run, grid={"training.seed": [42]}), "")
    made = run_object(sweep, members_of(sweep, "")[0])
    del made["metadata"]["ownerReferences"], made["metadata"]["namespace"], made["metadata"]["labels"]
    team.kubectl("create", "-f-", objects=[made])
    team.kubectl("patch", "grpo/tune-1", "--type=merge", "-p", '{"metadata": {"generateName": null}}')
    assert "retired" not in change(kept, suspend=True)
    assert team.kubectl("get", "grpo/tune-1", "-o=jsonpath={.spec.suspend}").stdout == "true"
    assert "spec.trainerArgs.ignore_data_skip: " in change(kept | {"ignore_data_skip": True})
    assert change({}) == ""
    assert "is retired" in change(kept)


def test_every_example_is_accepted():
    assert "(server dry run)" in kubectl("apply", "--dry-run=server", "-f", ROOT / "examples").stdout


def test_fields_are_fixed_once_training_has_started(team):
    def change(changes, *options):
        # The missing claim keeps the operator from starting pods.
        held = {"storage": {"modelCacheClaim": "absent"}, "trainerArgs": {"generation_kwargs": {"stop": []}}}
        document = manifest("tiny", **merged(held, changes))
        return team.kubectl("apply", "-f-", *options, objects=[document], check=False)

    change({})
    team.until_reason("ClaimNotFound")
    assert change(FIXED["model"], "--dry-run=server").returncode == 0
    started = json.dumps({"status": {"startTime": "2026-01-01T00:00:00Z"}})
    team.kubectl("patch", "grpo/tiny", "--subresource=status", "--type=merge", "-p", started)
    for field, changes in FIXED.items():
        message = change(changes).stderr
        assert f"spec.{field}: " in message
        assert "once training has started" in message
    assert change(FREE).returncode == 0


def test_runs_of_a_sweep_are_fixed_once_one_is_made(team):
    def change(values=(1, {"a": 1}), epochs=1, seed=1, **spec):
        run = manifest(storage={"existingClaim": "absent"}, training={"epochs": epochs})
        variants = [{"set": {"trainerArgs.generation_kwargs": {"x": value}}} for value in values]
        return team.apply(
            sweep_manifest(run, variants=variants, grid={"training.seed": [seed]}, **spec), check=False
        ).stderr

    assert change() == ""
    team.kubectl("wait", "sweep/tune", "--for=condition=Running")
    assert "spec.variants: " in change(values=(1, {"a": 2}))
    assert "spec.grid: " in change(seed=2)
    assert "spec.template: " in change(epochs=2)
    assert change(maxConcurrent=2, suspend=True) == ""
    team.until_phase("Suspended", "tune-1-1")
