"""Everything that reaches past a library's public interface, each entry with its upstream cause.

The libraries are pinned exactly. When a pin moves, check each entry, and delete those whose cause has gone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

_CPU_TILE = 1024


def shrink_logit_tiles() -> None:
    """Makes TRL compute log-probabilities in tiles that fit a CPU's cache.

    Upstream: the tile's size is two constants, chosen for GPUs, which come to 512 MiB.
    """
    import trl.kernels.chunked_logprob
    import trl.trainer.utils

    trl.kernels.chunked_logprob.TOKEN_CHUNK_SIZE = _CPU_TILE
    trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = _CPU_TILE


@contextmanager
def head_at_temperature(model: Any, temperature: float, *, in_float32: bool) -> Iterator[None]:
    """Makes a model's log-probabilities those of another temperature, for a while.

    Upstream: `add_fused_lm_head` fixes the temperature in the `forward` that it installs, and has no undo.
    """
    from trl.trainer.utils import add_fused_lm_head

    forward = model.forward
    add_fused_lm_head(model, temperature, cast_lm_head_to_fp32=in_float32)
    try:
        yield
    finally:
        model.forward = forward


def tokenise_examples(
    examples: Any, tokenizer: Any, config: Any, *, chat_template: str | None, completion_only: bool
) -> Any:
    """Tokenises, labels, truncates and packs a data set as TRL's SFTTrainer does. `config` is an SFTConfig.

    Upstream: this is a private method, of a class that cannot be made without a model and a training loop.
    """
    from trl import SFTTrainer

    owner = SimpleNamespace(
        _tokenizer=tokenizer, chat_template=chat_template, completion_only_loss=completion_only
    )
    return SFTTrainer._prepare_dataset(owner, examples, tokenizer, config, config.packing, None, "train")


def keep_vllm_cpu_weights_unpacked() -> None:
    """Makes a vLLM in this process compute with the matrices that new weights are written to.

    Upstream: its CPU back end packs a copy of each matrix at the first load, and no reload reaches that copy.
    """
    import torch
    from vllm.model_executor.layers import utils

    pack = utils.dispatch_cpu_unquantized_gemm

    def keep_matrices(layer: Any, remove_weight: bool) -> None:
        if layer.weight.ndim == 2:
            layer.cpu_linear = torch.nn.functional.linear
        else:
            pack(layer, remove_weight)

    utils.dispatch_cpu_unquantized_gemm = keep_matrices
