"""Finds the test functions of a pytest file, as pytest would, without running the file."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from grpo_trainer.rewards.code.problems import BadRowError
from grpo_trainer.rewards.code.statements import Function, Statement, dotted

_FIXTURES = {
    *("caplog", "capsys", "capsysbinary", "capteesys", "monkeypatch", "pytestconfig", "record_property"),
    *("recwarn", "request", "subtests", "tmp_path", "tmp_path_factory", "tmpdir", "tmpdir_factory"),
    "capfd",
}
_LEAVES_OUT = re.compile(r"(?:^|\.)(?:skip|skipTest|SkipTest|xfail|expectedFailure)$")
_MAY_LEAVE_OUT = re.compile(r"(?:^|\.)(?:skipif|skipIf|skipUnless)$")
# A condition that uses only these does not depend on the program.
_NEUTRAL = {"sys", "os", "platform", "shutil", "importlib", "hasattr", "pytest", "unittest"}


class TestFunction(NamedTuple):
    name: str
    """As in pytest's ids: `test_small` or `TestAdd::test_small`."""
    node: Function
    marks: list[ast.expr]
    """Its decorators, those of its classes, and the file's `pytestmark`."""

    @property
    def is_left_out(self) -> bool:
        """Whether the file skips it, or expects it to fail, whatever happens."""
        first = self._first_statement
        opening: ast.expr | None = None
        if isinstance(first, ast.Expr):
            opening = first.value
        elif isinstance(first, ast.Raise):
            opening = first.exc
        return any(node and _LEAVES_OUT.search(dotted(node)) for node in (*self.marks, opening))

    @property
    def may_skip(self) -> bool:
        """Whether the file skips it on a condition that the program has no say in, and in no other way."""
        conditions: list[ast.AST] = [mark for mark in self.marks if _MAY_LEAVE_OUT.search(dotted(mark))]
        skips = _skips(self.node.body)
        if isinstance(first := self._first_statement, ast.If) and (guarded := _skips([first])):
            conditions.append(first.test)
            skips -= guarded
        names = {node.id for each in conditions for node in ast.walk(each) if isinstance(node, ast.Name)}
        return bool(conditions) and not skips and names <= _NEUTRAL

    @property
    def _first_statement(self) -> ast.stmt:
        has_docstring = ast.get_docstring(self.node) is not None
        return self.node.body[1 if has_docstring and len(self.node.body) > 1 else 0]


def _skips(body: Sequence[ast.stmt]) -> int:
    calls = (node for each in body for node in ast.walk(each) if isinstance(node, ast.Call))
    return sum(bool(_LEAVES_OUT.search(dotted(call))) for call in calls)


def find_tests(statements: Sequence[Statement]) -> list[TestFunction]:
    body = [statement.node for statement in statements]
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    return list(_collect(body, "", [], classes))


def _collect(
    body: Sequence[ast.stmt], prefix: str, marks: list[ast.expr], classes: dict[str, ast.ClassDef]
) -> Iterator[TestFunction]:
    if (switch := _assigned(body, "__test__")) and ast.unparse(switch) == "False":
        return
    if own := _assigned(body, "pytestmark"):
        marks = marks + (own.elts if isinstance(own, ast.List | ast.Tuple) else [own])
    # A later definition replaces an earlier one.
    for name, node in {n.name: n for n in body if isinstance(n, Function | ast.ClassDef)}.items():
        if isinstance(node, ast.ClassDef):
            lineage = _lineage(node, classes)
            members = [member for each in lineage for member in each.body]
            is_case = any(dotted(base).endswith("TestCase") for each in lineage for base in each.bases)
            has_init = any(isinstance(each, Function) and each.name == "__init__" for each in members)
            if is_case or (name.startswith("Test") and not has_init):
                yield from _collect(members, f"{prefix}{name}::", marks + node.decorator_list, classes)
        elif name.startswith("test") and not _fixture_names(node):
            yield TestFunction(prefix + name, node, marks + node.decorator_list)


def _assigned(body: Sequence[ast.stmt], name: str) -> ast.expr | None:
    values = [n.value for n in body if isinstance(n, ast.Assign) and dotted(n.targets[0]) == name]
    return values[-1] if values else None


def _lineage(node: ast.ClassDef, classes: dict[str, ast.ClassDef]) -> list[ast.ClassDef]:
    """The class after those of its ancestors that the file defines."""
    others = {name: each for name, each in classes.items() if each is not node}
    parents = [others[name] for name in map(dotted, reversed(node.bases)) if name in others]
    return [*(each for parent in parents for each in _lineage(parent, others)), node]


def _fixture_names(node: Function) -> set[str]:
    for decorator in node.decorator_list:
        if dotted(decorator).endswith("fixture"):
            keywords = decorator.keywords if isinstance(decorator, ast.Call) else []
            return {
                node.name,
                *(ast.unparse(each.value).strip("'") for each in keywords if each.arg == "name"),
            }
    return set()


def check_arguments(tests: Sequence[TestFunction], statements: Sequence[Statement], where: str) -> None:
    """Raises for a test that pytest could not call, which would count as every program's failure."""
    functions = [node for each in statements for node in each.nodes if isinstance(node, Function)]
    if any(node.name == "pytest_generate_tests" for node in functions):
        return
    fixtures = _FIXTURES.union(*map(_fixture_names, functions))
    for test in tests:
        given = [_parameters(mark, f"{test.name} of {where}") for mark in test.marks]
        if any(names is None for names in given):
            continue
        signature = test.node.args
        arguments = [each.arg for each in signature.args[: len(signature.args) - len(signature.defaults)]]
        wanted = set(arguments[1:] if "::" in test.name else arguments)
        parameters = {name for names in given for name in names or ()}
        if missing := wanted - parameters - fixtures:
            raise BadRowError(
                f"{test.name} of {where} needs the fixture {min(missing)!r}, which neither the file nor "
                "pytest has. Define it in the file, or leave the row out"
            )
        if unused := parameters - {each.arg for each in signature.args + signature.kwonlyargs} - fixtures:
            raise BadRowError(
                f"{test.name} of {where} has no argument {min(unused)!r} to parametrize. Add it"
            )


def _parameters(mark: ast.expr, where: str) -> list[str] | None:
    """The arguments that a decorator supplies, or None if that cannot be seen."""
    if not dotted(mark).endswith("parametrize"):
        return [] if "mark." in dotted(mark) else None
    if not isinstance(mark, ast.Call) or len(mark.args) < 2:
        return None
    try:
        listed = ast.literal_eval(mark.args[0])
        names = listed.replace(",", " ").split() if isinstance(listed, str) else list(listed)
    except (ValueError, TypeError):
        return None
    if len(names) <= 1:
        return names
    for row in getattr(mark.args[1], "elts", ()):
        is_literal = isinstance(row, ast.Tuple) and not any(
            isinstance(each, ast.Starred) for each in row.elts
        )
        if is_literal and len(row.elts) != len(names):
            raise BadRowError(f"{where} has {len(row.elts)} values for {len(names)} parameters. Fix the row")
    return names
