import pytest

from grpo_trainer.preflight.inspector import Surroundings, inspect
from preflight.checking import said, troubles
from retriever.runs import ROWS, spec_of, train_here
from support.reader_standin import KEY, completion, running_reader
from support.runs import EMPLOYERS, rows_file

THREE_HOPS = ROWS[0] | {"gold": [0, 1, 2]}


def test_a_sound_run_passes_and_the_estimate_of_a_save_holds(tmp_path, tiny_encoder):
    checks = inspect(
        spec_of(tiny_encoder, benchmarks=[{"name": "fact_f1", "path": str(EMPLOYERS)}]), Surroundings()
    )
    assert {check.name for check in checks} == {"model", "data", "steps", "memory", "disk", "benchmarks"}
    assert troubles(checks) == [("benchmarks", "Warning", "ProblemsInTraining")]  # it is the same file
    train_here(tmp_path, tiny_encoder, training={"maxSteps": 1})
    estimated = float(said(checks, "disk").partition("x (")[2].partition(" MiB")[0]) * 2**20
    assert next(tmp_path.glob("checkpoints/*/learner.pt")).stat().st_size == pytest.approx(estimated, rel=0.1)


@pytest.mark.parametrize(
    ("rows", "changes", "expected"),
    [
        ([], {}, ("data", "Error", "EmptyDataset")),
        ([ROWS[0], {"question": "Who?"}], {}, ("data", "Warning", "BadRows")),
        ([ROWS[0], THREE_HOPS], {}, ("data", "Warning", "OutOfReach")),
        ([THREE_HOPS], {}, ("data", "Error", "NoSignal")),
        (ROWS, {"model": {"layers": 3}}, ("model", "Error", "InvalidSpec")),
        (ROWS, {"retrieval": {"picks": 8}}, ("model", "Error", "ContextTooShort")),
        (
            ROWS,
            {"workers": {"gpus": 1}, "preflight": {"gpuMemory": "1Mi"}},
            ("memory", "Error", "OutOfMemory"),
        ),
        (ROWS, {"storage": {"size": "1Mi"}}, ("disk", "Warning", "VolumeTooSmall")),
        (
            ROWS,
            {"benchmarks": [{"name": "fact_em", "path": "x.json"}]},
            ("benchmarks", "Warning", "DatasetNotFound"),
        ),
        (
            ROWS,
            {"feedback": {"source": "Reader"}, "reader": {"model": "/no/where"}},
            ("reader", "Error", "ModelNotFound"),
        ),
    ],
)
def test_trouble_is_found(tmp_path, tiny_encoder, rows, changes, expected):
    spec = spec_of(tiny_encoder, dataset={"path": rows_file(tmp_path, rows)}, **changes)
    assert troubles(inspect(spec, Surroundings())) == [expected]


@pytest.mark.parametrize(
    ("key", "script", "expected"),
    [
        (KEY, [], []),
        ("wrong", [], [("reader", "Error", "ReaderRefused")]),
        (None, [], [("reader", "Warning", "NotChecked")]),
        (KEY, [(503, "")], [("reader", "Warning", "ReaderAway")]),
        (KEY, [(200, completion("<think>Well", "length"))], [("reader", "Warning", "NoAnswer")]),
    ],
)
def test_the_reader_is_asked_a_question(key, script, expected):
    with running_reader(key=KEY, script=list(script)) as endpoint:
        reader = {"model": "m", "url": endpoint.url, "secretName": "s", "retrySeconds": 0}
        spec = spec_of(feedback={"source": "Reader"}, reader=reader)
        assert troubles(inspect(spec, Surroundings(has_model=False, reader_key=key))) == expected
