"""Small tasks as rows and as a Harbor folder. They need a POSIX shell in their image, and no Python."""

import json

SHELL, END_STATE = {"name": "shell"}, {"name": "end_state"}
BROKEN = "echo $(($1 - $2))\n"
FIX = "echo 'echo $(($1 + $2))' >add.sh"
MARK = "hidden-mark"
"""It is in each file of the tests, and nowhere that the model should reach."""
CHECK = f'# {MARK}\ntest "$(sh add.sh 2 3)" = 5\n'

_TEST_SCRIPT = """#!/bin/sh
if sh /tests/check.sh; then echo 1; else echo 0; fi >/logs/verifier/reward.txt
"""


def task_row(image=None, tests=None, **cells):
    """With an image it works in /tmp/repo, which any user can make."""
    return {
        "prompt": "Mend add.sh.",
        **({"image": image, "workdir": "/tmp/repo"} if image else {}),
        "files": {"add.sh": BROKEN},
        "tests": {"files": {"checks/check.sh": CHECK}, "command": "sh checks/check.sh"} | (tests or {}),
        "solution": {"command": FIX},
    } | cells


def task_rows(image=None, count=4, **tests):
    return [task_row(image, tests, prompt=f"Mend add.sh, number {number}.") for number in range(count)]


def write_harbor_task(folder, image="tools:1", *, config="", files=None):
    """`config` goes on in the table `environment`. A file that is given as None is left out."""
    named = f"docker_image = {json.dumps(image)}\n" if image else ""
    usual = {
        "instruction.md": f"<!-- a canary for {folder.name} -->\n\nMend add.sh, as {folder.name} asks.\n",
        "task.toml": f'schema_version = "1.4"\n\n[environment]\n{named}workdir = "/app"\n{config}\n',
        "environment/add.sh": BROKEN,
        "tests/test.sh": _TEST_SCRIPT,
        "tests/check.sh": CHECK,
        "solution/solve.sh": f"#!/bin/sh\n{FIX}\n",
    }
    for name, content in (usual | (files or {})).items():
        if content is not None:
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_harbor_tasks(folder, image, count=4, *, is_separate=False):
    """They need `sandbox.pods.root`. With `is_separate` their tests get only add.sh, in a new session."""
    for number in range(count):
        config = '[verifier]\nenvironment_mode = "separate"' if is_separate else ""
        toml = write_harbor_task(folder / f"task-{number}", image, config=config) / "task.toml"
        if is_separate:
            toml.write_text(f'artifacts = ["/app/add.sh"]\n{toml.read_text()}')
    return folder
