"""Splits LaTeX, Unicode or plain-text maths into tokens, with one spelling for each meaning."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Literal

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.values import UnreadableError


@dataclass(frozen=True)
class Token:
    kind: Literal["number", "letter", "word", "sign"]
    text: str


FUNCTIONS = frozenset(
    {"sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "coth", "ln", "log", "lg", "exp"}
    | {"arcsin", "arccos", "arctan", "arccot", "abs", "floor", "ceil"}
)
LIST_FUNCTIONS = frozenset({"max", "min", "gcd", "lcm"})
_GREEK = frozenset(
    {"alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "kappa", "lambda", "mu", "nu"}
    | {"xi", "rho", "sigma", "tau", "phi", "chi", "psi", "omega", "ell"}
)
_SPELLINGS = {
    "*": r"\cdot \times \ast \N{MULTIPLICATION SIGN} · ⋅",
    "/": r"\div ÷ \N{FRACTION SLASH}",
    "-": r"\N{MINUS SIGN} \N{EN DASH}",
    "^": "**",
    "<": r"\lt",
    ">": r"\gt",
    "<=": r"\le \leq \leqslant ≤ ⩽",
    ">=": r"\ge \geq \geqslant ≥ ⩾",
    "!=": r"\ne \neq ≠",
    "=": r"\equiv ≡",
    "≈": r"\approx",
    "±": r"\pm +/-",
    "∓": r"\mp",
    "%": r"\%",
    "°": r"\degree",
    "|": r"\vert \lvert \rvert \mid",
    "mod": r"\pmod \bmod \mod mod modulo",
    "or": r"\lor \vee",
    "and": r"\land \wedge",
    r"\{": r"\lbrace",
    r"\}": r"\rbrace",
    r"\frac": r"\dfrac \tfrac \cfrac",
    r"\binom": r"\dbinom \tbinom",
    r"\sqrt": "√ sqrt",
    r"\pi": "π pi",
    r"\infty": "∞ inf infinity",
    r"\in": "∈",
    r"\cup": r"\N{UNION}",
    r"\cap": "∩",
    r"\setminus": r"\backslash",
    r"\emptyset": r"\varnothing ∅",
    r"\overline": r"\bar",
    r"\langle": "⟨",
    r"\rangle": "⟩",
}
_SIGNS = {
    re.sub(r"\\N\{(.*?)\}", lambda name: unicodedata.lookup(name[1]), spelling): sign
    for sign, spellings in _SPELLINGS.items()
    for spelling in re.findall(r"\\N\{.*?\}|\S+", spellings)
}

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻", "0123456789-")
_REALS = r"(?:\\mathbb\s*(?:\{R\}|R)|\N{DOUBLE-STRUCK CAPITAL R})"
_FOR_ALL = r"\\forall|\\text\{\s*for all\s*\}"
_SYSTEM = re.compile(r"\\begin\{(cases|aligned|gathered)\}(.*?)(?:\\\\\s*)?\\end\{\1\}", re.DOTALL)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # A formula holds for all numbers anyway, and a set's members are real.
        (rf"(?:,|\\q?quad|\\[ ,;]|\s)*+(?:{_FOR_ALL})\s*[a-z](?:\s*\\in\s*{_REALS})?[\s.]*\Z", ""),
        (rf"(?<=[a-z])\s*\\in\s*{_REALS}(?=(?:\s|\\[ ,;])*+(?:[|:]|\\mid))", ""),
        (r"(?<=[)\]])\s*U\s*(?=[(\[])", r"\\cup "),
        (_REALS, r"(-\\infty, \\infty)"),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"(?<=\d)\{,\}(?=\d)", "."),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})", "°"),
        (r"°\s*(?:[CF]\b|\\(?:text|mathrm)\{\s*[CF]\s*\})", "°"),
        (r"(?<=\d)(?:st|nd|rd|th)\b|(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?", ""),
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        (r"\\([dt]?frac|[dt]?binom)\s*(\d)\s*(\d)", r"\\\1{\2}{\3}"),
        (r"(?<![\d.^/])(\d+) +(\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
        (r"\\log_(\d)(?=\d)", r"\\log_{\1}"),
        (r"\\(?:(?:text)?color|hspace)\s*\{[\w.]+\}", ""),
        (r"\\operatorname\s*\{(\w+)\}", r"\\\1 "),
        (r"\\mathrm\s*\{([ei])\}", r" \1 "),
        (r"\\(?:left|right)\.", ""),
        (r"\\begin\{array\}\s*\{[lcr| ]*\}|\\begin\{(?:[pb]|small)?matrix\}", r"\\begin "),
        (r"\\end\{(?:array|(?:[pb]|small)?matrix)\}", r"\\end "),
    ]
]

_TOKEN = re.compile(
    r"""
      (?P<row>\\\\(?:\[[^\]]*\])?)
    | (?P<blank>[\s~$€£¥₹]+|\\[\s,;:!$()\[\]]
        |\\(?:left|right|[bB]igg?[lr]?|displaystyle|textstyle|q?quad|rm|bf|boldsymbol|math(?:bf|it|sf|tt)
            |boxed|middle|underline|[lL]arge|LARGE|[hH]uge|bm)
         (?![A-Za-z]))
    | \\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm)\s*\{(?P<text>[^{}]*)\}
    | (?P<number>(?:[0-9]*\.[0-9]*\\(?:overline|bar|dot)(?:\{[0-9]+\}|\s?[0-9]))
        |(?:[0-9]+\.[0-9]+|\.[0-9]+|[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<letters>[A-Za-z]+)
    | (?P<sign>\\[A-Za-z]+|\\[{}%]|\*\*|\+/-|[<>]=|.)
    """,
    re.VERBOSE | re.DOTALL,
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+(?!,?[0-9])|(?: [0-9]{3})+(?! ?[0-9]))(?:\.[0-9]+)?")


def tokenize(text: str) -> list[Token]:
    text = re.sub(r"^\s*an? (?=[a-z]{4})", "", text)
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: _as_latex(fraction[0]), text)
    text = _SYSTEM.sub(lambda system: _as_list(system[2]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _scan(unicodedata.normalize("NFKC", text), in_text=False)


def _as_latex(fraction: str) -> str:
    top, bottom = unicodedata.normalize("NFKC", fraction).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_list(rows: str) -> str:
    return re.sub(r",?\s*\\\\", ", ", re.sub(r"&\s*=|=\s*&", "=", rows))


def _scan(text: str, *, in_text: bool) -> list[Token]:
    tokens: list[Token] = []
    position = depth = 0
    while found := _TOKEN.match(text, position):
        piece = found[0]
        # Between brackets, the comma of (12,102) parts two numbers.
        if found["number"] and not depth and (grouped := _GROUPED.match(text, position)):
            piece = grouped[0]
        if found["number"]:
            tokens.append(Token("number", re.sub("[, ]", "", piece)))
        elif found["row"]:
            tokens.append(Token("sign", "\\\\"))
        elif found["text"] is not None:
            tokens += _scan(found["text"], in_text=True)
        elif found["letters"]:
            around = text[position - 1 : position], text[found.end() : found.end() + 2]
            tokens += _letters(piece, *around, tokens[-1] if tokens else None, in_text=in_text)
        elif found["sign"]:
            tokens.append(_sign(piece))
            depth += (piece in ("(", "[", r"\{", r"\langle")) - (piece in (")", "]", r"\}", r"\rangle"))
        position += len(piece)
    return tokens


def _letters(run: str, before: str, after: str, previous: Token | None, *, in_text: bool) -> list[Token]:
    """A run of letters is an operator, a function, a word, or variables to be multiplied."""
    lower = run.lower()
    if lower in ("and", "or"):
        return [Token("sign", lower)]
    if lower in _SIGNS:
        return [Token("sign", _SIGNS[lower])]
    follows_value = previous is not None and (previous.kind in ("number", "word") or previous.text == "}")
    is_apart = len(run) > 1 and follows_value and (before.isspace() or run in vocabulary.GLUED_UNITS)
    if vocabulary.unit(run) and (in_text or is_apart):
        return [Token("word", run)]
    if run in FUNCTIONS or (run in LIST_FUNCTIONS and after.startswith("(")):
        return [Token("sign", "\\" + run)]
    if in_text:
        is_word = len(run) > 1 or run.isupper() or bool(before or after)
    elif lower in vocabulary.SHORT_WORDS and not run.isupper():
        is_word = not before.strip() and re.match(r"\s[^=+]|[,:']", after) is not None
    else:
        is_in_formula = len(run) == 3 and re.search(r"[\d+=^_]", before + after[:1])
        is_word = vocabulary.is_word(run) and not is_in_formula
    return [Token("word", run)] if is_word else [Token("letter", letter) for letter in run]


def _sign(piece: str) -> Token:
    if piece in _SIGNS:
        return Token("sign", _SIGNS[piece])
    name = piece.removeprefix("\\").removeprefix("var")
    if name.lower() in _GREEK:
        return Token("letter", name)
    if len(piece) == 1 and piece.isalpha():
        described = unicodedata.name(piece, "")
        if described.startswith("GREEK"):
            name = described.split()[-1].lower().replace("lamda", "lambda")
            return Token("letter", name.title() if piece.isupper() else name)
        return Token("word", piece)
    return Token("sign", piece)


class Cursor:
    """A place in a list of tokens."""

    _END = Token("sign", "")

    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.position = 0

    def peek(self, offset: int = 0) -> Token:
        index = self.position + offset
        return self.tokens[index] if 0 <= index < len(self.tokens) else self._END

    def advance(self) -> Token:
        if self.position == len(self.tokens):
            raise UnreadableError("it ends too soon")
        self.position += 1
        return self.peek(-1)

    def take(self, *signs: str) -> str | None:
        """Moves past the next token if it is one of these signs."""
        return self.advance().text if self.peek().kind == "sign" and self.peek().text in signs else None

    def expect(self, *signs: str) -> str:
        sign = self.take(*signs)
        if sign is None:
            raise UnreadableError(f"{signs[0]} is missing")
        return sign
