"""What a block of Python or C++ defines, needs and does, read from its text."""

import ast
import builtins
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

_BUILTINS = set(dir(builtins))
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "sympy", "sortedcontainers", "pytest"}
_PYTHON_DEFINITION = re.compile(r"^[ \t]*+(?:async )?(?:def|class) +(\w+)", re.MULTILINE)
_PYTHON_STATEMENT = re.compile(r"^(?:def|class|import|from) +\w", re.MULTILINE)
_PYTHON_READS = re.compile(r"\binput\(|\bstdin\b|\bfileinput\b|\b(?:open|read)\(0")
_PYTHON_WRITES = re.compile(r"\b(?:print|stdout|write|writelines)\b")
_TRANSCRIPT = re.compile(r"\s*+(?:#[^\n]*+\s++)*+(?:>>>|\$ |In \[\d+\]|Traceback )")

_CPP_PROSE = re.compile(r"//[^\n]*+|/\*.*?(?:\*/|\Z)|\"(?:\\.|[^\"\\\n])*+\"?|'(?:\\.|[^'\\\n])'", re.DOTALL)
_CPP_FUNCTION = re.compile(r"\b(\w++)\s*+\((?:[^;{}()]|\([^;{}()]*+\))*+\)[\w\s:<>&*-]{0,80}+\{")
_CPP_TYPE = re.compile(r"\b(?:class|struct)\s++(\w++)[^;{}()]{0,200}+\{")
_CPP_USE = re.compile(r"\b\w++(?=\s*+\()|\b[A-Z]\w++")
_CPP_VARIABLE = re.compile(r"\b(\w++)\s*+=(?!=)|#\s*+define\s++(\w++)")
_CPP_KEYWORDS = {"if", "for", "while", "switch", "catch", "operator", "constexpr"}
_CPP_READS = re.compile(r"\b(?:w?cin|stdin|scanf\w*|getchar\w*|gets|read|ifstream|fopen)\b")
_CPP_WRITES = re.compile(r"\b(?:cout|stdout|printf|puts|putchar\w*|write|ofstream|fprintf)\b")

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


@dataclass(frozen=True)
class Outline:
    """What a block of code offers, needs and does."""

    defines: frozenset[str] = frozenset()
    """Its functions, classes and methods."""
    variables: frozenset[str] = frozenset()
    needs: frozenset[str] = frozenset()
    """The names that it uses and does not provide."""
    reads: bool = False
    writes: bool = False
    runs: bool = False
    """It does something when started, beyond defining things."""
    is_whole_file: bool = False
    """It reads input, and has headers or `import *`, which may provide any name that it needs."""

    @property
    def is_code(self) -> bool:
        return bool(self.defines) or self.reads or self.writes


def python_outline(code: str) -> Outline:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return _broken_python_outline(code)
    nodes = list(ast.walk(tree))
    loaded = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    from_libraries, from_elsewhere = _imports(nodes)
    provided = stored | from_libraries | _BUILTINS | {node.arg for node in nodes if isinstance(node, ast.arg)}
    provided |= {node.name for node in nodes if isinstance(node, _Definition) and not _is_stub(node)}
    words = loaded | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    reads = any(map(_opens_input, nodes)) or bool(words & {"stdin", "__stdin__", "fileinput"})
    # An example often has a variable that is named `input`.
    reads = (reads or "input" in loaded - stored) and not any(map(_supplies_input, nodes))
    return Outline(
        frozenset(_definitions(tree)),
        frozenset(stored),
        frozenset((loaded | from_elsewhere) - provided),
        reads=reads,
        writes=bool(words & {"print", "stdout", "write", "writelines"}),
        runs=any(not isinstance(node, _Definition | ast.Import | ast.ImportFrom) for node in tree.body),
        is_whole_file=reads and "*" in from_libraries,
    )


def _imports(nodes: list[ast.AST]) -> tuple[set[str], set[str]]:
    """The names taken from libraries, and from other modules, such as `add` in `solution.add`."""
    from_libraries, from_elsewhere = set(), set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                module = (node.module or "") if isinstance(node, ast.ImportFrom) else alias.name
                if module.partition(".")[0] in _LIBRARIES:
                    from_libraries.add(alias.asname or alias.name)
                else:
                    from_elsewhere |= {alias.name, alias.asname or alias.name}
    return from_libraries, from_elsewhere | {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id in from_elsewhere
    }


def _broken_python_outline(code: str) -> Outline:
    """A program with a syntax error is still a program. A transcript or a few loose lines are not."""
    reads, writes = bool(_PYTHON_READS.search(code)), bool(_PYTHON_WRITES.search(code))
    if _TRANSCRIPT.match(code) or not (_PYTHON_STATEMENT.search(code) or (reads and writes)):
        return Outline()
    return Outline(frozenset(_PYTHON_DEFINITION.findall(code)), reads=reads, writes=writes, runs=True)


def _definitions(scope: ast.Module | ast.ClassDef) -> Iterator[str]:
    for node in scope.body:
        if isinstance(node, ast.ClassDef) and not _is_stub(node):
            yield node.name
            yield from _definitions(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not _is_stub(node):
            is_loose_method = isinstance(scope, ast.Module) and [a.arg for a in node.args.args[:1]] == [
                "self"
            ]
            if not is_loose_method and not node.name.startswith("__"):
                yield node.name
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda):
            yield from (target.id for target in node.targets if isinstance(target, ast.Name))


def _is_stub(node: ast.stmt) -> bool:
    """Whether it holds nothing but `...`, `pass` or text, as in a block that says "as above"."""
    if isinstance(node, _Definition):
        return all(map(_is_stub, node.body))
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _opens_input(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("input")):
            return True
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [ast.Constant(file), *_]):
            return name in ("open", "read", "fdopen", "FileIO") and file in (0, "/dev/stdin", "input.txt")
    return False


def _supplies_input(node: ast.AST) -> bool:
    """As `sys.stdin = StringIO("1 2")` does."""
    match node:
        case ast.Assign(
            [ast.Attribute(attr="stdin")], ast.Call(args=[ast.Constant(str()) | ast.Name()]) as call
        ):
            return ast.unparse(call.func).endswith("StringIO")
    return False


def cpp_outline(code: str) -> Outline:
    code = _CPP_PROSE.sub(" ", code)
    defines = frozenset({*_CPP_FUNCTION.findall(code), *_CPP_TYPE.findall(code)} - _CPP_KEYWORDS)
    reads = bool(_CPP_READS.search(code))
    variables = frozenset(assigned or macro for assigned, macro in _CPP_VARIABLE.findall(code))
    return Outline(
        defines,
        variables,
        frozenset(_CPP_USE.findall(code)) - defines - variables,
        reads=reads,
        writes=bool(_CPP_WRITES.search(code)),
        runs="main" in defines,
        is_whole_file=reads and "main" in defines and "#include" in code,
    )
