"""Checks that what the operator's pods run can be loaded in the GPU image. It needs no GPU and no network.

docker run --rm --read-only --tmpfs /tmp:exec IMAGE python /src/images/check_entry_points.py
"""

import ast
import importlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

from grpo_api import API_VERSION
from grpo_api.validation import parse_run
from grpo_operator.resources import pods, runtime, vllm

ENTRY_POINTS = (
    "torch.distributed.run",
    "grpo_trainer.__main__",
    "grpo_trainer.preflight.__main__",
    "grpo_trainer.benchmarks.__main__",
    "grpo_trainer.publishing.__main__",
    "grpo_trainer.tidy",
    "grpo_trainer.engines.serve",
    "grpo_trainer.engines.pool_server",
    "grpo_trainer.engines.vllm_worker",
    "grpo_cli.main",
)
# These run under the Python of `verifiers`, or in a sandbox's session.
_ELSEWHERE = ("workflows/task_sets/worker/", "environments/reasoning/in_session.py")
# Users add the first to an image of their own. The second is tried only on Python 3.14.
_OPTIONAL = ("from bitsandbytes", "from compression ")


def every_import() -> None:
    """Runs each import statement of the trainer, also those in functions, which only a GPU's run reaches."""
    package = Path(importlib.import_module("grpo_trainer").__path__[0])
    statements = {"import liger_kernel.transformers", "import deepspeed"}
    for file in package.rglob("*.py"):
        if not (name := file.relative_to(package).as_posix()).startswith(_ELSEWHERE):
            statements.add("import grpo_trainer." + name.removesuffix(".py").replace("/", "."))
            nodes = ast.walk(ast.parse(file.read_text()))
            statements |= {ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)}
    failures = []
    for statement in sorted(each for each in statements if not each.startswith(_OPTIONAL)):
        try:
            exec(statement, {})
        except Exception as error:
            failures.append(f"{statement}: {error!r}")
    sys.exit("\n".join(failures) or 0)


def vllm_kernels() -> None:
    """vLLM's compiled parts must find all that they need in the image, but for the node's driver."""
    import torch

    assert torch.version.cuda, f"torch {torch.__version__} is no CUDA build"
    site = Path(torch.__file__).parents[1]
    folders = [site / "torch/lib", *site.glob("nvidia/*/lib")]
    env = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, folders))}
    libraries = [
        *site.glob("vllm/_*C*.so"),
        *site.glob("vllm/cumem*.so"),
        *site.glob("vllm/vllm_flash_attn/*.so"),
    ]
    libraries += site.glob("flash_attn_2_cuda*.so")
    assert libraries
    for library in libraries:
        done = subprocess.run(["ldd", "-r", library], env=env, capture_output=True, text=True, check=True)
        lacking = re.findall(r"(\S+) => not found|undefined symbol: (\S+)", done.stdout + done.stderr)
        # Python itself has its C API.
        unexplained = [n for n in map("".join, lacking) if not re.match(r"libcuda\.so|cu[A-Z]|_?Py", n)]
        assert not unexplained, f"{library} lacks {unexplained[:10]}"


def vllm_server() -> None:
    """vLLM must take the command of a GPU run's sidecar, and its GPU worker our extension."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # with no device it cannot work out its defaults
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu_worker import Worker

    spec = {"model": {"name": "a/b"}, "dataset": {"path": "a"}, "rewards": [{"name": "accuracy"}]}
    spec |= {"workers": {"gpus": 1}, "rollout": {"gpus": 4, "tensorParallel": 2, "overlap": True}}
    run = parse_run(
        {"apiVersion": API_VERSION, "kind": "GRPORun", "metadata": {"name": "a"}, "spec": spec}, ""
    )
    command = [re.sub(r"\$\(\w+\)", "8000", word) for word in vllm.policy_sidecar(run.spec, "log")]
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    serve.validate(arguments := parser.parse_args(command[command.index("serve") :]))
    extension = resolve_obj_by_qualname(arguments.worker_extension_cls)
    assert not [name for name in vars(extension) if not name.startswith("__") and hasattr(Worker, name)]
    assert hasattr(Worker, "reload_weights")
    importlib.import_module("vllm.model_executor.models.llama")


def main() -> None:
    if os.getuid() == 0 or not os.statvfs("/").f_flag & os.ST_RDONLY:
        sys.exit("Run this as the image's user and with a read-only root, as a pod would.")
    python, this = sys.executable, __file__
    commands = {name: [python, "-c", f"import {name}"] for name in ENTRY_POINTS}
    commands |= {name: [python, this, name] for name in CHECKS}
    commands["the GPU tests"] = [
        python,
        "-m",
        "pytest",
        "--collect-only",
        "-pno:cacheprovider",
        "/src/tests/gpu",
    ]
    env, has_failed = os.environ | pods.IDENTITY | runtime.QUIET, False
    for name, command in commands.items():
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        print(f"{'FAILED' if done.returncode else 'works':8}{name}", flush=True)
        if done.returncode:
            has_failed = True
            print((done.stdout + done.stderr)[-4000:], flush=True)
    sys.exit(has_failed)


CHECKS = {check.__name__: check for check in (every_import, vllm_kernels, vllm_server)}

if __name__ == "__main__":
    CHECKS[sys.argv[1]]() if sys.argv[1:] else main()
