"""One text encoder. It works in batches of like length, and remembers its vectors until it is changed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from grpo_api.retriever import Pooling
from grpo_trainer.retriever.tokens import Ids

_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 32768


def batches_by_length(texts: Iterable[Ids], most_tokens: int) -> Iterator[list[Ids]]:
    """Groups texts of like length, each text once.

    Padding counts towards the tokens, and fills at most a third of any row.
    """
    batch: list[Ids] = []
    for text in sorted(dict.fromkeys(texts), key=len, reverse=True):
        if batch and ((len(batch) + 1) * len(batch[0]) > most_tokens or 3 * len(text) < 2 * len(batch[0])):
            yield batch
            batch = []
        batch.append(text)
    if batch:
        yield batch


class Encoder:
    def __init__(self, model: Any, pad_id: int, dtype: torch.dtype, pooling: Pooling) -> None:
        """The weights are float32, and `dtype` is that of the computation."""
        self.model, self._pad_id, self._dtype, self._pooling = model, pad_id, dtype, pooling
        self._known: dict[Ids, torch.Tensor] = {}
        self.on_batch: Callable[[], None] = lambda: None
        self.tokens = 0
        """The tokens read so far, without padding."""

    @property
    def is_frozen(self) -> bool:
        return not next(self.model.parameters()).requires_grad

    def _pooled(self, batch: Sequence[Ids]) -> torch.Tensor:
        self.on_batch()
        device, width = self.model.device, len(batch[0])
        ids_bt = torch.tensor(
            [[*text, *[self._pad_id] * (width - len(text))] for text in batch], device=device
        )
        lengths_b1 = torch.tensor([[len(text)] for text in batch], device=device)
        mask_bt = torch.arange(width, device=device) < lengths_b1
        hidden_btd: torch.Tensor = self.model(input_ids=ids_bt, attention_mask=mask_bt.long())[0]
        self.tokens += sum(map(len, batch))
        if self._pooling == "Mean":
            return (hidden_btd.float() * mask_bt[..., None]).sum(1) / lengths_b1
        at_b = lengths_b1[:, 0] - 1 if self._pooling == "Last" else 0
        return hidden_btd[torch.arange(len(batch), device=device), at_b].float()

    def _vectors(self, texts: Iterable[Ids]) -> tuple[list[Ids], torch.Tensor]:
        kind = self.model.device.type
        batches = list(batches_by_length(texts, _CPU_BATCH_TOKENS if kind == "cpu" else _GPU_BATCH_TOKENS))
        with torch.autocast(kind, self._dtype, enabled=self._dtype != torch.float32):
            return [text for batch in batches for text in batch], torch.cat(list(map(self._pooled, batches)))

    def recall(self, texts: Sequence[Ids]) -> list[torch.Tensor]:
        """Encodes texts for inference: cached vectors on the CPU, with no dropout and no gradient."""
        if new := [text for text in texts if text not in self._known]:
            self.model.eval()
            with torch.no_grad():
                order, vectors_nd = self._vectors(new)
            self._known.update(zip(order, vectors_nd.cpu(), strict=True))
        return [self._known[text] for text in texts]

    def trace(self, texts: Sequence[Ids], *, with_dropout: bool) -> torch.Tensor:
        """Encodes texts for training, as vectors that carry a gradient."""
        if self.is_frozen:
            return torch.stack(self.recall(texts)).to(self.model.device)
        self.model.train(with_dropout)
        order, vectors_nd = self._vectors(texts)
        rows = dict(zip(order, vectors_nd, strict=True))
        return torch.stack([rows[text] for text in texts])

    def forget(self) -> None:
        """Clears the cached vectors. Call it after every change of the weights."""
        self._known.clear()
