"""Reads Hydra's overrides, such as `+data.seed=1`. OmegaConf's grammar reads their values."""

import re
from typing import Any

from omegaconf import grammar_parser
from omegaconf.grammar_visitor import GrammarVisitor

from grpo_api.base import Json
from grpo_cli.importing.hydra import MAX_TEXT_CHARS, Unknown
from grpo_cli.importing.layers import overlaid
from grpo_cli.importing.shell.unknowns import why_unknown

_OVERRIDE = re.compile(r"(~|\+{0,2})([A-Za-z_][\w/@-]*(?:\.[\w/@-]+){0,31})(?:=(.*))?", re.DOTALL)
# OmegaConf's bare texts have fewer characters than paths and names do.
_BARE_TEXT = re.compile(r"""[^\[\]{},'"\u2018\u2019\u201c\u201d]*""")
_REFERENCE = re.compile(r"\$\{[^{}]*\}")
# Hydra's grammar also lets a key of a map stand in quotes.
_QUOTED_KEY = re.compile(r"""([{,]\s*)(["'])([\w.-]+)\2(?=\s*:)""")


def _parsed(text: str) -> Any:
    def reference(key: Any, _memo: object) -> Any:
        return f"${{{key.raw}}}"

    def call(name: str, args: tuple[Any, ...], args_str: tuple[str, ...]) -> str:
        return f"${{{name}:{','.join(args_str)}}}"

    text = _QUOTED_KEY.sub(r"\1\3", text) if text.startswith("{") else text
    return GrammarVisitor(reference, call, None).visit(
        grammar_parser.parse(text, "singleElement", "VALUE_MODE")
    )


def _as_in_yaml(value: Any) -> Any:
    """A whole number is an int, and a map's keys are texts."""
    if isinstance(value, dict):
        return {str(key): _as_in_yaml(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_in_yaml, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value


def value_of(text: str) -> Any:
    """References such as `${data.seed}` stay as they are, to be resolved when they are read."""
    if reason := why_unknown(text):
        return Unknown(reason)
    if len(text) > MAX_TEXT_CHARS:
        return Unknown(f"the value has over {MAX_TEXT_CHARS:,} characters; shorten it")
    try:
        return _as_in_yaml(_parsed(text.strip()))
    except Exception:  # its lexer raises a plain one for a stray }
        if _BARE_TEXT.fullmatch(_REFERENCE.sub("", text)):
            return text
        return Unknown(
            "this is not one value; write a list as [a,b], and put a text with commas in straight quotes"
        )


def is_override(word: str) -> bool:
    found = _OVERRIDE.fullmatch(word)
    return bool(found and (found[1] == "~" or found[3] is not None))


def overridden(values: Json, word: str) -> Json:
    """Applies an override. One that deletes a key leaves it to its default."""
    found = _OVERRIDE.fullmatch(word)
    assert found
    change: Any = None if found[1] == "~" else value_of(found[3])
    for name in reversed(found[2].split(".")):
        change = {name: change}
    return overlaid(values, change)
