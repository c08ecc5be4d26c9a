"""Parses the statements of a shell script."""

import re

from grpo_cli.importing.shell.syntax import (
    Assignment,
    Block,
    Case,
    Chain,
    Command,
    Computed,
    Function,
    Group,
    If,
    Loop,
    Negation,
    ScriptError,
    Statement,
    Text,
    Word,
)
from grpo_cli.importing.shell.words import NAME, WordReader

DECLARATIONS = ("export", "declare", "local", "readonly", "typeset")
_ALONE = r"(?=[\s;&|()<>]|\Z)"
_BLOCK_END = rf"\Z|\)|;;|(?:then|elif|else|fi|do|done|esac|\}}){_ALONE}"


def _literal(text: str, line: int) -> Word:
    return Word((Text(text, is_quoted=False),), line)


class _Parser(WordReader):
    def __init__(self, text: str, first_line: int) -> None:
        super().__init__(text, first_line)
        self._here_documents: list[str] = []
        """The closing words of those that start after this line."""

    def script(self) -> Block:
        block = self._block()
        if self._at < len(self._text):
            raise self._unexpected()
        return block

    def block_before(self, end: str) -> Block:
        line, block = self.line, self._block()
        if not self._take(re.escape(end)):
            raise ScriptError(line, f"the `{end}` that belongs to this line is missing; add it")
        return block

    def _unexpected(self) -> ScriptError:
        return ScriptError(self.line, "this is not shell syntax that is read here; check it with `bash -n`")

    def _skip_blanks(self) -> None:
        self._take(r"(?:[ \t]|\\\n)*(?:#[^\n]*)?")

    def _skip_lines(self) -> None:
        self._skip_blanks()
        while self._take("\n"):
            while self._here_documents:
                self._take(rf"(?m).*?(?:^\t*{re.escape(self._here_documents.pop(0))}(?:\n|\Z)|\Z)")
            self._skip_blanks()

    def _keyword(self, words: str) -> bool:
        return bool(self._take(f"(?:{words}){_ALONE}"))

    def _needed_word(self) -> Word:
        self._skip_blanks()
        if (word := self._word()) is None:
            raise self._unexpected()
        return word

    def _skip_redirections(self) -> None:
        self._skip_blanks()
        while True:
            if found := self._take(r"""<<-?[ \t]*["'\\]?([\w.-]+)["']?"""):
                self._here_documents.append(found[1])
            elif self._take(r"(?:&>>?|[0-9]?(?:<<<|>>|[<>]&|[<>]))(?!\()"):
                self._needed_word()
            else:
                return
            self._skip_blanks()

    def _block(self) -> Block:
        statements = []
        self._skip_lines()
        while not self._peek(_BLOCK_END):
            statements.append(self._chain())
            self._take(r";(?!;)|&")
            self._skip_lines()
        return tuple(statements)

    def _chain(self) -> Statement:
        statement = self._pipeline()
        while operator := self._take(r"&&|\|\|"):
            line = self.line
            self._skip_lines()
            statement = Chain(statement, operator[0], self._pipeline(), line)
        return statement

    def _pipeline(self) -> Statement:
        if self._keyword("!"):
            self._skip_blanks()
            return Negation(self._pipeline())
        statement = self._statement()
        self._skip_redirections()
        if self._take(r"\|(?!\|)&?"):
            self._skip_lines()
            return Chain(statement, "|", self._pipeline(), self.line)
        return statement

    def _statement(self) -> Statement:
        line = self.line
        if self._keyword("if"):
            return self._if()
        if self._keyword("case"):
            return self._case()
        if self._keyword("for"):
            return self._for()
        if self._keyword("while|until"):
            return Loop(None, self.block_before("do") + self.block_before("done"), line)
        if self._keyword(r"\[\["):
            return self._test()
        if self._take(r"\(\("):
            return Command((), (_literal("let", line), self._arithmetic()), line)
        if self._take(r"\("):
            return Group(self.block_before(")"), is_subshell=True)
        if self._keyword(r"\{"):
            return Group(self.block_before("}"), is_subshell=False)
        if found := self._take(r"function +([\w-]+)(?: *\( *\))?|([\w-]+) *\( *\)"):
            self._skip_lines()
            return Function(found[1] or found[2], self._statement())
        return self._command()

    def _if(self) -> If:
        line, condition, then = self.line, self.block_before("then"), self._block()
        if self._keyword("elif"):
            return If(condition, then, (self._if(),), line)
        self._keyword("else")
        otherwise = self._block()
        if not self._keyword("fi"):
            raise ScriptError(line, "the `fi` that belongs to this line is missing; add it")
        return If(condition, then, otherwise, line)

    def _case(self) -> Case:
        subject, branches = self._needed_word(), []
        self._skip_lines()
        if not self._keyword("in"):
            raise self._unexpected()
        self._skip_lines()
        while not self._keyword("esac"):
            self._take(r"\(")
            patterns = [self._needed_word()]
            while self._take(r"[ \t]*\|"):
                patterns.append(self._needed_word())
            if not self._take(r"[ \t]*\)"):
                raise self._unexpected()
            branches.append((tuple(patterns), self._block()))
            self._take(";;")
            self._skip_lines()
        return Case(subject, tuple(branches))

    def _for(self) -> Loop:
        line = self.line
        if not (found := self._take(rf"[ \t]*(?:\(\([ \t]*({NAME})?[^\n]*?\)\);?|({NAME}))")):
            raise self._unexpected()
        self.block_before("do")  # the values, which parse as a command named `in`
        return Loop(found[1] or found[2], self.block_before("done"), line)

    def _test(self) -> Command:
        words = [_literal("[[", self.line)]
        self._skip_lines()
        while not self._keyword(r"\]\]"):
            sign = self._take(r"&&|\|\||[()<>|]")
            words.append(_literal(sign[0], self.line) if sign else self._needed_word())
            self._skip_lines()
        return Command((), tuple(words), words[0].line)

    def _assignment(self) -> Assignment | None:
        line = self.line
        if not (found := self._take(rf"({NAME})(\[[^\]\n]*\])?(\+?)=(\(?)")):
            return None
        name, index, plus, bracket = found.groups()
        if not bracket:
            value = self._word() or Word((), line)
            return Assignment(
                name, Word((Computed("an item's index"),), line) if index else value, bool(plus)
            )
        items = []
        self._skip_lines()
        while not self._take(r"\)"):
            items.append(self._needed_word())
            self._skip_lines()
        return Assignment(name, tuple(items), bool(plus))

    def _command(self) -> Command:
        start, line = self._at, self.line
        assignments: list[Assignment] = []
        words: list[Word] = []
        while True:
            self._skip_redirections()
            may_assign = not words or words[0] in (_literal(name, words[0].line) for name in DECLARATIONS)
            if may_assign and (assignment := self._assignment()):
                assignments.append(assignment)
            elif word := self._word():
                words.append(word)
            elif self._at == start:
                raise self._unexpected()
            else:
                return Command(tuple(assignments), tuple(words), line)


def parse(text: str, first_line: int = 1) -> Block:
    return _Parser(text, first_line).script()
