"""Finds the code that a model needs, among all the Python files of its folder. It runs none of it."""

import ast
import json
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_CONFIG_FILES = ("config.json", "tokenizer_config.json", *PROCESSOR_FILES)
_CLASS_KEYS = ("auto_map", "impl")  # the second is of `custom_pipelines`


def _class_names(value: Any, *, is_named: bool = False) -> Iterator[str]:
    """Each `module.Class` of a configuration, and of the configurations inside it."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _class_names(item, is_named=is_named or key in _CLASS_KEYS)
    elif isinstance(value, list):
        for item in value:
            yield from _class_names(item, is_named=is_named)
    elif is_named and isinstance(value, str) and "--" not in value:  # which names another repository's code
        yield value


def _files_of(package: tuple[str, ...], module: str) -> Iterator[PurePosixPath]:
    """The files that importing `module` from `package` may run."""
    parts = [*package, *filter(None, module.replace("/", ".").split("."))]
    if parts:
        yield PurePosixPath(*parts[:-1], f"{parts[-1]}.py")
    for depth in range(1, len(parts) + 1):
        yield PurePosixPath(*parts[:depth], "__init__.py")


def _imported_by(folder: Path, file: PurePosixPath) -> Iterator[PurePosixPath]:
    """Transformers finds a model's own modules by relative imports alone."""
    try:
        tree = ast.parse((folder / file).read_bytes())
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(file.parts):
            for alias in node.names:
                module = f"{node.module or ''}.{alias.name}"
                yield from _files_of(file.parts[: -node.level], module)
            yield from _files_of(file.parts[: -node.level], node.module or "")


def needed_code(folder: Path) -> set[str]:
    """The relative paths of the modules that the folder's configurations name, and of all they import."""
    configs = [
        json.loads((folder / name).read_bytes()) for name in _CONFIG_FILES if (folder / name).is_file()
    ]
    waiting = [file for name in _class_names(configs) for file in _files_of((), name.rpartition(".")[0])]
    found: set[PurePosixPath] = set()
    while waiting:
        if (file := waiting.pop()) not in found and (folder / file).is_file():
            found.add(file)
            waiting += _imported_by(folder, file)
    return set(map(str, found))
