"""Follows a tutorial as it is written: saves its files, runs its commands in one shell, compares the output.

A block with a `title` is a file, `sh` is commands, and `text` is what the commands before it print. In that,
any number may differ, and a line `...` stands for any lines. A block under an HTML comment is not run.
"""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from support.runs import ROOT

_BLOCK = re.compile(r'^(<!--.*-->\n)?```(\w+)(?: title="(.+)")?\n((?s:.*?))^```$', re.MULTILINE)
_MARK = "@@ next block"
# Where `grpo` and `python` are. The check of the package gives those of an installed wheel.
_BIN = os.environ.get("GRPO_TEST_BIN", str(Path(sys.executable).parent))


def blocks(name):
    found = _BLOCK.findall((ROOT / f"docs/tutorials/{name}.md").read_text())
    return [(language, title, body) for comment, language, title, body in found if not comment]


def _shape(line):
    """Without its numbers, durations, spacing and full stop."""
    return " ".join(re.sub(r"\d+(?:[.,]\d+)*(?:[hms]\d*)*", "0", line).split()).rstrip(".")


def missing_line(shown, printed):
    """The first line that is shown and was not printed there, or None."""
    left, may_skip = [shape for line in printed.splitlines() if (shape := _shape(line))], False
    for line in filter(str.strip, shown.splitlines()):
        if line.strip() == "...":
            may_skip = True
            continue
        if _shape(line) not in (left if may_skip else left[:1]):
            return line
        left, may_skip = left[left.index(_shape(line)) + 1 :], False
    return None if may_skip or not left else f"(the end, before {left[0]!r})"


def follow(name, folder, env, *, first="", seconds=1500):
    """Returns what each block of commands printed. `first` is shell code that goes before them."""
    script, shown = [f"set -eo pipefail\n{first}"], []
    for language, title, body in blocks(name):
        if title:
            script.append(f"printf %s {shlex.quote(body)} > {shlex.quote(title)}")
        elif language == "sh":
            script.append(f"echo '{_MARK}'\n{body}")
            shown.append(None)
        elif language == "text":
            shown[-1] = body
    env = os.environ | env | {"COLUMNS": "110"}
    env["PATH"] = os.pathsep.join([_BIN, env["PATH"]])
    with (log := folder / f"{name}.log").open("w") as file:
        command = ["bash", "-c", "\n".join(script)]
        shell = subprocess.Popen(command, cwd=folder, env=env, stdout=file, stderr=file, process_group=0)
        try:
            shell.wait(seconds)
        finally:
            if shell.returncode != 0:  # it may have left commands in the background
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(shell.pid, signal.SIGTERM)
    assert shell.returncode == 0, log.read_text()
    printed = log.read_text().split(f"{_MARK}\n")[1:]
    for expected, actual in zip(shown, printed, strict=True):
        assert expected is None or missing_line(expected, actual) is None, actual
    return printed
