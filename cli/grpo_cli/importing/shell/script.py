"""Follows a script's assignments and branches, and lists the commands that it would start."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from grpo_cli.importing.shell.conditions import holds
from grpo_cli.importing.shell.parser import DECLARATIONS, parse
from grpo_cli.importing.shell.syntax import (
    Block,
    Case,
    Chain,
    Command,
    Function,
    Group,
    If,
    Loop,
    Negation,
    ScriptError,
    Statement,
)
from grpo_cli.importing.shell.unknowns import unknown, why_unknown
from grpo_cli.importing.shell.variables import Variables
from grpo_cli.importing.shell.words import NAME

_MOST_COMMANDS = 20_000
_SETTERS = ("read", "readarray", "mapfile", "getopts", "let")


@dataclass(frozen=True)
class Call:
    """This is a command that may be started. Its words may hold the marks of `unknowns`."""

    words: tuple[str, ...]
    line: int


@dataclass(frozen=True)
class Script:
    calls: tuple[Call, ...]
    exported: tuple[str, ...]
    read: frozenset[str]
    taken_as_unset: tuple[str, ...]


@dataclass(frozen=True)
class _Undecided:
    """A statement ends so if only running it would tell whether it succeeds."""

    reason: str | None = None
    """The value that is missing, with the fix, if one is to blame."""


_Status = bool | _Undecided


class _Walk:
    def __init__(self, given: Mapping[str, str]) -> None:
        self.variables = Variables(given)
        self.calls: list[Call] = []
        self.exported: dict[str, None] = {}
        self._functions: dict[str, Statement] = {}
        self._commands_left = _MOST_COMMANDS

    def block(self, block: Block) -> _Status:
        statuses = [self._statement(statement) for statement in block]
        return statuses[-1] if statuses else True

    def _perhaps(self, cause: str, status: _Undecided, *branches: Callable[[], object]) -> _Undecided:
        """Follows each branch from the same start. What any of them changes is unknown afterwards."""
        variables = self.variables
        before, arguments = variables.values, variables.arguments
        changed: set[str] = set()
        for branch in branches:
            variables.values, variables.arguments = dict(before), arguments
            branch()
            names = before.keys() | variables.values.keys()
            changed |= {name for name in names if before.get(name) != variables.values.get(name)}
        variables.values, variables.arguments = before, arguments
        for name in changed:
            if status.reason:
                variables.values[name] = (unknown(status.reason),)
            else:
                variables.forget(name, cause)
        return status

    def _branch(self, status: _Status, then: Block, otherwise: Block, line: int) -> _Status:
        if isinstance(status, bool):
            return self.block(then if status else otherwise)
        cause = f"depends on the condition on line {line}, which is not worked out here"
        return self._perhaps(cause, status, lambda: self.block(then), lambda: self.block(otherwise))

    def _chain(self, chain: Chain) -> _Status:
        if chain.operator == "|":
            self.block((Group((chain.first,), is_subshell=True), Group((chain.second,), is_subshell=True)))
            return _Undecided()
        status = self._statement(chain.first)
        if status is (chain.operator == "||"):
            return status
        return self._branch(
            status if isinstance(status, _Undecided) else True, (chain.second,), (), chain.line
        )

    def _case(self, case: Case) -> _Status:
        if not case.branches:
            return True
        (words, body), line = case.branches[0], case.subject.line
        subject, *patterns = (self.variables.text(word, is_test=True) for word in (case.subject, *words))
        reason = why_unknown("".join([subject, *patterns]))
        status = _Undecided(reason) if reason else any(fnmatchcase(subject, each) for each in patterns)
        return self._branch(status, body, (Case(case.subject, case.branches[1:]),), line)

    def _loop(self, loop: Loop) -> _Status:
        cause, earlier = f"changes in the loop on line {loop.line}", len(self.calls)
        if loop.variable:
            self.variables.forget(loop.variable, cause)
        # The first pass finds what one round leaves changed for the next.
        self._perhaps(cause, _Undecided(), lambda: self.block(loop.body))
        del self.calls[earlier:]
        return self._perhaps(cause, _Undecided(), lambda: self.block(loop.body))

    def _statement(self, statement: Statement) -> _Status:
        match statement:
            case Command():
                return self._command(statement)
            case Chain():
                return self._chain(statement)
            case Negation():
                status = self._statement(statement.statement)
                return not status if isinstance(status, bool) else status
            case Group():
                before = dict(self.variables.values)
                status = self.block(statement.body)
                if statement.is_subshell:
                    self.variables.values = before
                return status
            case If():
                status = self.block(statement.condition)
                return self._branch(status, statement.then, statement.otherwise, statement.line)
            case Case():
                return self._case(statement)
            case Loop():
                return self._loop(statement)
            case Function():
                self._functions[statement.name] = statement.body
                return True

    def _test(self, command: Command, name: str) -> _Status:
        words = [self.variables.text(word, is_test=True) for word in command.words[1:]]
        if reason := why_unknown("".join(words)):
            return _Undecided(reason)
        result = holds(words[:-1] if name == "[" else words)
        return _Undecided() if result is None else result

    def _function(self, name: str, arguments: list[str]) -> _Status:
        def follow() -> None:
            self.variables.arguments = tuple(arguments)
            self._statement(self._functions[name])

        # It may return early, and may have variables of its own.
        return self._perhaps(f"is set in the function {name}", _Undecided(), follow)

    def _command(self, command: Command) -> _Status:
        self._commands_left -= 1
        if self._commands_left < 0:
            raise ScriptError(
                command.line, f"over {_MOST_COMMANDS:,} commands lead here; import the last alone"
            )
        variables, line = self.variables, command.line
        first = variables.fields(command.words[0]) if command.words else []
        if first in (["["], ["[["], ["test"]):
            return self._test(command, first[0])
        words = first + [field for word in command.words[1:] for field in variables.fields(word)]
        name, *arguments = words or [""]
        assigned = [assignment.name for assignment in command.assignments]
        names = [word for word in arguments if re.fullmatch(NAME, word)]
        if not words or name in DECLARATIONS:
            for assignment in command.assignments:
                variables.assign(assignment)
            if name == "export":
                self.exported |= dict.fromkeys([*assigned, *names])
            return True
        self.exported |= dict.fromkeys(assigned)
        if name in ("true", ":", "false"):
            return name != "false"
        if name in self._functions:
            return self._function(name, arguments)
        if name == "unset":
            variables.values = {key: value for key, value in variables.values.items() if key not in names}
        elif name == "shift":
            is_counted = arguments and re.fullmatch("[0-9]{1,4}", arguments[0])
            variables.arguments = variables.arguments[int(arguments[0]) if is_counted else 1 :]
        elif name == "set" and "--" in arguments:
            variables.arguments = tuple(arguments[arguments.index("--") + 1 :])
        elif name in _SETTERS or words[:2] == ["printf", "-v"]:
            for each in re.findall(NAME, " ".join(arguments)):
                variables.forget(each, f"is set by {name} on line {line}, which is not run here")
        elif name == "eval":
            return self.block(parse(" ".join(arguments), line))
        elif inner := _inner_script(words):
            return self._statement(Group(parse(inner, line), is_subshell=True))
        else:
            self.calls.append(Call(tuple(words), line))
        return _Undecided()


def _inner_script(words: list[str]) -> str | None:
    """Finds the text of `bash -c`, which `srun`, `docker` or `ray` may start."""
    for shell, option, text in zip(words, words[1:], words[2:], strict=False):
        if re.fullmatch(r"(.*/)?(ba)?sh", shell) and re.fullmatch("-[a-z]*c", option):
            return text
    return None


def followed(text: str, given: Mapping[str, str]) -> Script:
    """`given` holds values for variables, and under 1, 2 and so on for the script's arguments."""
    walk = _Walk(given)
    try:
        walk.block(parse(text.replace("\0", "")))
    except RecursionError:
        raise ScriptError(
            1, "the script is nested too deeply, or calls itself; import its command alone"
        ) from None
    variables = walk.variables
    return Script(
        tuple(walk.calls), tuple(walk.exported), frozenset(variables.read), tuple(variables.taken_as_unset)
    )
