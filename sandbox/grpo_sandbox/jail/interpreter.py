"""Runs Python in a fork of the zygote so that it behaves as it would in a process of its own."""

import ast
import atexit
import builtins
import contextlib
import gc
import importlib
import json
import marshal
import os
import random
import site
import sys
import textwrap
import threading
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

from . import linux, parallel
from .job import MAX_BYTECODE_BYTES, PRODUCT_FD, Job

# LiveCodeBench and verl import everything from these, in this order, and then most of them by name.
_PREAMBLE = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing"),
)
_PREAMBLE_LIMIT = 50_000
_VERL_RECURSION_LIMIT = 600_000
_ALSO_COMMON = ("array", "decimal", "fractions", "queue", "resource")
_FILE_NAME = "main.py"
_THREAD_STACK_BYTES = 8 << 20
# The zygote's frames, which lie below the program's and must not use up its recursion limit.
_OWN_FRAMES = 8

_preamble: dict[str, Any] = {}


def warm_up(libraries: Sequence[str]) -> None:
    """Does once what every program would otherwise pay for."""
    parallel.install()
    site.setquit()
    site.setcopyright()
    site.sethelper()
    for name in _PREAMBLE:
        exec(f"from {name} import *", _preamble)
    _preamble.update({name: sys.modules[name] for name in _PREAMBLE})
    for name in _ALSO_COMMON:
        importlib.import_module(name)
    for name in libraries:
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name, __package__)
    # Loaded again by a program that wants it, and so seeded anew.
    sys.modules.pop("numpy.random", None)
    # The first call of `compile` builds the types of the syntax tree.
    compile("pass", _FILE_NAME, "exec")
    threading.stack_size(_THREAD_STACK_BYTES)
    sys.setrecursionlimit(sys.getrecursionlimit() + _OWN_FRAMES)


def run(job: Job, compiled: Callable[[bytes | None], None]) -> int:
    """Returns the exit status.

    Before any of the program runs, `compiled` gets its bytecode if that is new, or None if it is invalid.
    """
    sys.argv = [_FILE_NAME, *job.args]
    os.register_at_fork(before=linux.show_memory)
    if job.files:
        sys.path.insert(0, "")
    if job.preamble or b"random" in job.code:
        random.seed()
    if job.preamble:
        sys.setrecursionlimit(_VERL_RECURSION_LIMIT if job.preamble == "Verl" else _PREAMBLE_LIMIT)
        sys.set_int_max_str_digits(_PREAMBLE_LIMIT)
    try:
        code, bytecode = _compile(job)
    except (SyntaxError, ValueError, RecursionError, MemoryError, OverflowError) as error:
        compiled(None)
        traceback.print_exception(error.with_traceback(None))
        return 1
    compiled(bytecode)
    if job.kind == "tester":
        importlib.import_module(".harness.tester_main", __package__).main(marshal.loads(job.code))
    if job.kind == "tested":
        importlib.import_module(".harness.program", __package__).main(code, _preamble)
    name = "solution" if job.kind == "function" else "__main__"
    return _shut_down(name, _execute(job, code, name))


def _compile(job: Job) -> tuple[types.CodeType | None, bytes]:
    if job.kind in ("cell", "tester"):
        return None, b""
    if job.bytecode:
        return marshal.loads(job.bytecode), b""
    code = compile(job.code, _FILE_NAME, "exec", dont_inherit=True)
    try:
        bytecode = marshal.dumps(code)
    except ValueError:
        return code, b""
    return code, bytecode if len(bytecode) <= MAX_BYTECODE_BYTES else b""


def _execute(job: Job, code: types.CodeType | None, name: str) -> int:
    module = sys.modules[name] = types.ModuleType(name)
    namespace = vars(module)
    if job.preamble:
        namespace.update(_preamble)
    namespace.update(__builtins__=builtins, __file__=_FILE_NAME)
    try:
        if code is None:
            _deliver(_run_cell(job.code, namespace))
        elif job.kind == "function":
            arguments = _read_arguments()
            exec(code, namespace)
            _deliver(_find_function(module, job.function)(*arguments))
        else:
            exec(code, namespace)
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return (request.code or 0) & 0xFF
        print(request.code, file=sys.stderr)
        return 1
    except BaseException as error:
        own_frame = error.__traceback__
        error = error.with_traceback(own_frame.tb_next if own_frame else None)
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    return 0


def _read_arguments() -> Any:
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)
    arguments = json.loads(sys.stdin.buffer.read(), object_hook=_with_own_keys)
    sys.set_int_max_str_digits(limit)
    return arguments


def _with_own_keys(value: dict[str, Any]) -> dict[Any, Any]:
    return dict(value["$items"]) if value.keys() == {"$items"} else value


def _find_function(module: types.ModuleType, name: str) -> Any:
    solution: Any = getattr(module, "Solution", None)
    return getattr(solution() if hasattr(solution, name) else module, name)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"the result holds a {type(value).__name__}, which is not JSON")


def _deliver(value: object) -> None:
    sys.set_int_max_str_digits(0)
    with os.fdopen(PRODUCT_FD, "w") as product:
        product.write(json.dumps(value, default=_plain, separators=(",", ":")))


def _run_cell(source: bytes, namespace: dict[str, Any]) -> dict[str, object]:
    """As a notebook does: common indentation is ignored, and a last expression is the cell's value."""
    try:
        tree = ast.parse(textwrap.dedent(source.decode(errors="surrogatepass")), _FILE_NAME)
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, _FILE_NAME, "exec"), namespace)
        if not isinstance(last, ast.Expr):
            return {}
        value = eval(compile(ast.Expression(last.value), _FILE_NAME, "eval"), namespace)
        return {} if value is None else {"text": repr(value)}
    except BaseException as error:
        trace = traceback.format_exc()
        return {"error": {"name": type(error).__name__, "value": str(error), "traceback": trace}}


def _shut_down(name: str, status: int) -> int:
    """The steps of the interpreter's own exit that a program can notice, without its cost."""
    if threading.active_count() > 1:
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flushed = _flush()
    # Dropping the program's objects runs their finalizers, which is what flushes files left open.
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    sys.modules.pop(name, None)
    gc.collect()
    return status if _flush() and flushed else 120


def _flush() -> bool:
    try:
        for stream in (sys.stdout, sys.stderr):
            if stream is not None and not getattr(stream, "closed", False):
                stream.flush()
    except Exception:
        return stream is not sys.stdout
    return True
