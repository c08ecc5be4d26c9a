"""The ways by which a secret could reach a status, an Event, a log or a stored file."""

import gzip
import json

import pytest

from controller.passes import ApiServer, reconcile
from controller.world import World
from grpo_api.errors import InputError, Outage
from grpo_api.reports import PublishOrder
from grpo_api.status import MAX_MESSAGE_CHARS
from grpo_trainer.publishing.card import model_card
from grpo_trainer.runtime.failures import describe
from leaks.careless import TOKEN
from preflight.checking import check, said, troubles
from support.in_process import train_here
from support.local import grpo, status_of, train
from support.runs import ROOT, make_run, tiny_manifest

KEY, JUDGE = "9f8e7d6c5b4a39281706f5e4", "abracadabra"
ENV = [{"name": "OPENAI_API_KEY", "value": KEY}, {"name": "TOKENIZERS_PARALLELISM", "value": "false"}]
REWARDS = [{"name": "custom", "function": "leaks.careless:reward"}]
PATH = {"name": "PYTHONPATH", "value": str(ROOT / "tests")}


def has_secret(text):
    """Half of one counts too."""
    return any(part in text for secret in (KEY, JUDGE, TOKEN) for part in (secret[:10], secret[-10:]))


def leaking_files(folder):
    def text(file):
        data = file.read_bytes()
        return (gzip.decompress(data) if file.suffix == ".gz" else data).decode("latin-1")

    return [str(file) for file in folder.rglob("*") if file.is_file() and has_secret(text(file))]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.mark.parametrize("kind", [RuntimeError, InputError, Outage, MemoryError])
@pytest.mark.parametrize("secret", [KEY, TOKEN])
def test_failure_has_no_secret_wherever_its_text_is_cut(kind, secret):
    filler = " " * (MAX_MESSAGE_CHARS - 14)
    for text in (f"bad {secret}", filler + secret, secret + filler):
        assert not has_secret(describe(kind(text), 0).message)


@pytest.mark.parametrize("filler", [0, 1470, 1485])
def test_end_of_a_containers_log_reaches_neither_the_status_nor_an_event(monkeypatch, filler):
    monkeypatch.delenv("OPENAI_API_KEY")  # the operator has only the spec
    world, events = World(workers={"env": ENV}), []
    world.end(world.start()[0], 139, f"{'-' * 500} {TOKEN} {KEY} Segmentation{'.' * filler}")
    server = ApiServer(world)

    async def record(_, event):
        events.append(event.message)

    async def delete(*_):
        pass

    server.record, server.delete = record, delete
    reconcile(server, {})
    assert "Segmentation" in world.status.last_interruption.message
    assert (any("Segmentation" in event for event in events), has_secret(str(events))) == (True, False)
    assert not has_secret(json.dumps(world.status.to_json()))


def test_preflight_hides_what_a_reward_raises_and_warns_of_a_literal_secret(tmp_path, tiny_model):
    checks = check(tmp_path, tiny_model, rewards=REWARDS, workers={"env": ENV})
    assert "refused *** and None and ***" in said(checks, "rewards")
    assert ("secrets", "Warning", "LiteralSecret") in troubles(checks)
    assert "in spec.workers.env[0].value (OPENAI_API_KEY). " in said(checks, "secrets")
    assert not has_secret(str(checks))


def test_trace_has_no_secret_of_a_workflows_error_or_of_its_messages():
    from grpo_trainer.core.episode import Episode, Trajectory, Turn
    from grpo_trainer.episodes.errors import error_summary
    from grpo_trainer.episodes.traces import row

    example = "postgres://user:password@host"  # the model's own text stays as it is
    step = Turn([{"role": "tool", "content": f"401 for {KEY}"}], [1], False, example, [2], [0.0])
    error = error_summary(RuntimeError(f"{KEY} {TOKEN}"))
    text = json.dumps(row(Episode("t", "w", 0, 0, [Trajectory("solver", [step])], "Error", error=error)))
    assert (has_secret(text), "401 for ***" in text, example in text) == (False, True, True)


def test_card_has_no_secret_of_a_prompt():
    run = make_run(
        workers={"env": ENV}, dataset={"systemPrompt": f"Use {KEY} at https://a.example/?sig={JUDGE}"}
    )
    card = model_card(run, PublishOrder(step=5, repo="org/model", revision="main"), {})
    assert ("Use *** at" in card, has_secret(card)) == (True, False)


@pytest.mark.parametrize(("engine", "servers"), [("Sidecar", {}), ("Pool", {"replicas": 2})])
def test_card_says_nothing_of_the_servers(engine, servers):
    run = make_run(rollout={"engine": engine, engine.lower(): servers | {"args": ["--download-dir=/inside"]}})
    card = model_card(run, PublishOrder(step=5, repo="org/model", revision="main"), {})
    assert (engine in card, "inside" in card) == (True, False)


def test_literal_secret_is_in_no_stored_file_and_the_run_resumes_with_another(tmp_path, tiny_model):
    def attempt(number, key):
        spec = {
            "workers": {"env": [ENV[0] | {"value": key}, ENV[1]]},
            "model": {"chatTemplateArgs": {"api_key": key}},
        }
        train_here(tmp_path, tiny_model, number, **spec, training={"maxSteps": 1})
        (tmp_path / ".run-0.json").unlink()  # the pod's ConfigMap

    attempt(1, KEY)
    marker = tmp_path / "checkpoints/step-000000001/complete.json"
    stored = json.loads(marker.read_text())
    assert stored["spec"]["workers"]["env"] == [ENV[0] | {"value": "***"}, ENV[1]]
    assert leaking_files(tmp_path) == []
    marker.write_text(marker.read_text().replace("***", KEY))  # as release 0.1.0 wrote it
    attempt(2, f"{KEY}-rotated")
    assert json.loads((tmp_path / "attempts.jsonl").read_text().splitlines()[-1])["resumedStep"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        {"rewards": REWARDS},
        pytest.param({"rewards": REWARDS, "preflight": {"enabled": True}}, marks=pytest.mark.acceptance),
        pytest.param(
            {
                "rewards": None,
                "workflow": {"name": "custom", "function": "leaks.careless:workflow"},
                "episodes": {"groups": 1},
            },
            marks=pytest.mark.acceptance,
        ),
    ],
    ids=["reward", "preflight", "workflow"],
)
def test_careless_code_leaves_no_secret_in_a_run_or_in_what_commands_show(
    tmp_path, tiny_model, monkeypatch, spec
):
    monkeypatch.delenv("OPENAI_API_KEY")
    judge = {"name": "JUDGE", "valueFrom": {"secretKeyRef": {"name": "judge", "key": "it"}}}
    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "judge"},
        "stringData": {"it": JUDGE},
    }
    document = tiny_manifest(tiny_model, workers={"env": [*ENV, PATH, judge]}, **spec)
    run_dir = train(tmp_path, document, secret, exits=1)
    assert "refused *** and *** and ***" in json.dumps(status_of(run_dir))
    grpo("report", run_dir, "-o", run_dir / "report.html")
    assert leaking_files(run_dir) == []
    logs = ["logs", run_dir, "-c", "preflight" if "preflight" in spec else "trainer"]
    for arguments in (["status", run_dir, "--json"], logs, ["preflight", tmp_path / "run.yaml"]):
        done = grpo(*arguments)
        assert (bool(done.stdout), has_secret(done.stdout + done.stderr)) == (True, False), arguments
