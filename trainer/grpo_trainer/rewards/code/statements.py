"""Tests that are Python code, as top-level statements, and what can be seen of them without running them."""

import ast
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from grpo_trainer.rewards.code.problems import BadRowError

PROGRAM_MODULE = "solution"
Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

_CHECKING_CALL = re.compile(r"(?:^|\.)(?:assert\w*|raises|warns|fail)$")


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    text: str

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """All that is in it but literals, of which there may be a great many."""
        found: list[ast.AST] = [self.node]
        for node in found:
            children = node.elts if isinstance(node, ast.List | ast.Tuple) else ast.iter_child_nodes(node)
            found += [child for child in children if not isinstance(child, ast.Constant)]
        return found

    @cached_property
    def calls(self) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call)]

    @cached_property
    def reads(self) -> set[str]:
        return {n.id for n in self.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}

    @cached_property
    def assigns(self) -> set[str]:
        return {n.id for n in self.nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}

    @property
    def defines(self) -> str | None:
        return self.node.name if isinstance(self.node, Definition) else None

    @property
    def checks(self) -> bool:
        """Whether it holds anything that fails a test."""
        return any(isinstance(node, ast.Assert | ast.Raise) for node in self.nodes) or any(
            _CHECKING_CALL.search(dotted(call.func)) for call in self.calls
        )

    @property
    def imports_program(self) -> bool:
        return any(PROGRAM_MODULE in modules_of(node) for node in self.nodes)

    @property
    def called(self) -> str:
        """The name of the function, if the statement is nothing but a call."""
        is_call = isinstance(self.node, ast.Expr) and isinstance(self.node.value, ast.Call)
        return dotted(self.calls[0].func) if is_call else ""


def parse(source: str, where: str) -> list[Statement]:
    """The statements that run when the source is imported, so without `if __name__ == "__main__"`."""
    return [each for each in parse_script(source, where) if not is_main_block(each.node)]


def parse_script(source: str, where: str) -> list[Statement]:
    try:
        lines = source.removeprefix("\ufeff").encode().splitlines()
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(b"\n".join(lines).decode())
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise syntax_error(where, error) from None
    return [Statement(node, _text(lines, node)) for node in tree.body]


def syntax_error(where: str, error: BaseException) -> BadRowError:
    cause = str(error)
    if isinstance(error, SyntaxError):
        cause = f"{error.msg}: {error.text.strip()!r:.60}" if error.text else error.msg
    return BadRowError(f"{where} is not valid Python ({cause}). Fix the row or leave it out")


def _text(lines: list[bytes], node: ast.stmt) -> str:
    first = min([node.lineno, *(each.lineno for each in getattr(node, "decorator_list", ()))])
    own = lines[first - 1 : node.end_lineno]
    own[-1] = own[-1][: node.end_col_offset]
    own[0] = own[0][node.col_offset :]
    return b"\n".join(own).decode()


def join(statements: Iterable[Statement]) -> str:
    return "".join(f"{statement.text}\n" for statement in statements)


def is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def dotted(node: ast.AST) -> str:
    """`pytest.mark.skip` for that expression or a call of it. Parts that are not names are empty."""
    if isinstance(node, ast.Call):
        return dotted(node.func)
    if isinstance(node, ast.Attribute):
        return f"{dotted(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def modules_of(node: ast.AST) -> list[str]:
    """The top-level modules that a node imports."""
    if isinstance(node, ast.Import):
        return [alias.name.partition(".")[0] for alias in node.names]
    return [(node.module or "").partition(".")[0]] if isinstance(node, ast.ImportFrom) else []


def required_imports(node: ast.AST) -> Iterator[str]:
    """The imports at any depth that must work: not those of the program, or under `try` or `if`."""
    if isinstance(node, Import):
        if not {PROGRAM_MODULE, "__future__"} & set(modules_of(node)):
            yield ast.unparse(node)
    elif not isinstance(node, ast.Try | ast.If):
        for child in getattr(node, "body", ()):
            yield from required_imports(child)
