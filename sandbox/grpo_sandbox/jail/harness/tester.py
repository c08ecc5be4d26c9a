"""The tests' process. It runs none of the model's code, and only it can write to the report.

The report has a line of JSON for each event: `["Ready", ""]` once the tests' own code has loaded, which is
before the program starts; `["Loaded", ""]` once the program and the set-up have run; and then a verdict and
its detail for each test, in order.
"""

import __future__

import builtins
import errno
import io
import json
import os
import re
import sys
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from .handles import is_special
from .link import Link
from .operations import OPERATIONS
from .relays import Receiver
from .surroundings import Surroundings

MODULE_NAME = "test_solution"
FILE_NAME = f"{MODULE_NAME}.py"

_DETAIL_CHARACTERS = 500
# From these, the program could reach the text of the tests or their variables.
_NEVER_LENT = (types.FrameType, types.CodeType, types.TracebackType, types.ModuleType)
_READABLE = ("__name__", "__qualname__", "__doc__")
# What is private, and the ways to change what a mock has recorded.
_HIDDEN = re.compile(r"_|assert_|(configure|attach|reset)_mock|mock_|method_calls|call(ed|_count|_args)")
# What shows that tests look at the program's warnings or logs.
_RELAYS = {
    "relay_warnings": re.compile(rb"\.warns|recwarn|deprecated_call|assertWarns|catch_warnings"),
    "relay_logs": re.compile(rb"caplog|assert(No)?Logs"),
}


class Plan(NamedTuple):
    """The fields of `grpo_api.grading.Harness`, and the tests to run."""

    runner: str
    given: bytes
    node_classes: Sequence[str]
    imports: Sequence[str]
    prelude: bytes
    names: Sequence[str]
    setup: bytes
    patched: Sequence[str]
    may_skip: Sequence[str]
    stop_at_first_failure: bool
    tests: Sequence[bytes]


class _Discarded(io.TextIOBase):
    def write(self, text: str) -> int:
        return len(text)


class Tester(Link):
    def __init__(self, plan: Plan) -> None:
        super().__init__(is_tester=True)
        self.plan = plan
        self.module = sys.modules[MODULE_NAME] = types.ModuleType(MODULE_NAME)
        self.module.__file__ = FILE_NAME
        self._report = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        sys.stdout = sys.stderr = _Discarded()
        self._surroundings: Surroundings | None = None
        self._future_flags = 0
        self.source = b"\n".join((plan.prelude, plan.setup, *plan.tests))

    def ask(self, operation: str, *arguments: Any) -> Any:
        if self._surroundings and operation in OPERATIONS:
            self._surroundings.pass_on()
        try:
            return super().ask(operation, *arguments)
        except StopIteration as error:
            if operation == "next" or b"StopIteration" in self.source:
                raise
            # It would quietly end a loop of the tests, as in `all(map(function, inputs))`.
            raise RuntimeError("the program raised StopIteration") from error

    def perform(self, operation: str, arguments: Sequence[Any]) -> Any:
        """The program may use what the tests handed to it, through its public attributes."""
        if operation.endswith("attr"):
            name = arguments[1]
            is_readable = operation == "getattr" and name in _READABLE
            if type(name) is not str or (_HIDDEN.match(name) and not is_readable):
                raise AttributeError(name)
        if not self.wire.is_lent(arguments[0]) or isinstance(arguments[0], _NEVER_LENT):
            raise TypeError("the tests did not lend this object")
        if isinstance(arguments[0], type) and operation in ("setattr", "delattr"):
            raise TypeError("a class of the tests cannot be changed")
        result = OPERATIONS[operation](*arguments)
        if isinstance(result, _NEVER_LENT):
            raise AttributeError("the tests do not lend this object")
        return result

    def show_printed(self, output: str, errors: str) -> None:
        for stream, text in ((sys.stdout, output), (sys.stderr, errors)):
            if type(text) is str and text:
                stream.write(text)

    def end(self, reason: str) -> NoReturn:
        self.finish("Ended", reason)

    def report(self, event: str, detail: str = "") -> None:
        self._report.write(_to_json([event, detail[:_DETAIL_CHARACTERS]]) + "\n")
        self._report.flush()

    def finish(self, event: str, detail: str) -> NoReturn:
        self.report(event, detail)
        _exit(0)

    def fail(self, test: str, error: BaseException | None) -> None:
        """Reports a test that did not pass."""
        if isinstance(error, MemoryError):
            self.finish("MemoryLimit", explain(error))
        if isinstance(error, OSError) and error.errno == errno.EDQUOT:
            # The files that earlier tests made count towards the jail's limit.
            self.finish("OutOfFiles", explain(error))
        verdict = "WrongAnswer" if isinstance(error, AssertionError | None) else "RuntimeError"
        self.report(verdict, f"{test:.200}: {explain(error) if error else 'it was skipped or not run'}")
        if self.plan.stop_at_first_failure:
            _exit(0)

    def execute(self, source: bytes) -> None:
        code = compile(source, FILE_NAME, "exec", self._future_flags, dont_inherit=True)
        self._future_flags |= code.co_flags & __future__.annotations.compiler_flag
        exec(code, vars(self.module))

    def start(self) -> None:
        """Does first all that needs no program, so that a failure there is the fault of the tests alone."""
        try:
            for statement in self.plan.imports:
                exec(statement, {})
            self._surroundings = Surroundings(self.ask, self.plan.patched)
            self.execute(self.plan.given)
            self.execute(self.plan.prelude)
            self.report("Ready")
            self._load_program()
        except BaseException as error:
            self.finish("MemoryLimit" if isinstance(error, MemoryError) else "Ended", explain(error))
        self.report("Loaded")

    def _load_program(self) -> None:
        plan, namespace = self.plan, vars(self.module)
        self.wire.node_classes = {name: namespace[name] for name in plan.node_classes}
        for operation, sign in _RELAYS.items():
            if sign.search(self.source):
                self.ask(operation, Receiver())
        module, pairs = self.ask("load", plan.given, tuple(plan.node_classes), tuple(plan.names))
        found = dict(pairs)
        for name in plan.names:
            if name in namespace:
                continue  # A star import of the tests brought it.
            if name in found:
                namespace[name] = found[name]
                self.handles.note_name(name, found[name])
            elif hasattr(builtins, name):
                namespace[name] = None  # The builtin must not answer for the program.
        sys.modules["solution"] = _solution_module(self, module)
        self.execute(plan.setup)

    def run_statements(self) -> None:
        for test in self.plan.tests:
            try:
                self.execute(test)
            except BaseException as error:
                self.fail(test[:200].decode(errors="replace").strip(), error)
            else:
                self.report("Passed")


# Tests may patch these.
_to_json, _exit = json.JSONEncoder().encode, os._exit


def explain(error: BaseException) -> str:
    try:
        return f"{type(error).__name__}: {error}".removesuffix(": ")
    except BaseException:
        return type(error).__name__


def _solution_module(tester: Tester, program: Any) -> types.ModuleType:
    class Solution(types.ModuleType):
        def __getattr__(self, name: str) -> Any:
            if is_special(name):
                raise AttributeError(name)
            value = tester.ask("getattr", program, name)
            tester.handles.note_name(name, value)
            return value

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(program, name, value)

        def __delattr__(self, name: str) -> None:
            delattr(program, name)

    # A star import brings nothing: the tests already have those of the program's names that they may use.
    return Solution("solution")
