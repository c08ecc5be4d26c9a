"""What the recipes of the images say. Building the GPU image takes too long, so only text is checked here."""

import ast
import re
import runpy

from controller.every_pod import containers, templates
from support.runs import ROOT, make_run


def test_gpu_image_installs_flashinfers_prebuilt_kernels():
    recipe = (ROOT / "images/trainer-gpu.Dockerfile").read_text().replace("\\\n", " ")
    commands = " ".join(re.findall(r"^RUN (.*)", recipe, re.MULTILINE))
    installed = set(re.findall(r"\bflashinfer install-([\w-]+)-wheel\b", commands))
    assert installed == {"cubin", "jit-cache"}
    assert dict(re.findall(r"^ARG (FLASH_ATTN|FLASHINFER_KERNELS)=(.*)", recipe, re.MULTILINE)) == {
        "FLASH_ATTN": "1",
        "FLASHINFER_KERNELS": "1",
    }


def imported_tests(file):
    """The files below tests/ that a file imports."""
    names = []
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            names += [node.module, *(f"{node.module}.{each.name}" for each in node.names)]
        elif isinstance(node, ast.Import):
            names += [each.name for each in node.names]
    return {path for name in names if (path := ROOT / "tests" / f"{name.replace('.', '/')}.py").exists()}


def test_images_hold_all_that_the_gpu_tests_import():
    patterns = re.findall(r"^!(tests/.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    held = {file for pattern in patterns for file in ROOT.glob(pattern)}
    needed, new = set(), {ROOT / "tests/conftest.py", *ROOT.glob("tests/gpu/*.py")}
    while new:
        needed |= new
        new = set().union(*map(imported_tests, new)) - needed
    assert needed - held == set(), "add these to .dockerignore"


def test_check_of_the_image_covers_each_module_that_pods_start():
    checked = runpy.run_path(ROOT / "images/check_entry_points.py")["ENTRY_POINTS"]
    shared = {
        "workers": {"gpus": 1},
        "hub": {"repo": "a/b", "secretName": "hf"},
        "benchmarks": [{"name": "math_500"}],
    }
    rollouts = [{"gpus": 1}, {"engine": "Pool", "pool": {"replicas": 1, "gpus": 1}}]
    pods = [pod for rollout in rollouts for pod in templates(make_run(rollout=rollout, **shared)).values()]
    commands = " ".join(word for pod in pods for each in containers(pod) for word in each["command"])
    started = set(re.findall(r" (?:-m|--module) (\S+)", commands))
    assert len(started) > 6
    assert started <= {name.removesuffix(".__main__") for name in checked}
