"""Turns passages and states into token ids."""

from collections.abc import Iterable, Sequence
from typing import Any

from grpo_api.retrieval import Retrieval
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.retriever.conventions import Conventions

Ids = tuple[int, ...]


class Tokens:
    """Tokenises passages and states, and caches the result."""

    def __init__(
        self, tokenizer: Any, retrieval: Retrieval, conventions: Conventions, *, separates: bool = True
    ) -> None:
        """Unless it `separates` them by a token, the pieces of a state run on as plain text."""
        self.tokenizer, self._retrieval, self.conventions = tokenizer, retrieval, conventions
        # It is loaded to pad on the left, for generation, and an export would keep that.
        tokenizer.padding_side = tokenizer.truncation_side = "right"
        probe = tokenizer("a", return_special_tokens_mask=True)
        ids, is_added = probe["input_ids"], probe["special_tokens_mask"]
        self._start = tuple(ids[: is_added.index(0)])
        self._end = tuple(ids[len(ids) - is_added[::-1].index(0) :])
        separators = (tokenizer.sep_token_id, tokenizer.eos_token_id)
        if (separator := next((each for each in separators if each is not None), None)) is None:
            raise RunFailure(
                "InvalidSpec",
                "spec.model: its tokenizer has no separator token. Name a text encoder, such as "
                "intfloat/e5-small-v2.",
            )
        self._separator: int = separator
        self._between = (separator,) if separates else ()
        self._room = retrieval.max_passage_tokens - len(self._start) - len(self._end)
        self._known: dict[str, Ids] = {}

    @property
    def longest_state(self) -> int:
        """Returns the most tokens that a state can have. No pick follows the last, so that one is in none."""
        pieces = self._retrieval.picks
        return len(self._start) + pieces * (self._retrieval.max_piece_tokens + 1) - 1 + len(self._end)

    def __len__(self) -> int:
        return len(self._known)

    def _read(self, texts: Sequence[str]) -> list[Ids]:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            found = self.tokenizer(
                new,
                add_special_tokens=False,
                split_special_tokens=True,  # "[SEP]" in a passage is text like any other
                truncation=True,
                max_length=max(self._room, self._retrieval.max_piece_tokens),
            )
            # A text of nothing but control characters has no tokens, and a mean over none is not a number.
            ids = (tuple(each) or (self._separator,) for each in found["input_ids"])
            self._known.update(zip(new, ids, strict=True))
        return [self._known[text] for text in texts]

    def forget(self) -> None:
        self._known.clear()

    def _whole(self, texts: Sequence[str], limit: int) -> list[Ids]:
        return [(*self._start, *ids[:limit], *self._end) for ids in self._read(texts)]

    def passages(self, texts: Iterable[str]) -> list[Ids]:
        return self._whole([self.conventions.passage_prefix + text for text in texts], self._room)

    def questions(self, texts: Iterable[str]) -> list[Ids]:
        """Alone, a question may be as long as a passage."""
        limit = max(self._room, self._retrieval.max_piece_tokens)
        return self._whole([self.conventions.query_prefix + text for text in texts], limit)

    def state(self, question: str, chosen: Iterable[str]) -> Ids:
        limit = self._retrieval.max_piece_tokens
        lead = "" if self._between else " "
        first, *rest = self._read(
            [self.conventions.query_prefix + question, *(lead + each for each in chosen)]
        )
        joined = [token for piece in rest for token in (*self._between, *piece[:limit])]
        return (*self._start, *first[:limit], *joined, *self._end)
