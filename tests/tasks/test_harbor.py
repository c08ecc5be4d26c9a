"""A folder of Harbor's tasks as rows."""

import json

import pytest

from grpo_api.pins import changes
from grpo_api.rewards import Reward
from grpo_api.training import Dataset
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.data.cells import BadCell
from grpo_trainer.data.rows import load_rows
from grpo_trainer.data.tasks import File, read_task
from grpo_trainer.runtime.pinning import local_data_pins
from support.runs import make_spec
from tasks.inputs import BROKEN, FIX, write_harbor_task, write_harbor_tasks
from tasks.runs import CHEAT


def rows_in(folder):
    return load_rows(Dataset(path=str(folder)))


def task_in(folder, **reward):
    return read_task(rows_in(folder)[0], Reward(name="end_state", **reward))


def test_tasks_are_found_by_name_at_any_depth_and_lose_their_canary(tmp_path):
    for name in ("b", "a/1f3c", ".cache/c"):
        write_harbor_task(tmp_path / name)
    (tmp_path / "README.md").write_text("Two tasks.")
    rows = rows_in(tmp_path)
    assert [(rows.place(at), rows[at]["prompt"]) for at in range(len(rows))] == [
        (str(tmp_path / "a/1f3c"), "Mend add.sh, as 1f3c asks.\n"),
        (str(tmp_path / "b"), "Mend add.sh, as b asks.\n"),
    ]
    (tmp_path / "empty").mkdir()
    with pytest.raises(RunFailure, match="holds no Harbor task"):
        rows_in(tmp_path / "empty")


def test_a_task_is_read_as_harbor_would_play_it(tmp_path, monkeypatch):
    monkeypatch.setenv("LEVEL", "of the trainer")
    config = 'env = {LEVEL = "${LEVEL:-3}"}\n[verifier]\ntimeout_sec = 9000\nenv = {A = "b"}'
    task = task_in(write_harbor_task(tmp_path, config=config, files={"tests/data/x.bin": b"\xff"}))
    assert (task.image, task.workdir, task.env) == ("tools:1", "/app", {"LEVEL": "3"})
    assert task.files == (File("add.sh", BROKEN.encode()),)
    assert (task.tests.session, task.tests.timeout_seconds, task.tests.env) == ("Both", 3600, {"A": "b"})
    assert File("/tests/data/x.bin", b"\xff") in task.tests.files
    assert task.solution.command == "/solution/solve.sh"
    (tmp_path / "environment/Dockerfile").write_text("FROM tools:1")
    assert (task_in(tmp_path).files, task_in(tmp_path, session="New").tests.session) == ((), "New")


def test_a_verifier_with_an_image_brings_its_own_tests(tmp_path):
    config = '[verifier.environment]\ndocker_image = "checks:1"'
    tests = task_in(write_harbor_task(tmp_path, config=config, files={"tests/test.sh": None})).tests
    assert (tests.session, tests.image, tests.files) == ("New", "checks:1", ())
    for session in ("Same", "Both"):
        with pytest.raises(BadCell, match="need a new session"):
            task_in(tmp_path, session=session)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": None}, "no prebuilt image.* build environment/, push it.* docker_image"),
        ({"config": "gpus = 1\nos = 'Windows'"}, "needs environment.gpus, environment.os = 'Windows'"),
        ({"config": "[agent]\nuser = 'guest'"}, "agent.user other than root"),
        ({"config": "[[steps]]\nname = 'one'"}, "it needs steps"),
        ({"files": {"environment/docker-compose.yaml": ""}}, "docker-compose.yaml"),
        ({"config": "[verifier.environment]", "files": {"tests/Dockerfile": ""}}, "build tests/"),
        ({"config": "[verifier.env]\nKEY = '${HF_TOKEN}'"}, "verifier.env takes KEY from the host"),
        ({"config": "[verifier]\ntimeout_sec = 'long'"}, "task.toml: verifier.timeout_sec: "),
        ({"config": "oops"}, r"task.toml is not valid TOML .*line 6"),
        ({"files": {"task.toml": None}}, "it has no file task.toml"),
        ({"files": {"instruction.md": None}}, "it has no file instruction.md"),
        ({"files": {"tests/test.sh": None}}, "it has no file tests/test.sh"),
        ({"files": {"tests/test.sh": "#!/bin/sh\r\ntrue\r\n"}}, "saved for Windows"),
    ],
)
def test_a_task_that_cannot_be_played_says_why(tmp_path, options, message):
    with pytest.raises(BadCell, match=message):
        task_in(write_harbor_task(tmp_path, **options))


@pytest.mark.parametrize(("target", "message"), [("../../../outside", "leaves the folder"), (".", "loop")])
def test_a_link_out_of_the_folder_or_in_a_circle_is_refused(tmp_path, target, message):
    (tmp_path / "outside").write_text("Not for the model.")
    (write_harbor_task(tmp_path / "tasks/a") / "environment/link").symlink_to(target)
    with pytest.raises(BadCell, match=message):
        task_in(tmp_path / "tasks")


def test_a_changed_test_changes_the_pin(tmp_path):
    spec = make_spec(dataset={"path": str(write_harbor_tasks(tmp_path, "tools:1", 2))})
    before = local_data_pins(spec)[""]
    (tmp_path / "task-1/tests/check.sh").write_text("true")
    assert changes(before, local_data_pins(spec)[""]) == "task-1/tests/check.sh has other contents"


def in_jail(row):
    """Moves a task's absolute paths, which only a pod has, into the folder that the jail starts in."""
    text = json.dumps(row | {"image": None, "workdir": None}).replace("/app/", "")
    for top in ("tests", "logs", "solution"):
        text = text.replace(f"/{top}", f"./{top}")
    return json.loads(text)


@pytest.mark.slow
@pytest.mark.parametrize("is_separate", [False, True])
def test_only_the_fix_earns_the_reward(tmp_path, work, is_separate):
    row = in_jail(rows_in(write_harbor_tasks(tmp_path, "tools:1", 1, is_separate=is_separate))[0])
    cheat = CHEAT.replace("/logs", "logs").replace(" /tests/*", "")
    assert [work(row, *commands).value for commands in ([FIX], [cheat, "sleep 0.3"])] == [1, 0]
