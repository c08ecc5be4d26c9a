"""The baselines, and the untrained retriever, against similarity as an encoder's card describes it."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.retriever.conventions import conventions_of
from grpo_trainer.retriever.model import Retriever
from grpo_trainer.retriever.similarity import Similarity
from retriever.runs import ROWS, train_here
from support.hub_standin import Repo, running_hub
from support.local import grpo, train
from support.runs import EMPLOYERS, retriever_manifest

pytestmark = pytest.mark.slow

PROMPTS, POOLING = "config_sentence_transformers.json", "1_Pooling/config.json"
ASKED = [(row["question"], row["passages"]) for row in ROWS[:12]]


def with_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def described(tiny_encoder, folder, mode):
    files = {
        PROMPTS: {"prompts": {"query": "which ", "document": "in "}},
        POOLING: {f"pooling_mode_{mode}": True},
    }
    return with_files(shutil.copytree(tiny_encoder, folder), files)


def chosen(retriever):
    return [[pick.index for pick in picks] for picks in retriever.retrieve_all(ASKED)]


@pytest.mark.parametrize(
    ("mode", "tokens"), [("mean_tokens", slice(None)), ("cls_token", [0]), ("lasttoken", [-1])]
)
@torch.no_grad()
def test_baselines_are_what_a_user_would_write(tmp_path, tiny_encoder, mode, tokens):
    folder = described(tiny_encoder, tmp_path / "model", mode)
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModel.from_pretrained(folder)

    def cosines(query, passages):
        texts = [f"which {query}", *(f"in {each}" for each in passages)]
        vectors = torch.stack(
            [model(**tokenizer(t, return_tensors="pt"))[0][0, tokens].mean(0) for t in texts]
        )
        return torch.cosine_similarity(vectors[:1], vectors[1:])

    # The run's own cuts, layers, order and positions must not weaken them.
    retrieval = Retrieval(picks=3, max_piece_tokens=2, order="Document", positions={"scheme": "Absolute"})
    similarity = Similarity(EncoderModel(name=str(folder), layers=1), None, retrieval, "cpu", "float32")
    for name, retriever in similarity.retrievers.items():
        for (query, passages), picks in zip(ASKED, retriever.retrieve_all(ASKED), strict=True):
            for done, pick in enumerate(picks):
                added = [each.passage for each in picks[:done] if name == "Repeated"]
                found = cosines(" ".join([query, *added]), passages)
                found[[each.index for each in picks[:done]]] = -1
                best = pytest.approx(found.max().item(), abs=1e-6)
                assert (pick.value, found[pick.index].item()) == (best, best)


@pytest.mark.parametrize("scheme", ["None", "Absolute", "Random", "Relative"])
def test_the_first_pick_of_step_0_is_that_of_similarity_whatever_the_positions(
    tmp_path, tiny_encoder, scheme
):
    model = EncoderModel(name=str(described(tiny_encoder, tmp_path / "model", "mean_tokens")))
    retrieval = Retrieval(picks=1, positions={"scheme": scheme})
    plain = Similarity(model, None, retrieval, "cpu", "float32").retrievers["TopK"]
    assert chosen(Retriever.of(model, retrieval)) == chosen(plain)


@pytest.mark.parametrize(
    ("name", "files", "fields", "expected"),
    [
        ("org/plain", {}, {}, ("Mean", "", "")),
        ("intfloat/multilingual-e5-large", {}, {}, ("Mean", "query: ", "passage: ")),
        ("intfloat/multilingual-e5-large-instruct", {}, {}, ("Mean", "", "")),
        ("copies/E5-Small-v2", {}, {"queryPrefix": ""}, ("Mean", "", "passage: ")),
        (
            "org/bge",
            {POOLING: {"pooling_mode": "cls"}, PROMPTS: {"prompts": {"query": "Q "}}},
            {},
            ("First", "Q ", ""),
        ),
        ("org/odd", {POOLING: {"pooling_mode_max_tokens": True}}, {"pooling": "Last"}, ("Last", "", "")),
        ("org/odd", {POOLING: {"pooling_mode_max_tokens": True}}, {}, "spec.model.pooling: .* max_tokens"),
        ("org/torn", {PROMPTS: "text"}, {}, "is no JSON object"),
    ],
)
def test_prefixes_and_pooling_come_from_the_spec_or_else_the_model(tmp_path, name, files, fields, expected):
    model = EncoderModel.model_validate({"name": name, **fields}).found_in(str(with_files(tmp_path, files)))
    if isinstance(expected, str):
        with pytest.raises(RunFailure, match=expected):
            conventions_of(model, tmp_path)
    else:
        assert tuple(conventions_of(model, tmp_path).to_json().values()) == expected


def test_an_export_keeps_its_prefixes_and_pooling_and_names_no_folder(tmp_path, tiny_encoder):
    model = described(tiny_encoder, tmp_path / "model", "lasttoken")
    train_here(tmp_path / "run", model, training={"maxSteps": 1})
    export = tmp_path / "run/exports/step-000000001"
    kept = Retriever.of(EncoderModel(name=str(export), query_prefix="other", scoring="DotProduct"))
    assert (kept.tokens.conventions.pooling, kept.tokens.conventions.query_prefix) == ("Last", "which ")
    assert str(tmp_path) not in (export / "retriever.json").read_text()
    scored = EncoderModel(name=str(export))
    encoders = [
        Similarity(scored, s, Retrieval(), "cpu", "float32").encoder
        for s in (EncoderModel(name=str(model)), None)
    ]
    assert encoders == [str(model), "an export's passage encoder"]


@pytest.mark.acceptance
def test_an_export_is_held_against_the_encoder_on_the_hub_that_it_was_made_from(tmp_path, tiny_encoder):
    model = described(tiny_encoder, tmp_path / "model", "lasttoken")
    files = {str(f.relative_to(model)): f.read_bytes() for f in model.rglob("*") if f.is_file()}

    def summary(name, **env):
        return json.loads(grpo("eval", name, "-b", "fact_f1", "--path", EMPLOYERS, "--json", env=env).stdout)

    with running_hub() as hub:
        hub.repos["org/encoder"] = Repo(private=False, files=files)
        env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache")}
        export = max(train(tmp_path, retriever_manifest("org/encoder"), env=env).glob("exports/step-*"))
        trained, plain = summary(export, **env), summary(model)
    assert trained["baselineEncoder"] == "org/encoder"
    assert [each["score"] for each in trained["baselines"]] == [each["score"] for each in plain["baselines"]]
    offline = summary(export, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "empty"))
    assert (offline["score"], offline["baselineEncoder"]) == (trained["score"], "an export's passage encoder")
