"""Divides tests that are Python code into what the sandbox's two processes get."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal

from grpo_api.grading import Harness
from grpo_trainer.rewards.code import names
from grpo_trainer.rewards.code.problems import BadRowError
from grpo_trainer.rewards.code.statements import (
    PROGRAM_MODULE,
    Function,
    Import,
    Statement,
    dotted,
    join,
    modules_of,
    parse,
    required_imports,
)

_DOTTED_NAME = re.compile(r"\w+(?:\.\w+)+")
_PATCHING = re.compile(r"(?:^|\.)(?:patch|patch\.object|setattr)$")
_CHANGES_ENVIRONMENT = re.compile(r"\b(?:environ|setenv|delenv|chdir)\b")


@dataclass(frozen=True)
class CodeTests:
    """One row's tests, in whichever form it had them."""

    runner: Literal["Statements", "Pytest"]
    setup: list[Statement]
    """What runs before the tests. For pytest, the whole file."""
    cases: list[str]
    """Each test's code, or for pytest its name."""
    statements: list[Statement] = field(default_factory=list)
    """Those of the cases."""
    prompt: list[Statement] = field(default_factory=list)
    """Code that the model was shown."""
    together: bool = True
    may_skip: list[str] = field(default_factory=list)


def make_harness(tests: CodeTests, where: str) -> Harness:
    future = [each for each in tests.prompt + tests.setup if "__future__" in modules_of(each.node)]
    prompt = [each for each in tests.prompt if each not in future]
    setup = [each for each in tests.setup if each not in future]
    everything = [*future, *prompt, *setup, *tests.statements]
    used = names.resolve(everything, where)
    # Only the tests decide what is asked of the program: a prompt's annotations may name what it lacks.
    asked = used.of_program & {name for each in setup + tests.statements for name in each.reads}
    if not asked and not any(each.imports_program for each in everything):
        raise BadRowError(
            f"the tests of {where} use nothing of the program, so any program would pass. "
            "Remove the solution from them, or leave the row out"
        )
    implied = parse("\n".join(used.imports), where)

    def needs_program(statement: Statement) -> bool:
        return statement.imports_program or bool(statement.reads & asked)

    nodes = [each for each in prompt + setup if _is_node_class(each.node) and not needs_program(each)]
    shared = [each for each in setup if each in nodes or _is_shared_import(each)]
    given = [*future, *implied, *prompt, *_self_contained(shared, everything)]
    setup = [each for each in setup if each not in given or each not in nodes]
    prelude = list(takewhile(lambda each: not needs_program(each), setup))
    return Harness(
        runner=tests.runner,
        given=join(given).encode(),
        node_classes=[each.defines for each in nodes if each.defines and each in given],
        imports=list(dict.fromkeys(_imports(implied + everything))),
        prelude=join(prelude).encode(),
        names=sorted(asked),
        setup=join(setup[len(prelude) :]).encode(),
        patched=sorted(set(_patched(everything))),
        may_skip=tests.may_skip,
        together=tests.together,
    )


def program_names(tests: CodeTests, harness: Harness) -> frozenset[str]:
    """The names that the tests take from the program, by importing them or by leaving them undefined."""
    nodes = [node for each in tests.setup + tests.statements for node in each.nodes]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == PROGRAM_MODULE]
    imported = {alias.name for node in imports for alias in node.names} - {"*"}
    reached = {n.attr for n in nodes if isinstance(n, ast.Attribute) and dotted(n.value) == PROGRAM_MODULE}
    return frozenset({*harness.names, *imported, *reached})


def _is_shared_import(statement: Statement) -> bool:
    """Programs were written for one file with the tests, and so may rely on what those import."""
    for_tests_only = {PROGRAM_MODULE, "pytest", "unittest"}
    return isinstance(statement.node, Import) and not for_tests_only & set(modules_of(statement.node))


def _is_node_class(node: ast.stmt) -> bool:
    """Whether this is a class that only holds what it is given, such as ListNode, and so is no secret."""
    if not isinstance(node, ast.ClassDef) or node.name.startswith("Test"):
        return False
    if any(dotted(base) != "object" for base in node.bases):
        return False
    methods = [each for each in node.body if isinstance(each, Function)]
    takes_fields = any(each.name == "__init__" and len(each.args.args) > 1 for each in methods)
    is_dataclass = any(dotted(each).endswith("dataclass") for each in node.decorator_list)
    has_own_methods = any(not each.name.startswith("__") or each.name == "__call__" for each in methods)
    return node.name.endswith("Node") or ((takes_fields or is_dataclass) and not has_own_methods)


def _self_contained(shared: Sequence[Statement], everything: Sequence[Statement]) -> list[Statement]:
    """Without the classes that use a variable or a function of the tests, which the program does not get."""
    private = {each.defines for each in everything if each not in shared and each.defines}
    private |= {name for each in everything if isinstance(each.node, ast.Assign) for name in each.assigns}

    def is_usable(statement: Statement) -> bool:
        own = statement.assigns | {node.arg for node in statement.nodes if isinstance(node, ast.arg)}
        return not (statement.reads - own - {statement.defines}) & private

    return list(filter(is_usable, shared))


def _imports(statements: Sequence[Statement]) -> Iterator[str]:
    for statement in statements:
        yield from required_imports(statement.node)
        for call in statement.calls:
            module = getattr(call.args[0], "value", None) if call.args else None
            if dotted(call).endswith("importorskip") and isinstance(module, str) and module != PROGRAM_MODULE:
                yield f"__import__({module!r})"


def _patched(statements: Sequence[Statement]) -> Iterator[str]:
    """The dotted names that the tests may replace. Those within the program need no help to be replaced."""
    for statement in statements:
        targets = [
            dotted(n)
            for n in statement.nodes
            if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
        ]
        for call in statement.calls:
            if _PATCHING.search(dotted(call)):
                parts = [
                    str(each.value) if isinstance(each, ast.Constant) else dotted(each) for each in call.args
                ]
                names_whole_target = call.args and isinstance(call.args[0], ast.Constant)
                targets.append(".".join(parts[: 1 if names_whole_target else 2]))
        for target in targets:
            is_elsewhere = target.startswith((f"{PROGRAM_MODULE}.", "self.", "sys.stdout", "sys.stderr"))
            if _DOTTED_NAME.fullmatch(target) and not is_elsewhere:
                yield target
        if _CHANGES_ENVIRONMENT.search(statement.text):
            yield "os.environ"
