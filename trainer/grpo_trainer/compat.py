"""Everything that reaches past a library's public interface, each entry with its upstream cause.

The libraries are pinned exactly. When a pin moves, check each entry, and delete those whose cause has gone.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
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


@contextmanager
def head_also_gives(function: Callable[..., Any]) -> Iterator[None]:
    """For a while, `mean_logits` in the output of TRL's head is another function of each token.

    It gets the hidden states, the head's weight and bias, and the soft cap and the scale of the logits.
    Upstream: the head's own means have no gradient, and nothing else is given its gathered weights.
    """
    import trl.trainer.utils

    kernel = trl.trainer.utils._ChunkedLogProbFunction

    def apply(*arguments: Any) -> tuple[Any, ...]:
        hidden, weight, bias, _, temperature, _, cap, scale, _ = arguments
        assert temperature == 1
        *others, _, is_top1 = kernel.apply(*arguments)
        return *others, function(hidden, weight, bias, cap, scale), is_top1

    trl.trainer.utils._ChunkedLogProbFunction = SimpleNamespace(apply=apply)
    try:
        yield
    finally:
        trl.trainer.utils._ChunkedLogProbFunction = kernel


@cache
def wrap_gated_delta_kernels(module: str, convolve: Callable[..., Any], recur: Callable[..., Any]) -> None:
    """Makes a model's gated delta layers call these, each with the kernel that it replaces in front.

    Upstream: they have no interface like attention's, and their PyTorch kernels ignore where sequences end.
    """
    names = vars(sys.modules[module])
    for name, wrapper in (("causal_conv1d_fn", convolve), ("torch_chunk_gated_delta_rule", recur)):
        names[name] = partial(wrapper, names[name])


def causal_lower_right(queries: int, keys: int) -> Any:
    """PyTorch's causal mask that ends at the last key, with no memory behind it.

    Upstream: its arguments also reach the tensor's constructor, which allocates 8 bytes on the host for each
    pair of a query and a key, and which fails under a dispatch mode, such as selective checkpointing's.
    """
    import torch
    from torch.nn.attention.bias import CausalBias, CausalVariant

    mask = torch.Tensor._make_subclass(CausalBias, torch.empty(0))
    CausalBias.__init__(mask, CausalVariant.LOWER_RIGHT, queries, keys)
    return mask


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
