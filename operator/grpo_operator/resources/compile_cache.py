"""Keeps what the GPU libraries compile on the run's volume, so that the next attempt need not compile it.

Whoever can write to such a cache can run code in the pod that reads it. So it is in the run's own folder, and
never on `storage.modelCacheClaim`, to which other runs write.
"""

from collections.abc import Sequence

from grpo_api.run import Run
from grpo_operator.backends.workload import from_field
from grpo_operator.resources import storage
from grpo_operator.resources.pods import Variables

# Not TORCH_EXTENSIONS_DIR. DeepSpeed builds there for the node's own processor, and a build that is killed
# leaves a lock for which every later one waits.
_FOLDERS = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}
_PLACE = ("GRPO_PLACE", "GRPO_PLACE_INDEX")
VARIABLES = (*_FOLDERS, *_PLACE)


def env(run: Run, container: str, gpus: int, place: Sequence[str]) -> Variables:
    """Each container has a cache of its own, since pods start together and would write the same files."""
    if not gpus:
        return {}
    fields = dict(zip(_PLACE, place, strict=False))
    root = f"{storage.run_dir(run)}/compiled/{container}-" + "".join(f"$({variable})" for variable in fields)
    return {
        **{variable: from_field(path) for variable, path in fields.items()},
        **{variable: f"{root}/{folder}" for variable, folder in _FOLDERS.items()},
    }
