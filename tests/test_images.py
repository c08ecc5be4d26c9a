"""What the recipe of the GPU image installs. Building it takes hours, so only its text is checked."""

import re

from support.runs import ROOT


def test_gpu_image_installs_flashinfers_prebuilt_kernels():
    recipe = (ROOT / "images/trainer-gpu.Dockerfile").read_text().replace("\\\n", " ")
    commands = " ".join(re.findall(r"^RUN (.*)", recipe, re.MULTILINE))
    installed = set(re.findall(r"\bflashinfer install-([\w-]+)-wheel\b", commands))
    assert installed == {"cubin", "jit-cache"}
