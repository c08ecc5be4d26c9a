import contextlib
import copy

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from grpo_api.errors import InputError
from grpo_api.overrides import assign
from grpo_api.yaml_files import read_documents
from grpo_cli.importing.hydra import leaves
from grpo_cli.importing.kinds import imported
from grpo_cli.importing.source import Options, Source
from importing.recipes import from_text, notes_on, public, value_at

SECRET = "opensesame"
READER = {"feedback.type": "babilong_em", "feedback.api_key": SECRET}


def encoder():
    source = {"pretrained_model_name_or_path": "${model}"}
    return {
        "_target_": "rl.bert_predictor.BertPredictor",
        "bert": {"_target_": "transformers.AutoModel.from_pretrained", **source},
        "tokenizer": {"_target_": "transformers.AutoTokenizer.from_pretrained", **source},
    }


def env(split):
    data = {"_target_": "envs.RetrievalHotPotQA", "path": "data", "split": split, "seed": "${seed}"}
    return {
        "_target_": "envs.qa_env.QAEnv",
        "max_steps": 3,
        "positions_processor": {"_target_": "envs.text_env.RelativePositionProcessor", "step_size": 10},
        "feedback_model": {"_target_": "rl.feedback.GroundTruthFeedback"},
        "dataset": {"_target_": "envs.QADatasetAdapter", "dataset": data},
    }


ACTION = {"_target_": "rl.bert_predictor.EmbedderWithRelativeEncoding", "model": "${algo.pqn.state_embed}"}
OWN = {
    "model": "org/encoder",
    "seed": 1,
    "steps_count": 8,
    "learning_start": 5,
    "envs": {"env": env("train"), "test_env": env("eval")},
    "algo": {
        "pqn": {
            "_target_": "rl.pqn.PQN",
            "state_embed": encoder(),
            "state_embed_target": encoder(),
            "action_embed": ACTION,
            "action_embed_target": "${.action_embed}",
            "hyperparams": {"Lambda": 0.7, "accumulate_grads": 4},
            "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-4},
            "scheduler": {"_target_": "rl.optim.CosineScheduler", "total": "${steps_count}", "warmup": 2},
        }
    },
}


def own(changes=(), **options):
    values = copy.deepcopy(OWN)
    for key, value in dict(changes).items():
        assign(values, key, value)
    return from_text(yaml.safe_dump(values), **options)


def published(changes=(), **options):
    (file,) = public("other/qrag-hotpotqa.yaml")
    return imported(Source.read(file), Options(fields=dict(changes), **options))


def assert_has(run, expected):
    assert {path: value_at(run.spec.to_json(), path) for path in expected} == expected


def test_a_short_config_gets_the_defaults_of_adamw_and_shares_its_batch_among_gpus():
    run = own({"algo.pqn.extra": 1}, gpus=2)
    expected = {
        "retrieval.picks": 3,
        "retrieval.positions": {"scheme": "Relative", "stride": 10},
        "algorithm.lambda": 0.7,
        "algorithm.randomTransitions": 10,
        "training.adamBeta2": 0.999,
        "training.adamEpsilon": 1e-8,
        "training.gradientAccumulationSteps": 2,
        "benchmarks.0.path": "data/hotpot_dev_distractor_v1.json",
    }
    assert_has(run, expected)
    assert "unknown here" in notes_on(run, "algo.pqn.extra")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"algo.pqn.optimizer._target_": "this.Zen"}, "optimizer._target_: this.Zen has no counterpart"),
        ({"envs.env.dataset.dataset._target_": "envs.RetrievalMusique"}, "use envs.RetrievalHotPotQA"),
        (
            {"algo.pqn.state_embed_target.num_hidden_layers": 2},
            "state_embed_target: all encoders start from one",
        ),
        (
            {"algo.pqn.action_embed._target_": "rl.bert_predictor.EmbedderWithAbsoluteEncoding"},
            "does not suit",
        ),
        ({"algo.pqn.hyperparams.Lambda": 2}, r"Lambda \(as spec.algorithm.lambda\): should be less"),
        ({"model": "${oc.env:HOME}"}, "model: the resolver oc.env is not run"),
        ({"model": None}, "refers to model, which is not in the file"),
        ({"algo": None}, "algo.pqn._target_: is missing"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_its_key(changes, message):
    with pytest.raises(InputError, match=message):
        own(changes)


def test_the_published_config_gives_its_values():
    run = published()
    assert run.spec.training.to_json() == {
        "learningRate": 1.5e-5,
        "warmupSteps": 1000,
        "finalRatio": 0.1,
        "adamBeta1": 0.9,
        "adamBeta2": 0.98,
        "adamEpsilon": 1e-6,
        "weightDecay": 5e-4,
        "maxGradNorm": 2,
        "perDeviceBatchSize": 12,
        "gradientAccumulationSteps": 8,
        "maxSteps": 10000,
        "dropout": True,
        "freezePassageEncoder": False,
        "seed": 42,
    }
    expected = {
        "model.name": "intfloat/multilingual-e5-large",
        "model.layers": 24,
        "model.scoring": "DotProduct",
        "dataset.path": "datasets/hotpotqa/hotpot_train_v1.1.json",
        "retrieval.maxPassageTokens": 220,
        "retrieval.maxPieceTokens": 64,
        "retrieval.positions.scheme": "None",
        "feedback": {"source": "Gold", "scale": 1, "penalizeExtraPicks": True, "stopWhenPaid": False},
        "algorithm.randomTransitions": 400,
        "checkpoints.every": 50,
        "benchmarks.0.limit": 300,
    }
    assert_has(run, expected)
    assert "exactly as training does" in notes_on(run, "algo.pqn.hyperparams.max_action_length_in_memory")
    assert not [note for note in run.notes if "unknown" in note.text]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"envs.positions_processor": "absolute"}, {"retrieval.positions": {"scheme": "Absolute"}}),
        ({"envs.positions_processor": "relative"}, {"retrieval.positions.stride": 20}),
        (
            {"envs.positions_processor": "random", "algo.model.predictor.interpolate_factor": 4},
            {"retrieval.positions": {"scheme": "Random", "span": 2000, "interpolation": 4}},
        ),
        (
            {"envs.sort_by_index": True, "algo.pqn.hyperparams.tau": 0.5},
            {"retrieval.order": "Document", "algorithm.tau": 0.5},
        ),
        (
            READER,
            {"reader.url": "http://localhost:10001/v1", "reader.secretName": "reader", "reader.topP": 1},
        ),
        (READER | {"feedback.sampling_params.temperature": 0.5}, {"reader.topP": 0.95}),
        (READER | {"feedback.api_key": "${oc.env:KEY}"}, {"reader.secretName": "reader"}),
        (
            READER | {"feedback.use_api": False},
            {
                "reader.sidecar": {
                    "gpus": 1,
                    "dtype": "bfloat16",
                    "maxModelTokens": 2048,
                    "args": ["--trust-remote-code"],
                }
            },
        ),
    ],
)
def test_its_alternatives_are_selected_through_nested_references(changes, expected):
    run = published(changes)
    assert_has(run, expected)
    assert SECRET not in repr((run.written, run.notes))


VALUES = [
    None,
    "",
    "x",
    "???",
    "${seed}",
    "${envs}",
    "${gone}",
    "${",
    -1,
    0,
    3,
    0.5,
    1e308,
    True,
    [],
    [1],
    {"a": 1},
]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from([key for key, _ in leaves(OWN)]), st.sampled_from(VALUES), max_size=2))
def test_any_change_gives_a_valid_spec_or_an_input_error(changes):
    with contextlib.suppress(InputError):
        own(changes)


@pytest.mark.acceptance
@pytest.mark.parametrize(
    "start", [{}, READER, READER | {"feedback.use_api": False, "envs.positions_processor": "random"}]
)
def test_any_value_for_any_key_of_the_published_config(start):
    (file,) = public("other/qrag-hotpotqa.yaml")
    (values,) = read_documents(file)
    for key, _ in leaves(values):
        for value in (None, "x", -1, [1]):
            with contextlib.suppress(InputError):
                run = imported(Source(file, values), Options(fields=start | {key: value}))
                assert SECRET not in repr((run.written, run.notes))
