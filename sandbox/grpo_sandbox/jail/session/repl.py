"""A session's Python interpreter. It gets this text with `-c`, and runs with the session's own rights.

A cell arrives on descriptor 3 after a line with its length, and is answered with one byte: its exit code.
In a pod the Python is the image's, which may be as old as 3.6.
"""

import ast
import contextlib
import importlib
import itertools
import linecache
import os
import sys
import traceback
import types
from typing import Any

CELLS_FD = 3


def _execute(source: bytes, name: str, namespace: "dict[str, Any]") -> None:
    text = source.decode(errors="replace")
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    tree = compile(text, name, "exec", ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.Module)
    last = tree.body[-1] if tree.body else None
    if isinstance(last, ast.Expr):
        tree.body.pop()
    exec(compile(tree, name, "exec"), namespace)
    if isinstance(last, ast.Expr):
        sys.displayhook(eval(compile(ast.Expression(last.value), name, "eval"), namespace))


def _run(source: bytes, name: str, namespace: "dict[str, Any]") -> int:
    try:
        _execute(source, name, namespace)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


def _serve() -> None:
    os.set_inheritable(CELLS_FD, False)
    interpreter, module = os.getpid(), types.ModuleType("__main__")
    sys.modules["__main__"], sys.argv = module, [""]
    # Only now may the session's files stand in for modules.
    sys.path.insert(0, "")
    with os.fdopen(CELLS_FD, "rb") as cells:
        for number in itertools.count(1):
            source = cells.read(int(cells.readline()))
            # A module that a command has just written must be found.
            importlib.invalidate_caches()
            status = _run(source, f"<cell {number}>", vars(module))
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if os.getpid() != interpreter:
                os._exit(status)
            os.write(CELLS_FD, bytes([status]))


if __name__ == "__main__":
    _serve()
