import json
import shutil
from statistics import fmean

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from grpo_api.errors import InputError, Outage
from grpo_cli.main import app
from grpo_trainer.retriever.job import score_step
from grpo_trainer.retriever.model import Retriever
from retriever.runs import ROWS, spec_of, train_here
from support.reader_standin import running_reader
from support.runs import rows_file

# Question marks make all but the gold passages like the question. Even a tiny encoder soon sees through it.
MARKED = [
    row
    | {
        "passages": [
            p.replace(".", " ? ? ?") if n not in row["gold"] else p for n, p in enumerate(row["passages"])
        ]
    }
    for row in ROWS
]


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_encoder):
    folder = tmp_path_factory.mktemp("marked")
    training = {"maxSteps": 20, "perDeviceBatchSize": 48, "gradientAccumulationSteps": 1}
    data = {"path": rows_file(folder, MARKED[:96])}
    train_here(folder, tiny_encoder, dataset=data, training=training, checkpoints={"every": 20})
    return folder, rows_file(folder, MARKED[96:], "held-out.jsonl")


def test_training_raises_fact_f1_on_other_questions(trained, tiny_encoder):
    folder, path = trained
    spec = spec_of(
        tiny_encoder, benchmarks=[{"name": "fact_f1", "path": path}], logging={"tensorboard": True}
    )
    before, after = (score_step(spec, folder, label="fact_f1", step=step, on_gpu=False) for step in (0, 20))
    assert (after.score > 0.9, after.gain_low > 0, after.problem_count) == (True, True, 32)
    picks = lines(folder / "benchmarks/fact_f1/step-000000000/picks.jsonl")
    hits = [len(set(each["chosen"]) & set(row["gold"])) for each, row in zip(picks, MARKED[96:], strict=True)]
    assert before.score == fmean(hits) / 2
    logged = EventAccumulator(str(folder / "tensorboard/fact_f1")).Reload().Scalars("eval/fact_em")
    assert (logged[0].step, logged[0].value) == (0, hits.count(2) / 32)
    assert [(each.name, each.is_beaten) for each in after.baselines] == [("TopK", True), ("Repeated", True)]
    assert [each.score for each in after.baselines] == [each.score for each in before.baselines]
    assert [each.score + each.gain for each in after.baselines] == pytest.approx([after.score] * 2)
    lead = EventAccumulator(str(folder / "tensorboard/fact_f1")).Reload().Scalars("eval/fact_f1_over_top_k")
    assert lead[0].value == pytest.approx(before.baselines[0].gain)


def test_an_export_has_learned_values_of_the_size_of_a_reward(trained):
    retriever = Retriever.load(trained[0] / "exports/step-000000020")
    found = retriever.retrieve_all([(row["question"], row["passages"]) for row in MARKED[96:]])
    assert fmean(picks[-1].value for picks in found) == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize(("top", "reasons"), [(20, []), (0, ["NoBetterThanSimilarity"])])
def test_doctor_says_if_the_best_step_does_not_beat_similarity(tmp_path, trained, tiny_encoder, top, reasons):
    folder, path = shutil.copytree(trained[0], tmp_path / "run"), trained[1]
    shutil.rmtree(folder / "benchmarks", ignore_errors=True)
    if not top:
        Retriever.load(tiny_encoder).save(folder / "exports/step-000000020")
    spec = spec_of(tiny_encoder, benchmarks=[{"name": "fact_f1", "path": path}])
    for step in (0, 20):
        score_step(spec, folder, label="fact_f1", step=step, on_gpu=False)
    found = json.loads(CliRunner().invoke(app, ["doctor", str(folder), "--json"]).stdout)["findings"]
    assert [each["reason"] for each in found if "Similarity" in each["reason"]] == reasons


def test_benchmarks_of_a_step_share_picks_and_answers_and_an_outage_gives_no_score(tmp_path, tiny_encoder):
    model = shutil.copytree(tiny_encoder, tmp_path / "model")
    benchmarks = [
        {"name": name, "path": rows_file(tmp_path, ROWS[:20])}
        for name in ("fact_em", "answer_em", "answer_f1")
    ]
    with running_reader(is_down=True) as endpoint:
        reader = {"model": "m", "url": endpoint.url, "retrySeconds": 0}
        spec = spec_of(model, benchmarks=benchmarks, reader=reader, retrieval={"picks": 4})

        def score(label):
            return score_step(spec, tmp_path, label=label, step=0, on_gpu=False).score

        facts = score("fact_em")
        shutil.rmtree(model)
        with pytest.raises(Outage):
            score("answer_em")
        endpoint.is_down = False
        assert 0 < score("answer_em") == facts < 1
    assert score("answer_f1") == facts
    by_facts, by_answers = (
        json.loads((tmp_path / f"benchmarks/{name}/step-000000000/summary.json").read_text())["baselines"]
        for name in ("fact_em", "answer_em")
    )
    assert by_facts == by_answers


def grpo_eval(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False).stdout


def test_eval_scores_an_export_against_its_start(tmp_path, trained, tiny_encoder):
    folder, path = trained
    grpo_eval(tiny_encoder, "-b", "fact_f1", "--path", path, "--output", tmp_path)
    export = folder / "exports/step-000000020"
    assert ": better" in grpo_eval(export, "-b", "fact_f1", "--path", path, "--baseline", tmp_path)
    with running_reader() as endpoint:
        reader = f"m,url={endpoint.url},maxCompletionTokens=5"
        summary = json.loads(
            grpo_eval(export, "-b", "answer_em,limit=4", "--path", path, "--reader", reader, "--json")
        )
    assert (summary["means"]["answer_em"], endpoint.requests[0]["max_tokens"]) == (
        summary["means"]["fact_em"],
        5,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-b fact_f1 -b math_500 --path a.jsonl", "only one kind"),
        ("-b fact_f1", "--path"),
        ("-b fact_f1 --path a.jsonl --samples 4", "samples: not for a retriever"),
        ("-b answer_f1 --path a.jsonl", "--reader"),
        ("-b fact_f1 --path a.jsonl", "benchmark fact_f1: there is no file"),
    ],
)
def test_eval_explains_bad_input(tiny_encoder, arguments, message):
    with pytest.raises(InputError, match=message):
        grpo_eval(tiny_encoder, *arguments.split())


def test_eval_names_its_own_option_for_a_model_with_code(tmp_path, tiny_encoder):
    model = shutil.copytree(tiny_encoder, tmp_path / "model")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (model / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="needs --trust-remote-code"):
        grpo_eval(model, "-b", "fact_f1", "--path", rows_file(tmp_path, ROWS[:1]))
