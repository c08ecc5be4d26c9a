"""The memory that a rank needs on a CPU: preflight's prediction beside the measured peak, for each layout.

    python benchmarks/peak_memory.py [--only WORD ...]

Each case loads a random model, and takes a step of two full passes with AdamW's state in place. The peak
is the largest resident size of any rank during that step, less its size before the model was loaded. malloc
is told to give large blocks back at once, so that this counts tensors and not what the allocator keeps.

It also gives the most anonymous memory that a rank takes on while it loads the model, and on top of what it
holds while it exports the model or sends it to vLLM. That leaves out cached files, which ranks share.
"""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

MIB = 2**20
_SHARED = {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": False}
_LARGE = _SHARED | {"hidden_size": 512, "head_dim": 64, "num_hidden_layers": 12, "vocab_size": 8192}
_SMALL = _SHARED | {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 8, "vocab_size": 1024}
_ROUTED = {"num_experts": 16, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.0}
_LINEAR = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
_LINEAR |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_OTHER = {"num_attention_heads": 10, "num_key_value_heads": 2, "num_hidden_layers": 5, "vocab_size": 12288}
_FEW_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
# The weights dominate in the large ones, and the activations in the small ones.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "large dense": ("qwen3", _LARGE | {"intermediate_size": 1536}),
    "large experts": ("qwen3_moe", _LARGE | _ROUTED | {"moe_intermediate_size": 96}),
    "small dense": ("qwen3", _SMALL | {"intermediate_size": 512}),
    "small experts": ("qwen3_moe", _SMALL | _ROUTED | {"moe_intermediate_size": 48}),
    "small hybrid": ("qwen3_5_text", _SMALL | _LINEAR | {"intermediate_size": 512}),
    "wide vocabulary": (
        "llama",
        _SMALL | {"intermediate_size": 384, "vocab_size": 65536, "tie_word_embeddings": True},
    ),
    "small sliding": (
        "mistral",
        _SMALL | {"hidden_size": 256, "intermediate_size": 704, "sliding_window": 256},
    ),
    # The estimate was not adjusted to these.
    "unseen dense": (
        "llama",
        _OTHER | {"hidden_size": 640, "intermediate_size": 2560, "num_hidden_layers": 6},
    ),
    "unseen experts": ("mixtral", _OTHER | _FEW_EXPERTS | {"hidden_size": 320, "intermediate_size": 640}),
    "small unseen": ("qwen2", _OTHER | {"hidden_size": 160, "intermediate_size": 800, "vocab_size": 4096}),
}


@dataclass(frozen=True)
class Case:
    model: str
    sharding: str
    ranks: int = 2
    training: dict[str, Any] = field(default_factory=dict)
    beta: float = 0.0
    dtype: str = "float32"

    @property
    def length(self) -> int:
        return 2048 if self.model.startswith("small") else 16 if self.dtype == "bfloat16" else 64

    def __str__(self) -> str:
        more = [f"{key} {value}" for key, value in self.training.items()] + ["KL"] * bool(self.beta)
        return ", ".join([self.model, f"{self.sharding} on {self.ranks}", self.dtype, *more])

    def launch(self) -> tuple[str, int, str]:
        """Accelerate keeps these for the life of a process."""
        return self.sharding, self.ranks, self.dtype


LORA = {"lora": {"rank": 16}}
CASES = [
    Case("large dense", "DDP"),
    Case("large dense", "DDP", training=LORA),
    Case("large dense", "ZeRO2"),
    Case("large dense", "ZeRO3"),
    Case("large dense", "FSDP2"),
    Case("large dense", "FSDP2", beta=0.1),
    Case("large dense", "FSDP2", training=LORA),
    Case("large experts", "FSDP2"),
    Case("large experts", "FSDP2", training=LORA),
    Case("small dense", "FSDP2"),
    Case("small dense", "FSDP2", training={"gradientCheckpointing": False}),
    Case("small dense", "FSDP2", training={"contextParallel": 2}),
    Case("small experts", "FSDP2"),
    Case("small hybrid", "FSDP2"),
    Case("large dense", "FSDP2", dtype="bfloat16"),
    Case("large dense", "FSDP2", 4),
    Case("large experts", "FSDP2", 4),
    Case("large dense", "FSDP2", 4, {"nodesPerReplica": 2}),
    Case("wide vocabulary", "FSDP2"),
    Case("small sliding", "FSDP2", training=LORA),
    Case("unseen dense", "DDP", beta=0.1),
    Case("unseen dense", "ZeRO3"),
    Case("unseen dense", "FSDP2"),
    Case("unseen experts", "FSDP2"),
    Case("unseen experts", "FSDP2", training=LORA),
    Case("small unseen", "FSDP2"),
    Case("small unseen", "FSDP2", training={"contextParallel": 2}),
]


def _status(name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024


def _with_growth(work: Callable[[], Any]) -> tuple[Any, int]:
    """Returns the result, and how far anonymous memory rose. That is sampled, as Linux keeps no peak."""
    sizes, done = [_status("RssAnon")], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            sizes.append(_status("RssAnon"))

    (watcher := threading.Thread(target=watch)).start()
    try:
        return work(), max(*sizes, _status("RssAnon")) - sizes[0]
    finally:
        done.set()
        watcher.join()


def _spec(case: Case, model_dir: Path) -> Any:
    from grpo_api.validation import parse_run

    spec = {
        "model": {"name": str(model_dir), "dtype": case.dtype},
        "dataset": {"path": "unread.jsonl", "maxPromptTokens": 8},
        "rewards": [{"name": "accuracy"}],
        "algorithm": {"generations": 2, "beta": case.beta},
        "rollout": {"maxCompletionTokens": case.length - 8},
        "update": {"maxTokens": case.length // case.training.get("contextParallel", 1)},
        "training": {"sharding": case.sharding, "perDeviceBatchSize": 2, **case.training},
        "workers": {"nodes": case.ranks},
    }
    head = {"apiVersion": "grpo-operator.dev/v1alpha1", "kind": "GRPORun", "metadata": {"name": "peak"}}
    return parse_run(head | {"spec": spec}, "benchmark").spec


def _step(learner: Any, length: int, passes: int) -> None:
    import numpy as np

    from grpo_trainer.core.batch import Batch, MicroBatch, Update
    from grpo_trainer.learner.logprobs import unweighted

    ids, ones = np.random.default_rng(0).integers(3, 1000, length), np.ones(length - 8, np.float32)
    sequence = replace(unweighted(ids[:8], ids[8:]), loss_weights_C=ones / length, advantages=ones[:1])
    update = Update([MicroBatch([sequence])] * passes, epoch=0)
    learner.score(Batch([update], new_micro_batches=update.micro_batches))
    learner.step(update)


def _sending(model: Any, folder: Path | None, model_dir: Path) -> dict[str, Callable[[], Any]]:
    """Files are a sixteenth of the model, as 2 GiB is of a model with 16 billion parameters."""
    import torch

    from grpo_trainer.storage import weights
    from grpo_trainer.transfer.source import WeightSource

    dtype = torch.float32
    shard_bytes = weights.size_in_bytes(model, dtype) // 16
    source = WeightSource(model, dtype, folder, model_dir, shard_bytes=shard_bytes)
    return {
        "export or sidecar": partial(weights.write_weights, model, dtype, folder, shard_bytes),
        "pool": lambda: [source.publish(version) for version in (0, 1)],
        "colocated": lambda: deque(weights.as_stored(model, weights.on_device(model, dtype)), maxlen=0),
    }


def _measure(case: Case, folder: Path, length: int) -> dict[str, Any]:
    from grpo_trainer.learner.config import learner_config
    from grpo_trainer.learner.learner import Learner
    from grpo_trainer.learner.loss_config import loss_config
    from grpo_trainer.learner.models import load_model
    from grpo_trainer.learner.network import join_ranks
    from grpo_trainer.learner.policy import PolicyObjective
    from grpo_trainer.runtime.ranks import Ranks

    config = learner_config(
        spec := _spec(case, model_dir := folder / case.model), folder, has_flash_attention=False
    )
    arguments, ranks = join_ranks(config), Ranks()
    objective = PolicyObjective(loss_config(spec), partial(load_model, config, model_dir))
    rest: dict[str, Any] = {"checkpoint": None, "total_steps": 9, "ranks": ranks, "on_pass": lambda: None}
    gc.collect()
    before, found = _status("VmRSS"), {}
    learner, found["load"] = _with_growth(
        partial(Learner, config, arguments, objective, model_dir=model_dir, **rest)
    )
    _step(learner, 16, passes=1)
    Path("/proc/self/clear_refs").write_text("5")
    _step(learner, length, passes=2)
    found["peak"] = _status("VmHWM") - before
    if case.ranks == 4 and not case.training:
        with tempfile.TemporaryDirectory() as own:
            for name, send in _sending(
                learner.network.model, None if ranks.rank else Path(own), model_dir
            ).items():
                found[name] = _with_growth(send)[1]
    return {name: max(each) for name in found if (each := ranks.gather([found[name]]))}


def rank(folder: Path, numbers: list[int]) -> None:
    import torch.distributed as dist

    from grpo_trainer.runtime import devices

    cases = [CASES[number] for number in numbers]
    devices.prepare(_spec(cases[0], folder), cases[0].ranks)
    for number, case in zip(numbers, cases, strict=True):
        if (
            number == numbers[0]
        ):  # pages in the libraries' code, which would count as a part of the first peak
            _measure(replace(case, model="small experts"), folder, 16)
        found = _measure(case, folder, case.length)
        if os.environ["RANK"] == "0":
            (folder / f"{number}.json").write_text(json.dumps(found))
    dist.barrier()
    dist.destroy_process_group()


def predicted(case: Case, folder: Path) -> tuple[float, int]:
    """Returns preflight's peak for an update, and the model's size in float32."""
    from grpo_trainer.preflight.footprint import estimate
    from grpo_trainer.preflight.model import read_architecture

    spec = _spec(case, folder / case.model)
    shape = read_architecture(spec.model, folder / case.model).shape
    assert shape
    served = spec.model_copy(update={"rollout": spec.rollout.model_copy(update={"engine": "Sidecar"})})
    return estimate(served, shape, case.length, 0).total, 4 * shape.parameters


def write_models(folder: Path) -> None:
    import transformers

    for name, (kind, settings) in MODELS.items():
        config = transformers.AutoConfig.for_model(kind, **settings)
        transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder / name)


def run(folder: Path, numbers: list[int]) -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, f"--nproc-per-node={CASES[numbers[0]].ranks}", __file__, "--rank", str(folder)]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "16384"}
    done = subprocess.run([*command, *map(str, numbers)], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-6000:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""], help="the cases whose names hold one of these")
    words = parser.parse_args().only
    chosen = [number for number, case in enumerate(CASES) if any(word in str(case) for word in words)]
    with tempfile.TemporaryDirectory() as name:
        write_models(folder := Path(name))
        for _, group in groupby(chosen, lambda number: CASES[number].launch()):
            run(folder, numbers := list(group))
            for number in numbers:
                found = json.loads((folder / f"{number}.json").read_text())
                peak, (prediction, whole) = found.pop("peak"), predicted(CASES[number], folder)
                others = ", ".join(f"{name} {size / MIB:.0f}" for name, size in found.items())
                print(
                    f"{CASES[number]}: peak {peak / MIB:.0f} MiB, predicted {prediction / MIB:.0f} "
                    f"({prediction / peak - 1:+.0%}). Model {whole / MIB:.0f}, {others}",
                    flush=True,
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        rank(Path(sys.argv[2]), [int(number) for number in sys.argv[3:]])
    else:
        main()
