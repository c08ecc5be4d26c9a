"""What the operator builds for a RetrieverRun, and what the card and the diagnosis say of it."""

import json

import pytest

from grpo_api.reports import PublishOrder
from grpo_api.status import Status
from grpo_api.validation import parse_run
from grpo_cli.on_cpu import on_cpu
from grpo_operator.resources import jobs, preflight, trainer
from grpo_operator.settings import Settings
from grpo_operator.tasks import Task
from grpo_trainer.health.diagnosis import diagnose
from grpo_trainer.health.history import History
from grpo_trainer.publishing.card import model_card
from support.runs import UID, merged, retriever_manifest

SETTINGS = Settings.from_environment({})
BENCHMARKS = [{"name": name, "path": "dev.json"} for name in ("fact_f1", "answer_em")]
BY_URL = {"model": "org/reader", "url": "http://inside.example/v1", "secretName": "private-name"}


def run_of(**spec):
    document = retriever_manifest(benchmarks=BENCHMARKS, hub={"repo": "a/b"}, **spec)
    return parse_run(merged(document, {"metadata": {"namespace": "team", "uid": UID}}), "test")


def pods_of(run):
    def pod(objects):
        return objects[-1]["spec"]["template"]["spec"]

    tasks = {each["name"]: Task("bench", 0, index) for index, each in enumerate(BENCHMARKS)}
    return {
        "trainer": trainer.pod_template(run, 1, SETTINGS, (), {})["spec"],
        **{part: pod(preflight.job_objects(run, part, "job", SETTINGS, ())) for part in ("hub", "check")},
        **{
            k: pod(jobs.objects(run, Status(), t, "job", SETTINGS, is_on_one_node=False))
            for k, t in tasks.items()
        },
    }


@pytest.mark.parametrize(
    ("source", "asking"), [("Gold", {"answer_em"}), ("Reader", {"answer_em", "trainer"})]
)
def test_only_pods_that_ask_the_reader_get_its_key_or_its_sidecar(source, asking):
    pods = pods_of(run_of(feedback={"source": source}, reader=BY_URL))
    assert {name for name, pod in pods.items() if "private-name" in json.dumps(pod)} == asking | {"check"}
    assert not any("initContainers" in pod for pod in pods.values())
    run = run_of(
        feedback={"source": source},
        reader={"model": "org/reader", "sidecar": {"gpus": 2}},
        workers={"gpus": 1},
    )
    sidecars = {
        name: pod["initContainers"][0] for name, pod in pods_of(run).items() if "initContainers" in pod
    }
    assert (sidecars.keys(), run.spec.total_gpus) == (asking, 3 if source == "Reader" else 1)
    for sidecar in sidecars.values():
        assert {"org/reader", "--host=127.0.0.1", "--tensor-parallel-size=2"} <= set(sidecar["command"])
        assert (sidecar["resources"]["limits"], "DEV_MODE" in json.dumps(sidecar)) == (
            {"nvidia.com/gpu": 2},
            False,
        )


def test_cpu_keeps_the_batch_and_frees_the_reader_of_its_gpus():
    run = run_of(reader={"model": "m", "sidecar": {"gpus": 2}}, workers={"nodes": 2, "gpus": 2})
    moved = on_cpu(run, "test").spec
    assert (moved.step_size, moved.total_gpus, moved.reader_gpus) == (run.spec.step_size, 0, 0)


def test_the_card_shows_how_to_retrieve_and_hides_the_endpoint():
    card = model_card(run_of(reader=BY_URL), PublishOrder(step=2, repo="a/b", revision="v1"), {})
    assert 'Retriever.load("a/b", revision="v1")' in card
    assert not any(word in card for word in ("text-generation", "inside.example", "private-name"))


def test_a_flat_reward_is_found_with_advice_for_a_retriever():
    history = History(run_of(reader=BY_URL).spec, total_steps=200)
    for step in range(1, 201):
        history.add(step, {"reward": 0.1 * (step % 3), "loss": 0.1})
    (finding,) = diagnose(history)
    assert (finding.reason, "retrieval.picks" in finding.message) == ("NotImproving", True)
