"""Tokenises prompts so that nothing which a tool has written is taken for a token of the chat template."""

import itertools
import re
import secrets
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from grpo_api.base import Json
from grpo_trainer.data.template import Template, TemplateFailure

# They are letters and digits, which pass through `tojson`. No tool can know them, and no prompt keeps them.
_OPEN, _CLOSE, _BOUNDARY = (f"x{secrets.token_hex(12)}x" for _ in range(3))
_MARKS = re.compile(f"({_OPEN}|{_CLOSE})")
OUTPUT_KEY = f"x{secrets.token_hex(12)}x"
"""Under this key, a message of another role repeats the part of its content that is to count as output."""

_Span = tuple[int, int]


def _without_marks(marked: str) -> tuple[str, list[_Span]]:
    """Gives the text, and the places of the tools' output in it."""
    parts = _MARKS.split(marked)
    texts, marks = parts[::2], parts[1::2]
    if marks != [_OPEN, _CLOSE] * (len(marks) // 2):
        raise TemplateFailure("it cuts up a tool's output that holds special tokens")
    ends = list(itertools.accumulate(map(len, texts)))[:-1]
    return "".join(texts), list(zip(ends[::2], ends[1::2], strict=True))


class ToolOutput:
    """This marks the output of tools in messages, and finds it again in the text that they are rendered to.

    Output with no added token gets no mark, so its tokens are those of `apply_chat_template`.
    """

    def __init__(self, template: Template) -> None:
        self._template, self._tokenizer = template, template.tokenizer

    @cached_property
    def _added(self) -> frozenset[int]:
        """Some vocabularies have runs of spaces among their added tokens. Those are ordinary text."""
        added = self._tokenizer.added_tokens_decoder
        return frozenset(token for token, text in added.items() if str(text).replace("▁", " ").strip())

    @cached_property
    def _plain(self) -> Any:
        """This tokenizer has no added tokens. `split_special_tokens` keeps those that are not special."""
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise TemplateFailure("a tool's output holds special tokens, and the model has no tokenizer.json")
        plain = type(backend)(backend.model)  # the vocabulary is shared, not copied
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        plain.add_special_tokens([_BOUNDARY])
        return plain

    def _mark(self, message: Json) -> Json:
        output = message["content"] if message["role"] == "tool" else message.get(OUTPUT_KEY)
        if not output or self._added.isdisjoint(self._template.tokens(output)):
            return message
        core = output.strip()  # a template may trim it
        return message | {"content": message["content"].replace(core, _OPEN + core + _CLOSE, 1)}

    def marked(self, messages: Sequence[Json]) -> list[Json]:
        return list(map(self._mark, messages))

    def _plain_tokens(self, text: str, *, is_first: bool) -> Iterator[int]:
        # SentencePiece puts a space before the start of a text, but not always after a special token.
        encoding = self._plain.encode(text if is_first else _BOUNDARY + text, add_special_tokens=False)
        for token, piece in list(zip(encoding.ids, encoding.tokens, strict=True))[0 if is_first else 1 :]:
            if token in self._added and token != self._tokenizer.unk_token_id:  # the vocabulary has it too
                yield from (each.id for letter in piece for each in self._plain.model.tokenize(letter))
            else:
                yield token

    def tokens(self, marked: str) -> list[int]:
        """Tokenises a text that was rendered from marked messages. Raises TemplateFailure."""
        text, outputs = _without_marks(marked)
        if not outputs:
            return self._template.tokens(text)
        assert self._plain
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids: list[int] = []
        run: list[int] = []  # since the template's last token
        start = 0

        def end_run(end: int) -> None:
            is_clean = self._added.isdisjoint(run)
            ids.extend(run if is_clean else self._plain_tokens(text[start:end], is_first=not start))
            run.clear()

        for token, (first, last) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True):
            if token in self._added and not any(first < end and begin < last for begin, end in outputs):
                end_run(first)
                ids.append(token)
                start = last
            else:
                run.append(token)
        end_run(len(text))
        return ids
