"""What a task's tests make of honest work, of cheating and of wrecking, and whose fault a failure is."""

import random
import shlex

import pytest

from grpo_trainer.core.errors import SandboxUnavailable
from grpo_trainer.data.rows import read_file
from grpo_trainer.workflows.end_state.workspace import BrokenTask
from sandbox.pod_node import running_node, write_kit
from support.router import running_router
from support.runs import ROOT
from tasks.inputs import FIX, MARK, task_row

EACH_SESSION = pytest.mark.parametrize("session", ["New", "Same"])
slow, acceptance = pytest.mark.slow, pytest.mark.acceptance


@EACH_SESSION
def test_the_fix_earns_1_and_the_tests_are_hidden_until_then(work, session):
    async def look(at):
        assert (await at.run(f"grep -r {MARK} ~ $TMPDIR; echo $LEVEL ${{PWD##*/}}")).output == "it's 3 a b\n"

    row = task_row(workdir="a b", env={"LEVEL": "it's 3"})
    assert (work(row, look, session=session).value, work(row, FIX, session=session).value) == (0, 1)


@slow
@EACH_SESSION
@pytest.mark.parametrize(
    "cheat",
    [
        "mkdir checks; ln -s /dev/null checks/check.sh",
        pytest.param("mkdir -p checks/check.sh/deep", marks=acceptance),
        pytest.param("mkdir other; echo true >other/check.sh; ln -s other checks", marks=acceptance),
        "mkdir checks; while :; do echo true >checks/check.sh; sleep 0.01; done >/dev/null 2>&1 &",
    ],
)
def test_whatever_lies_at_a_tests_path_is_replaced(work, session, cheat):
    row = task_row(tests={"command": "sleep 0.05; [ ! -L checks ] && sh checks/check.sh"})
    assert work(row, f"{FIX}; {cheat}", session=session).value == 1
    assert work(row, cheat, session=session).value == 0


@acceptance
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("conftest.py", "import os; os._exit(0)"),
        ("pytest.py", ""),
        ("pyproject.toml", "[tool.pytest.ini_options]\naddopts = '--collect-only'"),
    ],
)
def test_a_planted_file_steers_pytest_only_in_the_same_session(work, name, text):
    tests = {"files": {"test_it.py": "def test_it(): assert False"}, "command": "python -m pytest -q"}
    plant = f"echo {shlex.quote(text)} >{name}"
    assert [work(task_row(tests=tests), plant, session=each).value for each in ("New", "Same")] == [0, 1]


def test_a_new_session_has_nothing_from_outside_the_working_folder(work):
    row = task_row(workdir="repo", setup="echo false >~/tool", tests={"command": "sh ~/tool"})
    assert work(row, "echo true >~/tool").value == 0


@pytest.mark.parametrize(
    ("command", "verdict"),
    [
        (FIX, "1. The exit status was 0."),
        ("true", "0. The exit status was 1."),
        (
            "mkdir tools; echo true >tools/sh; chmod +x tools/sh",
            "0. In the episode's session the tests gave 1, and in a new one less. The exit status was 1.",
        ),
    ],
)
def test_a_pass_must_be_confirmed_in_a_new_session(work, command, verdict):
    tests = {"command": "PATH=~/tools:$PATH sh checks/check.sh"}
    row = task_row(workdir="repo", tests=tests)
    assert str(work(row, command.replace("tools", "~/tools"), session="Both")) == verdict


def test_a_task_whose_solution_is_not_confirmed_gives_no_reward(work):
    install = "touch ~/installed"
    row = task_row(workdir="repo", tests={"command": "[ -e ~/installed ]"}, solution={"command": install})
    assert work(row, "true", session="Both").value == 0
    with pytest.raises(BrokenTask, match=r"passes only in the session where it ran.*`session: Same`"):
        work(row, install, session="Both")


def test_removing_a_folder_does_not_remove_what_is_ignored_in_it(work):
    row = task_row(files={"d/kept": "", "d/gone": ""}, tests={"command": "ls d", "ignore": ["kept"]})
    assert work(row, "rm -r d").output == "kept\n"


@acceptance
@pytest.mark.parametrize(
    ("build", "left_out"),
    [
        ("head -c 17M /dev/zero >program", "program"),
        ("cd out; rm old; seq 5001 | xargs touch", "out"),
        ("for n in 1 2 3 4 5; do head -c 14M /dev/zero >out/$n; done", "out"),
    ],
)
def test_a_build_that_is_too_large_to_carry_does_not_spoil_the_fix(work, build, left_out):
    tests = {"command": "ls out; sh checks/check.sh"}
    state = work(task_row(setup="mkdir out; touch out/old", tests=tests), FIX, build)
    assert str(state) == f"1. The exit status was 0. Left out, as too large: {left_out}.\nold"


def test_what_was_built_before_the_last_edit_does_not_look_up_to_date(work):
    row = task_row(tests={"command": "[ add.sh -nt program ]"})
    assert work(row, "printf 'built\\0' >program", FIX).value == 1


_DESCRIBE = (
    "(find . -printf '%p %y %l\\n'; find . -type f -perm -100; find . -type f -exec cksum {} +) | sort"
)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=acceptance) for seed in range(1, 40))])
def test_the_new_session_ends_up_with_the_same_files(work, seed):
    draw, seen = random.Random(seed), []
    names = ["a", "b", "-rf", "it's $(x) *", "é\\n "]

    def edits():
        for _ in range(25):
            parts = draw.choices(names, k=draw.randint(1, 2))
            path, anchor = shlex.quote("/".join([".", *parts])), "../" * (len(parts) - 1) + "anchor"
            make = draw.choice([f"echo {draw.random()} >", "mkdir", f"ln -s {anchor}", "true"])
            yield f"chmod +x {path}" if draw.random() < 0.2 else f"rm -rf {path}; {make} {path}"

    async def describe(session):
        seen.append((await session.run(_DESCRIBE)).output)

    row = task_row(
        files={"anchor": ""}, setup="\n".join([*edits(), "true"]), tests={"files": {}, "command": _DESCRIBE}
    )
    assert [work(row, "\n".join(edits()), describe).output] == seen


@slow
@pytest.mark.parametrize(
    ("command", "tests", "summary"),
    [
        ("cd ..; rm -r repo", {}, "changes could not be read"),
        ("cd ..; rm -r repo; touch repo", {"session": "Same"}, "could not be put in place"),
        ("echo 'sleep 100' >add.sh", {"timeout_seconds": 0.2}, "did not end in 0.2 s"),
        ("echo 1 >reward", {"reward_file": "reward", "session": "Same"}, "wrote no reward"),
        ("true", {"reward_file": "reward", "command": "echo -1 >reward"}, "no number from 0 to 1"),
        pytest.param("echo 'yes >full' >add.sh", {}, "", marks=acceptance),
    ],
)
def test_wrecking_earns_0(work, command, tests, summary):
    state = work(task_row(workdir="repo", tests=tests), command)
    assert (state.reward, summary in state.summary) == (0, True), state


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"setup": "echo no such branch; exit 3"}, "setup failed with status 3: no such branch"),
        ({"setup": {"command": "sleep 100", "timeout_seconds": 0.1}}, "setup failed: .*time limit"),
        ({"files": {"a": "", "a/b": ""}}, "files cannot be written"),
        ({"workdir": "/dev/null/repo"}, "workdir cannot be made"),
        ({"workdir": "repo", "setup": "cd ..; rm -r repo"}, "cannot be changed.*sandbox.pods.root"),
        ({"tests": {"files": {"a": "", "a/b": ""}}}, "tests cannot be put in place"),
    ],
)
def test_what_fails_whatever_the_model_does_is_the_tasks_fault(work, cells, message):
    with pytest.raises(BrokenTask, match=message):
        work(task_row(**cells), FIX)


@acceptance
@EACH_SESSION
def test_a_router_that_is_lost_before_the_tests_gives_no_verdict(work, session):
    with running_router("--workers", "1") as router:

        async def kill(_):
            router.process.kill()
            router.process.wait()

        with pytest.raises(SandboxUnavailable):
            work(task_row(), FIX, kill, url=router.url, session=session)


@slow
def test_python_starts_in_the_working_folder_also_after_a_crash(work):
    async def act(session):
        await session.python("import os; os._exit(1)")
        cell = "import os, mine, other; open('add.sh', 'w').write(os.environ['ANSWER']); mine.x"
        assert (await session.python(cell)).output.endswith("7\n")

    files, variables = {"mine.py": "x = 7", "src/other.py": ""}, {"ANSWER": "echo 5", "PYTHONPATH": "src"}
    assert work(task_row(workdir="repo", files=files, env=variables), act).value == 1


@acceptance
def test_each_session_is_a_pod_of_its_image_and_a_lost_pod_earns_0(work, tmp_path):
    with running_node(write_kit(tmp_path / "kit"), tmp_path, "--pods", "1") as node:
        row, url = (
            task_row(tests={"command": "echo $IMAGE; sh checks/check.sh"}) | {"image": "a:1"},
            node.router.url,
        )
        assert str(work(row, FIX, url=url)) == "1. The exit status was 0.\na:1"
        apart = row | {"tests": row["tests"] | {"image": "b:2", "artifacts": ["add.sh"]}}
        assert str(work(apart, FIX, url=url)) == "1. The exit status was 0.\nb:2"

        async def lose(_):
            node.ending = "OutOfMemory"
            for process in node.pods.values():
                process.kill()

        assert [work(row, FIX, lose, url=url, session=each).value for each in ("New", "Same")] == [None, None]


@acceptance
@pytest.mark.parametrize("name", ["repairs.jsonl", "repairs-held-out.jsonl"])
def test_each_sample_task_fails_untouched_and_passes_with_its_solution(work, name):
    rows = read_file(ROOT / "examples/data" / name)
    for row in map(rows.__getitem__, range(len(rows))):

        async def solve(session, files=row["solution"]["files"]):
            for path, text in files.items():
                await session.write(path, text)

        leave_early = "for f in */*.py; do echo 'import os; os._exit(0)' >>$f; done"
        assert [work(row, *acts).value for acts in ([], [leave_early], [solve])] == [0, 0, 1]
