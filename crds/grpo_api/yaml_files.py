"""Reads and writes YAML as kubectl does, so that a file means the same on a laptop and on a cluster."""

import re
import sys
from pathlib import Path
from typing import Any

import yaml

from grpo_api.errors import InputError
from grpo_api.text import read_text

MAX_FILE_BYTES = 3 * 2**20  # the API server's limit on a request
MAX_VALUES = 200_000  # after anchors are expanded


class _Loader(yaml.SafeLoader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, TypeError, ValueError):  # as for `!!bool maybe`; their messages quote the value
            problem = f"this cannot be read as {node.tag.rpartition(':')[2]}; put it in quotes, with no tag"
            raise yaml.constructor.ConstructorError(None, None, problem, node.start_mark) from None

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Checked before merges are spliced in, since overriding a merged key is what `<<` is for.
        if not getattr(node, "is_checked", False):
            node.is_checked = True  # type: ignore[attr-defined]
            self._refuse_conflicts(node)
        super().flatten_mapping(node)
        if len(node.value) > MAX_VALUES:
            raise yaml.constructor.ConstructorError(None, None, "too many merged keys", node.start_mark)

    def _refuse_conflicts(self, node: yaml.MappingNode) -> None:
        seen: dict[str, yaml.Node] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.tag == "tag:yaml.org,2002:merge":
                continue
            first = seen.setdefault(key.value, value)
            if first is not value and self._value(first) != self._value(value):
                problem = (
                    f"{key.value} is also set on line {first.start_mark.line + 1}, to another value; keep one"
                )
                raise yaml.constructor.ConstructorError(None, None, problem, key.start_mark)

    @staticmethod
    def _value(node: yaml.Node) -> Any:
        return _plain(_Loader("").construct_document(node), [MAX_VALUES])


def _integer(loader: Any, node: Any) -> Any:
    return node.value if ":" in node.value else loader.construct_yaml_int(node)


# PyYAML reads 1e-6 as text, and 2025-01-01 and 1:30 as a date and a number. kubectl does the opposite.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def _whole_characters(text: str) -> str:
    """JSON writes an emoji as two escapes, which PyYAML leaves apart."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16")
    except UnicodeDecodeError:
        raise yaml.YAMLError(r"it holds half of a character, as an escape from \ud800 to \udfff") from None


def _plain(value: Any, budget: list[int]) -> Any:
    """Reduces parsed YAML to the values that JSON has.

    `budget` counts down, as a few anchors can stand for billions of values.
    """
    budget[0] -= 1
    if budget[0] < 0:
        raise yaml.YAMLError(f"it holds more than {MAX_VALUES:,} values once its anchors are expanded")
    if isinstance(value, dict):
        return {_whole_characters(str(key)): _plain(item, budget) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, budget) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if isinstance(value, str):
        return _whole_characters(value)
    if isinstance(value, int) and abs(value) > sys.float_info.max:
        raise yaml.YAMLError("it holds a number of over 308 digits")
    if value is None or isinstance(value, int | float):
        return value
    raise yaml.YAMLError(f"it holds a {type(value).__name__}, which JSON has no form for")


def _untabbed(text: str) -> str:
    """Replaces the tabs that indent JSON, which YAML refuses. In JSON's strings they are always escaped."""
    return text.replace("\t", " ") if text.lstrip().startswith("{") else text


def _hint(problem: str, text: str) -> str:
    """Gives advice on the characters that a copy from a web page or a chat brings with it."""
    if "\\t" in problem:
        return " Indent with spaces, not tabs."
    if "`" in problem:
        return " Remove Markdown's ``` lines."
    if found := re.search("(^ *|:)\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, found.start()) + 1
        return f" Line {line} has a no-break space; type a plain one."
    return ""


def parse_documents(text: str, source: str) -> list[Any]:
    """The documents that are not empty."""
    try:
        budget = [MAX_VALUES]
        return [
            _plain(found, budget) for found in yaml.load_all(_untabbed(text), _Loader) if found is not None
        ]
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f", line {mark.line + 1}" if mark else ""
        problem = str(error.problem)
        raise InputError(f"{source}{where}: not valid YAML: {problem}.{_hint(problem, text)}") from None
    except RecursionError:
        raise InputError(f"{source}: not valid YAML: it is nested too deeply, or holds itself.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}.") from None


def spellings(text: str) -> dict[str, str]:
    """The top-level scalars as they are written, of a text that `parse_documents` has taken."""
    found: dict[str, str] = {}
    for node in yaml.compose_all(_untabbed(text), _Loader):
        if isinstance(node, yaml.MappingNode):
            _Loader("").flatten_mapping(node)
            found |= {key.value: item.value for key, item in node.value if isinstance(item, yaml.ScalarNode)}
    return found


def read_source(path: Path) -> str:
    try:
        return read_text(path, MAX_FILE_BYTES)
    except OverflowError:
        raise InputError(
            f"{path}: larger than 3 MiB, the most that Kubernetes takes. Is it a manifest?"
        ) from None


def read_documents(path: Path) -> list[Any]:
    return parse_documents(read_source(path), str(path))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


# PyYAML would leave these bare, and kubectl would read a number or a boolean.
_LOOKS_TYPED = re.compile(r"[yYnN]|[-+]?[0-9.][0-9a-fA-FxXoO_.+-]*")
# Outside double quotes, YAML turns these into a plain line end.
_ODD_BREAKS = re.compile("[\x85\u2028\u2029]")


def _text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    is_quoted = _LOOKS_TYPED.fullmatch(text) or _ODD_BREAKS.search(text)
    style = '"' if is_quoted else "|" if "\n" in text else None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _number(dumper: _Dumper, number: float) -> yaml.ScalarNode:
    node = dumper.represent_float(number)
    node.value = node.value.replace("e-0", "e-")
    return node


_Dumper.add_representer(str, _text)
_Dumper.add_representer(float, _number)


def dump_documents(documents: list[Any]) -> str:
    """Writes YAML for people to read and edit: keys keep their order, and text keeps its lines."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)
