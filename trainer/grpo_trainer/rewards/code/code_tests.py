"""Reads tests that are Python code: a list of assertions, a `check` function, or a pytest file."""

import ast
import contextlib
import io
import re
import textwrap
import tokenize
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_api.grading import MAX_CODE_TESTS_BYTES, MAX_TESTS, MIB, Case, Suite
from grpo_api.rewards import Reward
from grpo_trainer.rewards.code import pytest_files
from grpo_trainer.rewards.code.harnesses import CodeTests, make_harness, program_names
from grpo_trainer.rewards.code.problems import BadRowError, Problem, limits_of, row_language, structured
from grpo_trainer.rewards.code.statements import (
    PROGRAM_MODULE,
    Definition,
    Function,
    Import,
    Statement,
    is_main_block,
    join,
    parse,
    parse_script,
)

_KEYS = ("pytest", "test", "test_list", "test_cases", "tests", "unit_tests", "test_code", "functional")
_SETUP_KEYS = ("import_prefix", "test_imports", "test_setup_code", "test_setup")
_LOOKS_LIKE_TESTS = re.compile(r"\bassert|^\s*(?:def|class|import|from) ", re.MULTILINE)
_RUNNERS = ("pytest.main", "unittest.main")


def read_problem(reward: Reward, row: Mapping[str, Any], *, stop_early: bool) -> Problem | None:
    """Reads a row's tests, whose cell has been through `cell_value`. Returns None if they are not code."""
    column = reward.data_column or ""
    info = row[column]
    code = _code_in(info, column)
    if code is None:
        return None
    where = f"column {column!r}"
    if (language := row_language(reward, row, info)) != "python":
        raise BadRowError(
            f"{where} holds tests that are code, so the language must be python, not {language!r}"
        )
    size = len(code) if isinstance(code, str) else sum(map(len, code))
    if size > MAX_CODE_TESTS_BYTES:
        raise BadRowError(f"{where} holds over {MAX_CODE_TESTS_BYTES // MIB} MiB of code. Keep fewer tests")
    parent = cell_value(row.get(column.rpartition(".")[0]), column) if "." in column else None
    tests = _read(code, [place for place in (info, parent, row) if isinstance(place, Mapping)], where)
    if len(tests.cases) > MAX_TESTS:
        raise BadRowError(f"{where} holds {len(tests.cases)} tests. Keep at most {MAX_TESTS}")
    harness = make_harness(tests, where)
    suite = Suite(
        tests=[Case(input=case.encode()) for case in tests.cases],
        harness=harness,
        limits=limits_of(reward),
        stop_at_first_failure=stop_early,
    )
    return Problem((suite,), names=program_names(tests, harness))


def cell_value(cell: Any, column: str) -> Any:
    """What JSON text holds. Other text stays as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{", '"', "(")):
        with contextlib.suppress(BadRowError):
            return _printed_array(cell) or structured(cell, column)
    return cell


def _printed_array(text: str) -> list[str] | None:
    """Strings with no commas between them, which is how `Dataset.to_csv` and pandas write an Arrow list."""
    if not re.match(r"""\s*\[\s*['"]""", text) or not re.search(r"""['"]\s+['"]""", text):
        return None
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):
        tokens = [
            each
            for each in tokenize.generate_tokens(io.StringIO(text.strip()).readline)
            if each.string.strip()
        ]
        if all(each.type == tokenize.STRING for each in tokens[1:-1]):
            return [ast.literal_eval(each.string) for each in tokens[1:-1]]
    return None


def _code_in(info: Any, column: str) -> str | list[str] | None:
    if isinstance(info, Mapping):
        # Arrow gives every row the fields of all rows, as None.
        cases = info.get("test_cases")
        has_cases = isinstance(cases, list | tuple) and any(isinstance(case, Mapping) for case in cases)
        if has_cases or info.get("inputs") or info.get("input"):
            return None
        found = (_code_in(cell_value(info.get(key), column), column) for key in _KEYS)
        return next(filter(None, found), None)
    if isinstance(info, str):
        is_broken_json = re.match(r"""\s*[\[{]\s*["'{]""", info)
        return info if _LOOKS_LIKE_TESTS.search(info) and not is_broken_json else None
    if isinstance(info, list | tuple) and info and all(isinstance(item, str) for item in info):
        return list(info)
    return None


def _beside(places: Sequence[Mapping[str, Any]], key: str) -> Any:
    """A field of the tests' own object, of the one around it, or of the row. An empty cell may be NaN."""
    cells = (place.get(key) for place in places)
    return next((cell for cell in cells if isinstance(cell, str | list | tuple) and len(cell)), None)


def _read(code: str | list[str], places: Sequence[Mapping[str, Any]], where: str) -> CodeTests:
    setup = []
    for key in _SETUP_KEYS:
        value = cell_value(_beside(places, key), key) or []
        for text in value if isinstance(value, list | tuple) else [value]:
            setup += parse(_outdent(str(text)), repr(key))
    if isinstance(code, str):
        items = [[each] for each in parse_script(_outdent(code), where)]
    else:
        items = [parse_script(_outdent(item), f"test {n} of {where}") for n, item in enumerate(code, 1)]
    statements = [each for item in items for each in item if not is_main_block(each.node)]
    entry_point = _beside(places, "entry_point")
    checkers = _checkers(setup + statements)
    functions = pytest_files.find_tests(statements)
    has_check = any(_is_check(each) for each in statements)
    if has_check and entry_point and not any(each.name in checkers for each in functions):
        return _check_function(setup + statements, str(entry_point).strip(), _beside(places, "prompt"), where)
    is_script = all(each.name in {name for other in statements for name in other.reads} for each in functions)
    if functions and not (is_script and any(_is_test([each], set()) for each in statements)):
        return _pytest_file(setup + statements, functions, where)
    if not any(_is_test([each], checkers) for each in statements):
        # A script may keep its assertions for when it is run.
        items = [[each for statement in item for each in _unguarded(statement, where)] for item in items]
        if isinstance(code, str):
            items = [[each] for item in items for each in item]
    if any(_is_test(item, checkers) for item in items):
        return _assertions(setup, items, checkers)
    if has_check:
        raise BadRowError(f"{where} has a check function, but no `entry_point` names what to check. Add one")
    raise BadRowError(
        f"{where} holds code with no test in it. Store assertions, a `check` function with an `entry_point`, "
        "or a pytest file with `test_` functions"
    )


def _outdent(code: str) -> str:
    """Only where the first line is indented, since dedent also changes blank lines within strings."""
    return textwrap.dedent(code) if code.lstrip("\r\n").startswith((" ", "\t")) else code


def _unguarded(statement: Statement, where: str) -> list[Statement]:
    if isinstance(statement.node, ast.If) and is_main_block(statement.node):
        return parse("\n".join(map(ast.unparse, statement.node.body)), where)
    return [statement]


def _is_check(statement: Statement) -> bool:
    node = statement.node
    return isinstance(node, ast.FunctionDef) and node.name == "check" and len(node.args.args) == 1


def _checkers(statements: Sequence[Statement]) -> set[str]:
    """The functions that can fail a test, themselves or through another."""
    found: set[str] = set()
    functions = {each.node.name: each for each in statements if isinstance(each.node, Function)}
    while more := {
        name for name, each in functions.items() if name not in found and (each.checks or each.reads & found)
    }:
        found |= more
    return found


def _is_test(item: Sequence[Statement], checkers: set[str]) -> bool:
    return any(
        not isinstance(each.node, Definition | ast.Assign)
        and not is_main_block(each.node)
        and (each.checks or each.reads & checkers)
        for each in item
    )


def _assertions(setup: list[Statement], items: Sequence[list[Statement]], checkers: set[str]) -> CodeTests:
    """An item that checks nothing prepares the test after it."""
    cases: list[list[Statement]] = []
    waiting: list[Statement] = []
    together = False
    for item in items:
        if not _is_test(item, checkers):
            waiting += item
            continue
        if cases:
            together |= bool(waiting)
        else:
            setup, waiting = setup + waiting, []
        cases.append(waiting + item)
        waiting = []
    # What any item imports or defines is there for all, unless another item defines it differently.
    statements = [each for case in cases for each in case]
    defined = [each.defines for each in statements]
    for each in statements:
        is_plain = isinstance(each.node, Definition) and defined.count(each.defines) == 1
        is_plain = is_plain and not each.reads & {name for other in statements for name in _variables(other)}
        if is_plain or (isinstance(each.node, Import) and not each.imports_program):
            setup = [*setup, each]
    cases = [[each for each in case if each not in setup] for case in cases]
    shared = {name for each in setup if not isinstance(each.node, Definition) for name in each.assigns}
    shared |= {name for case in cases for each in case for name in _variables(each)}
    for case in cases:
        own = {name for each in case for name in each.assigns | _variables(each)}
        together |= any(each.reads & (shared - own) for each in case)
    statements = [each for case in cases for each in case]
    return CodeTests("Statements", setup, list(map(join, cases)), statements, together=together)


def _variables(statement: Statement) -> set[str]:
    if isinstance(statement.node, ast.ImportFrom):
        return (
            {alias.asname or alias.name for alias in statement.node.names}
            if statement.imports_program
            else set()
        )
    return set() if isinstance(statement.node, Definition) else statement.assigns


def _check_function(statements: list[Statement], entry_point: str, prompt: Any, where: str) -> CodeTests:
    if not re.fullmatch(r"[^\W\d]\w*(?:(?:\(\))?\.[^\W\d]\w*)*", entry_point):
        raise BadRowError(
            f"`entry_point` is {entry_point!r:.60}. Store a name, such as add or Solution().add"
        )
    if "check" not in _checkers(statements):
        raise BadRowError(f"the check function of {where} asserts nothing. Fix the row or leave it out")
    root = re.split(r"\W", entry_point)[0]
    taken = parse(f"from {PROGRAM_MODULE} import {root}", "`entry_point`")
    # Through the module, since the entry point may itself be called `check`.
    call = parse(f"check(__import__({PROGRAM_MODULE!r}).{entry_point})", "`entry_point`")
    setup = [
        each for each in statements if each.called != "check" and (each.defines != root or _is_check(each))
    ]
    if root != "check":
        first_use = next((at for at, each in enumerate(setup) if root in each.reads), len(setup))
        setup[first_use:first_use] = taken
    return CodeTests("Statements", setup, [join(call)], taken, _helpers(prompt, root))


def _helpers(prompt: Any, root: str) -> list[Statement]:
    """What a prompt that is code imports and defines, without what it leaves for the model to write."""
    if not isinstance(prompt, str):
        return []
    # It may stop after a signature.
    for ending in ("", "\n" + " " * 64 + "pass"):
        with contextlib.suppress(BadRowError):
            return [
                each
                for each in parse(prompt + ending, "`prompt`")
                if isinstance(each.node, Import | Definition | ast.Assign)
                and root not in {each.defines, *(() if each.defines else each.reads)}
                and not any(map(_is_stub, each.nodes))
            ]
    return []


def _is_stub(node: ast.AST) -> bool:
    return isinstance(node, Function) and all(
        isinstance(each, ast.Pass) or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in node.body
    )


def _pytest_file(
    statements: list[Statement], functions: list[pytest_files.TestFunction], where: str
) -> CodeTests:
    # A file that runs its own tests at the end would lose them all to one failure.
    runners = {*_RUNNERS, *(each.name for each in functions)}
    statements = [each for each in statements if each.called not in runners]
    counted = [each for each in functions if not each.is_left_out]
    if not counted:
        raise BadRowError(f"{where} skips every one of its tests. Fix the row or leave it out")
    pytest_files.check_arguments(counted, statements, where)
    may_skip = [each.name for each in counted if each.may_skip]
    return CodeTests("Pytest", statements, [each.name for each in counted], may_skip=may_skip)
