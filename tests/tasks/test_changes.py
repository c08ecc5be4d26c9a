"""Listings, the changes between two of them, and reward files."""

import posixpath
import random

import pytest

from grpo_trainer.data.tasks import HiddenTests
from grpo_trainer.workflows.end_state.changes import changes_between
from grpo_trainer.workflows.end_state.chores import ChoreFailed, parents_of
from grpo_trainer.workflows.end_state.listing import Entry, read_listing
from grpo_trainer.workflows.end_state.scope import Scope, container_scope
from grpo_trainer.workflows.end_state.scoring import reward_in

FOLDER, OLD, NEW = Entry("folder"), Entry("file", "1 1"), Entry("file", "2 1")
REPO = Scope("/repo")
SEARCHED = ["/usr/bin", "/root/conda/bin", "/repo/bin", "/new/tools/bin", "/repo", "."]
POD = container_scope("/repo", "/root", SEARCHED, is_pod=True)


def added(after, before=None, scope=REPO, **tests):
    tests = HiddenTests(command="true", files={"checks/expected": ""}, **tests)
    return changes_between(before or {}, after, tests, scope).added


@pytest.mark.parametrize(
    ("tests", "kept"),
    [
        ({}, "a.py src src/b.py"),
        ({"allow": ["conftest.py"]}, "a.py src src/b.py src/conftest.py"),
        ({"ignore": ["b.*"]}, "a.py src"),
        ({"only": ["src/*.py"]}, "src src/b.py"),
        ({"artifacts": ["src"], "only": ["conftest.py"]}, "src src/conftest.py"),
    ],
)
def test_guarded_and_ignored_paths_are_not_carried(tests, kept):
    files = dict.fromkeys(["a.py", "src/b.py", "src/conftest.py", ".git/config", "site-packages/x.pth"], NEW)
    assert list(added(files | {"src": FOLDER, "same": OLD}, {"same": OLD}, **tests)) == kept.split()


@pytest.mark.parametrize(
    ("target", "written"),
    [
        ("../a", "../a"),
        ("/repo/d/../a", "../a"),
        ("/etc/passwd", None),
        ("../../repo2/a", None),
        ("../missing", None),
        ("../checks/expected", None),
        ("../checks", None),
        ("..", None),
    ],
)
def test_a_link_is_carried_only_to_the_episodes_own_files(target, written):
    after = {"a": NEW, "d": FOLDER, "checks": FOLDER, "checks/expected": NEW, "d/l": Entry("link", target)}
    assert added(after).get("d/l") == (written and Entry("link", written))


@pytest.mark.parametrize("line", [rb"\1  ./a\\r\rb  c", b"1  ./a\\r\rb  c"], ids=["GNU", "BusyBox"])
def test_name_is_read_whether_or_not_md5sum_escapes_it(line):
    assert list(read_listing(b"\0".join([b"", b"", line, b"end"]), ["."])) == ["a\\r\rb  c"]


def test_no_listing_leads_out_of_the_folder_or_through_a_link():
    draw, read = random.Random(0), 0
    names = [b"a", b"a", b"b", b"b", b"c d", b"..", b".", b"", b"\xff", b"\n", b"\0"]

    def path():
        return draw.choice([b"./"] * 9 + [b"/"]) + b"/".join(draw.choices(names, k=draw.randint(1, 3)))

    for _ in range(5000):
        data = b"\0".join([path(), path(), b"1  " + path(), path(), path(), b"end"])
        try:
            listing = read_listing(data[: draw.choice([None, None, -1, 9])], ["."])
        except ChoreFailed:
            continue
        read += 1
        for each in listing:
            assert not {"", ".", ".."} & set(each.split("/"))
            assert all(listing.get(parent, FOLDER) == FOLDER for parent in parents_of(each))
    assert read > 50


@pytest.mark.parametrize(
    ("content", "value"),
    [(b"1\n", 1), (b" .25", 0.25), (b'{"reward": 0.5, "speed": 9}', 0.5), (b'{"passed": true}', 1)],
)
def test_a_reward_file_holds_a_number_or_an_object(content, value):
    assert reward_in(content) == value


def test_no_reward_file_gives_a_value_outside_0_to_1():
    draw = random.Random(0)
    pieces = [
        b'{"reward":',
        b'{"a":',
        b',"b":',
        b"}",
        b"[",
        b"-",
        b"1",
        b"0",
        b".5",
        b"e999",
        b"NaN",
        b"\xff",
    ]
    values = set()
    for _ in range(5000):
        try:
            values.add(reward_in(b"".join(draw.choices(pieces, k=draw.randrange(6)))))
        except ValueError:
            continue
    assert (min(values), max(values), all(0 <= each <= 1 for each in values)) == (0, 1, True)


@pytest.mark.parametrize(
    ("path", "is_carried"),
    [
        ("src/_pytest/unittest.py", True),
        ("src/_pytest/new.py", True),
        ("_pytest/main.py", False),
        ("src/unittest.py", False),
        ("model.pth", True),
        ("env/lib/python3.12/site-packages/pluggy/_hooks.py", False),
    ],
)
def test_only_what_could_steer_the_runner_is_guarded(path, is_carried):
    before = {"src": FOLDER, "src/_pytest": FOLDER, "src/_pytest/unittest.py": OLD}
    assert (path in added(before | {path: NEW}, before)) == is_carried


@pytest.mark.parametrize("pattern", ["src/**/*.py", "**/src/*.py", "**/*.py"])
def test_two_stars_stand_for_any_number_of_folders(pattern):
    files = dict.fromkeys(["src/a.py", "src/b/c.py", "src/d.md"], NEW)
    assert list(added(files, only=[pattern])) == ["src/a.py", "src/b/c.py"]


def test_programs_of_a_virtual_environment_that_the_task_began_with_are_not_carried():
    before = {"e[1]": FOLDER, "e[1]/pyvenv.cfg": OLD}
    assert list(added(before | {"e[1]/bin/python": NEW, "bin/python": NEW}, before)) == ["bin/python"]


@pytest.mark.parametrize(
    ("path", "is_carried"),
    [
        *((path, True) for path in ("a", ".env", "/tmp/out", "/root/notes", "/var/www/a", "/usr2/a")),
        *((path, False) for path in ("/bin/sh", "/usr/local/bin/cat", "/etc/ld.so.preload", "/root/.bashrc")),
        *((path, False) for path in ("/root/conda/lib/a.so", "bin/sh", "/repo/bin/sh", "/conftest.py")),
    ],
)
def test_of_a_whole_pod_all_is_carried_but_its_tool_chain(path, is_carried):
    assert (path in added({path: NEW}, scope=POD)) == is_carried


def test_working_folder_within_the_system_is_carried():
    scope = container_scope("/usr/local", "/root", ["/usr/local/bin"], is_pod=True)
    assert list(added(dict.fromkeys(["src/a", "bin/sh", "lib/a", "/usr/a"], NEW), scope=scope)) == ["src/a"]


def test_no_link_stands_in_for_the_tool_chain_or_leads_into_it():
    links = {"/new": "/repo/d", "/other": "/repo/d", "tests": "/proc/self/root/repo/checks/expected"}
    after = {"d": FOLDER, links["tests"]: NEW} | {path: Entry("link", to) for path, to in links.items()}
    assert list(added(after, scope=POD)) == ["/other", "d"]


def test_no_forged_listing_of_a_pod_reaches_its_tool_chain():
    draw, carried = random.Random(0), 0
    for _ in range(3000):
        path = "/".join(draw.choices(["", "", ".", "..", "usr", "repo", "bin", "a"], k=draw.randint(1, 4)))
        try:
            listing = read_listing(f"\0\0 1  {path}\0end".encode(), POD.starts)
        except ChoreFailed:
            continue
        for each in added(listing, scope=POD):
            carried += 1
            real = posixpath.normpath("/" + posixpath.join("/repo", each).lstrip("/"))
            assert not f"{real}/".startswith(("/usr/", "/bin/", "/repo/bin/")), path
    assert carried > 100
