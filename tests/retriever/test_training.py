import json
import os
import signal
from collections import Counter, defaultdict

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModel, BertModel

from grpo_api.errors import InputError
from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.retriever.encoder import batches_by_length
from grpo_trainer.retriever.model import Retriever
from retriever.runs import AS_PUBLISHED, ROWS, spec_of, train_here
from support.local import distance, metrics_of
from support.plain_pqn import PlainPQN
from support.runs import rows_file

pytestmark = pytest.mark.slow

# Episodes have 2 to 4 picks, so they cross the ends of micro-batches and of steps.
UNEVEN = {
    "retrieval": {"picks": 4, "maxPieceTokens": 7, "maxPassageTokens": 7},
    "feedback": {"penalizeExtraPicks": True},
    "algorithm": {"streams": 2, "topK": 3, "tau": 0.3, "randomTransitions": 12},
    "training": {"warmupSteps": 1, "perDeviceBatchSize": 6, "maxGradNorm": 0.2},
}


def on_each_pass(hook):
    """`hook` gets the encoder and its batch of token ids."""

    def watch(module, arguments, options, _):
        if isinstance(module, BertModel):
            hook(module, options["input_ids"])

    return torch.nn.modules.module.register_module_forward_hook(watch, with_kwargs=True)


@pytest.mark.parametrize(
    "changes",
    [
        {"retrieval": UNEVEN["retrieval"] | {"order": "Document", "positions": {"scheme": "Absolute"}}},
        {"feedback": {"stopWhenPaid": False}, "algorithm": {"randomTransitions": 0, "lambda": 0.8}},
    ],
)
def test_training_equals_a_plain_loop(tmp_path, tiny_encoder, changes):
    rows = [
        *ROWS[:5],
        {"question": "Ada?", "passages": ["Osaka.", "Ada works at Ember.", "Riga?"], "gold": [1]},
    ]
    settings = UNEVEN | AS_PUBLISHED | changes | {"dataset": {"path": rows_file(tmp_path, rows)}}
    settings["training"] = UNEVEN["training"] | {"dropout": False, "adamEpsilon": 1e-3}
    trained = train_here(tmp_path / "run", tiny_encoder, **settings)
    questions = [(row["question"], row["passages"], set(row["gold"])) for row in rows]
    plain = PlainPQN(spec_of(tiny_encoder, **settings), questions)
    start = {name: value.clone() for name, value in plain.online.state_dict().items()}
    losses = [plain.step() for _ in range(4)]
    assert [row["loss"] for row in metrics_of(tmp_path / "run")] == pytest.approx(losses, rel=1e-4)
    assert distance(trained, start) > 1e-3
    assert distance(trained, plain.online.state_dict()) < 1e-6


def test_no_text_is_encoded_twice_under_the_same_weights_but_for_its_gradient(tmp_path, tiny_encoder):
    seen = Counter()

    def note(encoder, batch):
        if not torch.is_grad_enabled():
            assert not encoder.training
            seen.update((id(encoder), tuple(filter(None, ids))) for ids in batch.tolist())

    with on_each_pass(note):
        train_here(
            tmp_path,
            tiny_encoder,
            retrieval={"picks": 3},
            training={"maxSteps": 1, "perDeviceBatchSize": 48},
            **AS_PUBLISHED,
        )
    assert (len({encoder for encoder, _ in seen}), set(seen.values())) == (4, {1})


def test_a_frozen_passage_encoder_keeps_its_weights_and_reads_each_passage_once(tmp_path, tiny_encoder):
    seen = defaultdict(Counter)
    with on_each_pass(
        lambda encoder, batch: seen[encoder].update(tuple(filter(None, i)) for i in batch.tolist())
    ):
        trained = train_here(tmp_path, tiny_encoder, training={"freezePassageEncoder": True})
    assert sorted(max(counts.values()) == 1 for counts in seen.values()) == [False, False, True]
    start = AutoModel.from_pretrained(tiny_encoder).state_dict()
    moved = {k.partition(".")[0] for k, v in trained.items() if not v.equal(start[k.partition(".")[2]])}
    assert moved == {"state"}


def test_batches_hold_texts_of_like_length():
    texts = [(n,) * length for n, length in enumerate([3, 9, 40, 10, 9, 2, 8])]
    lengths = [list(map(len, batch)) for batch in batches_by_length(texts * 2, 30)]
    assert lengths == [[40], [10, 9, 9], [8], [3, 2]]


RANDOM = UNEVEN | {
    "retrieval": {"picks": 4, "positions": {"scheme": "Random"}},
    "logging": {"tensorboard": True},
}


@pytest.fixture(scope="module")
def calm(tmp_path_factory, tiny_encoder):
    folder = tmp_path_factory.mktemp("calm")
    return folder, train_here(folder, tiny_encoder, **RANDOM)


@pytest.mark.parametrize("is_updating", [False, True])
def test_sigterm_loses_no_step_and_resumes_to_the_same_weights(tmp_path, tiny_encoder, calm, is_updating):
    def interrupt(*_):
        if len(metrics_of(tmp_path)) == 3 - is_updating and torch.is_grad_enabled() == is_updating:
            os.kill(os.getpid(), signal.SIGTERM)

    with on_each_pass(interrupt), pytest.raises(Terminated, match="after step 3"):
        train_here(tmp_path, tiny_encoder, **RANDOM)
    assert distance(train_here(tmp_path, tiny_encoder, attempt=2, **RANDOM), calm[1]) == 0
    assert [row["attempt"] for row in metrics_of(tmp_path)] == [1, 1, 1, 2]


def test_a_crash_resumes_from_the_last_checkpoint_to_the_same_weights(tmp_path, tiny_encoder, calm):
    def crash(*_):
        if len(metrics_of(tmp_path)) == 3:
            raise ZeroDivisionError

    with on_each_pass(crash), pytest.raises(ZeroDivisionError):
        train_here(tmp_path, tiny_encoder, **RANDOM)
    assert distance(train_here(tmp_path, tiny_encoder, attempt=2, **RANDOM), calm[1]) == 0
    rows = metrics_of(tmp_path)
    assert [row["attempt"] for row in rows] == [1, 1, 2, 2]
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/loss")
    assert [(each.step, each.value) for each in logged] == [
        (row["step"], pytest.approx(row["loss"])) for row in rows
    ]


def test_a_run_goes_on_from_the_checkpoint_or_the_export_of_another(tmp_path, tiny_encoder, calm):
    slow = UNEVEN["training"] | {"learningRate": 1e-9, "maxSteps": 5}
    resumed = train_here(tmp_path / "a", tiny_encoder, training=slow, resumeFrom={"folder": str(calm[0])})
    assert [row["step"] for row in metrics_of(tmp_path / "a")] == [5]
    anew = train_here(tmp_path / "b", calm[0] / "exports/step-000000004", training=slow)
    assert max(distance(resumed, calm[1]), distance(anew, calm[1])) < 1e-6


def test_weights_that_are_not_finite_end_the_run_and_are_not_saved(tmp_path, tiny_encoder):
    def poison(encoder, _):
        if torch.is_grad_enabled() and len(metrics_of(tmp_path)) == 1:
            encoder.embeddings.LayerNorm.bias.data.fill_(torch.nan)

    with on_each_pass(poison), pytest.raises(RunFailure) as caught:
        train_here(tmp_path, tiny_encoder)
    assert (caught.value.reason, list(tmp_path.glob("*/step-*"))) == ("Diverged", [])


def test_the_export_retrieves_as_plain_transformers_would(tmp_path, tiny_encoder):
    settings = {"retrieval": {"picks": 3, "positions": {"scheme": "Absolute"}}}
    train_here(tmp_path, tiny_encoder, model={"layers": 1, "scoring": "DotProduct"}, **settings)
    export, row = tmp_path / "exports/step-000000004", ROWS[0]
    retriever = Retriever.load(export)
    picks = retriever.retrieve(row["question"], row["passages"])
    plain = PlainPQN(spec_of(export, **settings), [])
    plain.online["action"] = AutoModel.from_pretrained(export, variant="action")
    assert (len(picks), len(plain.online["action"].encoder.layer)) == (3, 1)
    assert plain.tokenizer.padding_side == "right"
    for done, pick in enumerate(picks):
        chosen = [earlier.index for earlier in picks[:done]]
        q = (
            plain.heads(plain.online, (row["question"], row["passages"], None), chosen, range(6))
            .sum(1)
            .detach()
        )
        q[chosen] = -torch.inf
        assert (pick.index, pick.value) == (q.argmax(), pytest.approx(q.max().item(), rel=1e-4))
    assert retriever.retrieve(row["question"], row["passages"], min_value=picks[0].value) == []
    assert [len(each) for each in retriever.retrieve_all([("Who?", []), ("\0", ["[SEP]"])])] == [0, 1]
    with pytest.raises(InputError, match="Give a list"):
        retriever.retrieve("Who?", "One passage.")


def test_wandb_gets_the_metrics(tmp_path, tiny_encoder, wandb_here):
    train_here(tmp_path, tiny_encoder, logging={"wandb": {"project": "p"}}, training={"maxSteps": 1})
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"train/transitions_per_second" in file.read_bytes()
    assert json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[0])["rewards"].keys() == {"gold"}
