"""Reading a row as a task."""

import csv
import json
import random

import pytest

from grpo_api.rewards import Reward
from grpo_trainer.data.cells import BadCell, Row
from grpo_trainer.data.rows import read_file
from grpo_trainer.data.tasks import File, read_task
from tasks.inputs import task_row


def task_of(row, **reward):
    return read_task(Row(row), Reward(name="end_state", **reward))


def test_short_forms_and_overrides():
    files = [{"path": "./a//run", "content": "#!/bin/sh"}, {"path": "/b", "base64": "/wA="}]
    row = {"Files": files, "setup": "make", "checks": "make test", "solution": "42", "image": " a/b:1 "}
    task = task_of(row, column="checks", session="Same", timeoutSeconds=5)
    assert task.files == (File("a/run", b"#!/bin/sh", True), File("/b", b"\xff\0"))
    assert (task.image, task.setup.command, task.solution) == ("a/b:1", "make", None)
    assert (task.tests.command, task.tests.session, task.tests.timeout_seconds) == ("make test", "Same", 5)


@pytest.mark.slow
def test_a_table_gives_the_same_tasks_as_json(tmp_path):
    import pyarrow.parquet

    rows = [task_row(), task_row("a:1", {"only": ["src"]}, files={"b.py": "", "c": "é\n"}, env={"A": "1"})]
    with (tmp_path / "rows.csv").open("w") as file:
        writer = csv.DictWriter(file, list(rows[1]))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows)
    through_arrow = pyarrow.array(rows).to_pylist()
    for found in (read_file(tmp_path / "rows.csv"), through_arrow):
        assert [task_of(found[at]) for at in (0, 1)] == list(map(task_of, rows))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"tests": None}, "tests: it is empty"),
        ({"tests": {"files": {}}}, "tests: it needs a command"),
        ({"tests": '{"command": "a"'}, "tests: it starts as an object, but is not valid JSON"),
        ({"tests": ["assert f(1)"]}, "tests: it must be an object"),
        ({"tests": {"command": "a", "timeout": 3}}, "tests.timeout: there is no such key"),
        ({"tests": {"command": "a", "timeout_seconds": 4000}}, "tests.timeout_seconds: .* 3600"),
        ({"tests": {"command": "a", "allow": ["main.py"]}}, "'main.py', which is not guarded"),
        ({"tests": {"command": "a", "image": "b"}}, "need artifacts"),
        ({"tests": {"command": "a", "clear": ["//"]}}, "tests.clear.0: .* is a whole folder"),
        ({"files": {"../a": ""}}, "files.path: '../a' is no usable path"),
        ({"files": "a.py"}, "files: it must give the text of each path"),
        ({"files": {"a": {"base64": "no base64!"}}}, "files: "),
        ({"files": {str(n): "" for n in range(5001)}}, "more than 5,000 files"),
        ({"setup": "a\0"}, "setup.command: it holds a NUL"),
        ({"env": {"A; b": "1"}}, "env: 'A; b' is no name of a variable"),
        ({"env": {"PATH": "/opt/conda/bin:$PATH"}}, r"env: \$PATH is not filled in"),
        ({"tests": {"command": "a", "only": ["/testbed/src"]}}, "tests: .* from the working folder"),
        ({"image": {"bytes": "", "path": "cat.png"}}, "image: it must name an image"),
    ],
)
def test_a_bad_cell_is_named_with_its_cause(cells, message):
    with pytest.raises(BadCell, match=message):
        task_of(task_row() | cells)


def test_any_row_is_a_task_or_a_bad_cell():
    draw = random.Random(0)
    keys = ["command", "files", "path", "content", "base64", "env", "only", "image", "reward_file", "a", ""]

    def value(depth):
        leaves = [None, True, 1, -1.5, "", "a", "/", "..", "a\nb", "\ud800", "{", '{"', "[]", b"\xff"]
        if not depth or draw.random() < 0.3:
            return draw.choice(leaves)
        inner = [value(depth - 1) for _ in range(draw.randrange(3))]
        return inner if draw.random() < 0.3 else {draw.choice(keys): each for each in inner}

    outcomes = set()
    for _ in range(1000):
        column = draw.choice(["image", "workdir", "env", "files", "setup", "tests", "solution"])
        try:
            outcomes.add(bool(task_of(task_row() | {column: value(3)})))
        except BadCell as error:
            assert str(error).startswith(column)  # noqa: PT017
            outcomes.add(False)
    assert outcomes == {True, False}
