"""The parts of a shell script, as the parser gives them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Text:
    text: str
    is_quoted: bool


@dataclass(frozen=True)
class Variable:
    """A reference such as `$name`, `${name[index]}` or `${name:-operand}`."""

    name: str
    is_quoted: bool
    index: str | None = None
    operator: str = ""
    operand: "Word | None" = None


@dataclass(frozen=True)
class Arithmetic:
    expression: "Word"
    is_quoted: bool


@dataclass(frozen=True)
class Computed:
    """This is what only a running shell can tell, such as the output of a command."""

    what: str


Part = Text | Variable | Arithmetic | Computed


@dataclass(frozen=True)
class Word:
    parts: tuple[Part, ...]
    line: int


@dataclass(frozen=True)
class Assignment:
    name: str
    value: Word | tuple[Word, ...]
    """A tuple holds the items of an array."""
    appends: bool = False


@dataclass(frozen=True)
class Command:
    assignments: tuple[Assignment, ...]
    words: tuple[Word, ...]
    line: int


@dataclass(frozen=True)
class Chain:
    """These are two statements with `&&`, `||` or `|` between them."""

    first: "Statement"
    operator: str
    second: "Statement"
    line: int


@dataclass(frozen=True)
class Negation:
    statement: "Statement"


@dataclass(frozen=True)
class Group:
    body: "Block"
    is_subshell: bool


@dataclass(frozen=True)
class If:
    condition: "Block"
    then: "Block"
    otherwise: "Block"
    line: int


@dataclass(frozen=True)
class Case:
    subject: Word
    branches: tuple[tuple[tuple[Word, ...], "Block"], ...]
    """Each has its patterns and its body."""


@dataclass(frozen=True)
class Loop:
    variable: str | None
    body: "Block"
    line: int


@dataclass(frozen=True)
class Function:
    name: str
    body: "Statement"


Statement = Command | Chain | Negation | Group | If | Case | Loop | Function
Block = tuple[Statement, ...]


class ScriptError(Exception):
    """It holds the cause and the fix. Whoever catches it knows the file."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line
