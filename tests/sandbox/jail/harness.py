"""Tries the jail through a real router, against things that the test made.

This folder stands alone, to run inside a restricted pod too.
Each attempt would be harmless if the jail failed.
"""

import json
import subprocess
import sys
import textwrap
import urllib.request
import uuid

import pytest

TOKEN = uuid.uuid4().hex


class Jail:
    def __init__(self, process, folder, *, has_landlock):
        self.pid = process.pid
        self.folder = folder
        self.has_landlock = has_landlock
        self.address = process.stdout.readline().split()[-1]
        self._url = self.address + "/v1/grade"

    def grade(self, source, *outputs, stdin="", limits=None, **suite):
        suite |= {"tests": [{"input": stdin, "output": output} for output in outputs], "limits": limits or {}}
        body = json.dumps({"suites": [suite], "programs": [{"source": textwrap.dedent(source)}]}).encode()
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self._url, body, headers), timeout=60) as reply:
            [grade] = json.load(reply)["grades"]
        assert "failure" not in grade, grade
        return grade

    def verdict(self, source, output="", **options):
        return self.grade(source, output, **options)["results"][0]["verdict"]

    def expect(self, source, *outputs, **options):
        grade = self.grade(source, *outputs, **options)
        assert {result["verdict"] for result in grade["results"]} == {"Passed"}, grade

    def need_landlock(self):
        if not self.has_landlock:
            pytest.skip("promised only with Landlock")


def attempt(statement):
    imports = "import fcntl, mmap, os, resource, socket\n"
    return imports + f"try:\n    {statement}\n    print('escaped')\nexcept OSError:\n    print('blocked')\n"


def assert_blocked(jail, statement):
    """The same attempt must work outside the jail, or its failure inside would prove nothing."""
    jail.expect(attempt(statement), "blocked")
    free = subprocess.run([sys.executable, "-S", "-c", attempt(statement)], capture_output=True, text=True)
    assert free.stdout == "escaped\n", free.stderr
