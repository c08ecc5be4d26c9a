"""Splits LaTeX, Unicode or plain-text maths into tokens, with one spelling for each meaning."""

import re
from dataclasses import dataclass
from typing import Literal

from grpo_trainer.rewards.maths import vocabulary
from grpo_trainer.rewards.maths.spelling import BLANK, SYNONYMS, greek_name, signs_by_spelling, standardised
from grpo_trainer.rewards.maths.values import UnreadableError


@dataclass(frozen=True)
class Token:
    kind: Literal["number", "letter", "word", "sign"]
    text: str


FUNCTIONS = frozenset(
    {"sin", "cos", "tan", "cot", "sec", "csc", "sinh", "cosh", "tanh", "coth", "ln", "log", "lg", "exp"}
    | {"arcsin", "arccos", "arctan", "arccot", "arcsec", "arccsc", "sech", "csch", "abs", "floor", "ceil"}
    | {"arcsinh", "arccosh", "arctanh", "erf", "erfc"}
)
LIST_FUNCTIONS = frozenset({"max", "min", "gcd", "lcm"})
_NAMED_LETTERS = frozenset(
    {"alpha", "beta", "gamma", "delta", "epsilon", "zeta", "eta", "theta", "kappa", "lambda", "mu", "nu"}
    | {"xi", "rho", "sigma", "tau", "phi", "chi", "psi", "omega", "iota", "upsilon"}
    | {"ell", "hbar", "aleph", "imath", "jmath"}
)
# These may differ in other notation, but not in any that is read.
_SIGNS = signs_by_spelling(
    {
        "*": r"\cdot \times",
        "^": "**",
        "=": r"\equiv",
        "≈": r"\simeq \sim",
        "mod": r"\pmod \bmod \mod mod modulo",
        "or": r"\lor",
        "and": r"\land",
        r"\sqrt": "sqrt",
        r"\pi": "pi",
        r"\infty": "inf infinity",
    }
)

_REALS = r"\\mathbb\s*(?:\{R\}|R)"
_FOR_ALL = r"\\forall|\\text\{\s*for all\s*\}"
_VECTOR = r"\\(?:vec|hat|mathbf|boldsymbol|overrightarrow)\s*(?:\{\\?[A-Za-z]+\}|[A-Za-z])"
_GAP = r"(?:[\s~]|\\[,; ])"
_OMEGA = r"(?:\\Omega|Ω)"
_NUMBER_AND_SYMBOLS = re.compile(
    rf"(?P<number>(?:[^=]*=)?[\s$]*-?(?:\d[\d,]*+)?(?P<decimals>\.\d+)?"
    rf"(?P<power>[eE][-+]?\d+|\s*(?:\\times|[x*\N{{MULTIPLICATION SIGN}}])\s*10\^\{{?[-+]?\d+\}}?)?)"
    rf"(?<=[\d}}]){_GAP}++(?P<symbols>[A-Za-z](?:[A-Za-z/()·* ]|\^\{{?-?\d\}}?)*+)[\s$.]*"
)
_SYSTEM = re.compile(r"\\begin\{(cases|aligned|gathered)\}(.*?)\\end\{\1\}", re.DOTALL)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        # A formula holds for all numbers anyway, and a set's members are real.
        (rf"(?:,|\\q?quad|\\[ ,;]|\s)*+(?:{_FOR_ALL})\s*[a-z](?:\s*\\in\s*{_REALS})?[\s.]*\Z", ""),
        (rf"(?<=[a-z])\s*\\in\s*{_REALS}(?=(?:\s|\\[ ,;])*+(?:[|:]|\\mid))", ""),
        (r"(?<=[)\]])\s*U\s*(?=[(\[])", r"\\cup "),
        (_REALS, r"(-\\infty, \\infty)"),
        (r"\A\{\s*\}\Z", r"\\emptyset"),
        (r"(?<=\d)(?:\{,\}(?=\d)| \. ?(?=\d|\\overline))", "."),
        (r"(?<=\d)\.(?=[/*)}\]^]|[eE][-+]?\d|\s*\\(?:times|cdot)\b|\s+[-+*/] )", ""),
        (r"\b(?:np|numpy|math)\.(?=[a-z]{2})", ""),
        (r"(?<=\S)\s*\{\s*\}\s*°", "°"),
        (r"°\s*(?:C\b|\\(?:text|mathrm)\{[\s~]*C\s*\})", r"\\text{ celsius}"),
        (r"°\s*(?:F\b|\\(?:text|mathrm)\{[\s~]*F\s*\})", r"\\text{ fahrenheit}"),
        (r"(?:\\AA\b|Å|\\(?:mathring|overset\{\\circ\})\{A\})", r"\\text{ angstrom}"),
        (r"\\text\{\s*\\text\{ angstrom\}\s*\}", r"\\text{ angstrom}"),
        # After one digit and no gap, Ω is a variable.
        (
            rf"(?:\\(?:text|mathrm)\{{[\s~]*|(?<=\d) )([kMm])\}}?{_GAP}*{_OMEGA}\}}?(?=[\s$.]*\Z)",
            r"\\text{ \1ohm}",
        ),
        (rf"(?:(?<=[\d.]\d)\s*|(?<=[\d}}])\s*(?:\\[,; ]|~){_GAP}*){_OMEGA}(?=[\s$.]*\Z)", r"\\text{ ohm}"),
        (r"(?<=eV)\}\s*/\s*c\s*\^\s*(?:2|\{2\})", "/lightspeed^2}"),
        (r"\\mu(?:\s|\\,)*\\(?:text|mathrm)\{[\s~]*(?=[A-Za-z]{1,3}\})", r"\\text{ u"),
        (r"\\(?:text|mathrm)\{[\s~]*d\}(?=\s*(?:[A-Za-z^]|\}\s*\{|\\(?!text|mathrm|q?quad)[a-z]))", " d"),
        (r"(?<![A-Za-z\\])d ?([A-Za-z]) ?/ ?d ?([A-Za-z])(?![A-Za-z])", r"\\frac{d \1}{d \2}"),
        (r"(?<=\d)(?:st|nd|rd|th)\b|(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?", ""),
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        (r"(?<![\d.^/])(\d+) +(\d+)/(\d+)(?![\d.])", r"\1\\frac{\2}{\3}"),
        (r"\\log_(\d)(?=\d)", r"\\log_{\1}"),
        (r"\\operatorname\s*\{(\w+)\}", r"\\\1 "),
        (r"\\mathrm\s*\{([ei])\}", r" \1 "),
        # A cross product is not a product that can be turned round.
        (rf"({_VECTOR}(?:_\w|_\{{\w+\}})?\s*)\\times(?=\s*{_VECTOR})", r"\1\\cross "),
        (r"\\begin\{array\}\s*\{[lcr| ]*\}|\\begin\{(?:[pb]|small)?matrix\}", r"\\begin "),
        (r"\\end\{(?:array|(?:[pb]|small)?matrix)\}", r"\\end "),
    ]
]

_TOKEN = re.compile(
    r"""
      (?P<row>\\\\(?:\[[\d.]+[a-z]{2}\])?)
    | (?P<blank>"""
    + BLANK
    + r"""|[€£¥₹]|\\(?:boldsymbol|math(?:bf|it|sf|tt)|boxed|underline|bm)(?![A-Za-z]))
    | \\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|mathrm)\s*\{(?P<text>(?:[^{}]|\{[^{}]*\})*+)\}
    | (?P<side>\^\s*(?:\{\s*[-+]\s*\}|[-+](?=\s*\})))
    | (?P<number>(?:[0-9]*\.[0-9]*\\(?:overline|bar|dot)(?:\{[0-9]+\}|\s?[0-9]))
        |(?:[0-9]+\.[0-9]+|\.[0-9]+|[0-9]+)(?:[eE][-+]?[0-9]+)?)
    | (?P<letters>[A-Za-z]+)
    | (?P<sign>\\[A-Za-z]+|\\[{}%|]|\*\*|\+/-|[<>]=|.)
    """,
    re.VERBOSE | re.DOTALL,
)
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+(?!,?[0-9])|(?: [0-9]{3})+(?! ?[0-9]))(?:\.[0-9]+)?")


def tokenize(text: str) -> list[Token]:
    text = re.sub(r"^\s*an? (?=[a-z]{4})", "", text)
    text = standardised(_with_words_marked(text))
    text = _with_unit_marked(text)
    text = _SYSTEM.sub(lambda system: _as_list(system[2]), text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _scan(text, in_text=False)


def _with_words_marked(text: str) -> str:
    """Makes plain what stands between spans of maths: `$5$ at $x=2$` has a word, and `$x=1$ $y=2$` a gap."""
    pieces = re.split(r"(?<!\\)(?:\$\$?|\\[()])", text)
    if len(pieces) % 2 == 0:
        return text
    if len(pieces) > 1 and re.fullmatch(r"[A-Za-z]{2}[A-Za-z\s,]*\s", pieces[0]):
        pieces[0] = rf"\text{{{pieces[0]}}}"
    for index in range(2, len(pieces) - 1, 2):
        if re.fullmatch(r"[,;:.]?\s+[A-Za-z]{2}[A-Za-z\s,;:.]*", pieces[index]):
            pieces[index] = rf"\text{{{pieces[index]}}}"
        elif not pieces[index].strip() and all("=" in pieces[index + side].strip()[1:-1] for side in (-1, 1)):
            pieces[index] = ","
    return "$".join(pieces)


def _with_unit_marked(text: str) -> str:
    """Makes plain the unit of `9.81 m/s^2` or `2.5 N`. In `2 m` or `0.5 m g`, the letters are variables."""
    found = _NUMBER_AND_SYMBOLS.fullmatch(text)
    symbols = re.findall("[A-Za-z]+", found["symbols"]) if found else []
    if not found or not all(map(vocabulary.unit, symbols)):
        return text
    is_measured = len(symbols) == 1 and (found["decimals"] or found["power"])
    is_compound = len(symbols) > 1 and (re.search(r"[A-Za-z]{3}|\w/s\b|\^\{?-", found["symbols"]))
    return rf"{found['number']} \text{{ {found['symbols']}}}" if is_measured or is_compound else text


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
        elif found["side"]:
            tokens.append(Token("sign", "from above" if "+" in piece else "from below"))
        elif found["text"] is not None:
            tokens += _scan(found["text"], in_text=True)
        elif found["letters"]:
            around = text[max(0, position - 2) : position], text[found.end() : found.end() + 2]
            tokens += _letters(piece, *around, tokens[-1] if tokens else None, in_text=in_text)
        elif found["sign"]:
            tokens.append(_sign(piece))
            if piece in ("(", "[", r"\{", r"\langle"):
                depth += 1
            elif piece in (")", "]", r"\}", r"\rangle"):
                depth -= 1
        position += len(piece)
    return tokens


def _letters(run: str, before: str, after: str, previous: Token | None, *, in_text: bool) -> list[Token]:
    """A run of letters is an operator, a function, a word, or variables to be multiplied."""
    lower = run.lower()
    is_term = before.rstrip().endswith("+") or after.lstrip().startswith("+")
    before = before[-1:]
    if lower in ("and", "or"):
        return [Token("sign", lower)]
    if lower in _SIGNS:
        return [Token("sign", _SIGNS[lower])]
    follows_value = previous is not None and (previous.kind in ("number", "word") or previous.text == "}")
    is_apart = len(run) > 1 and follows_value and (before.isspace() or run in vocabulary.GLUED_UNITS)
    if vocabulary.unit(run) and (in_text or (is_apart and not vocabulary.may_be_product(run))):
        return [Token("word", run)]
    if run in FUNCTIONS or (run in LIST_FUNCTIONS and after.startswith("(")):
        return [Token("sign", "\\" + run)]
    if in_text:
        is_word = len(run) > 1 or run.isupper() or bool(before or after)
    elif run == "at":
        follows_term = previous is not None and (previous.kind != "sign" or previous.text in ")]}'°%")
        is_word = follows_term and before.isspace() and re.match(r"\s[\w$(]", after) is not None
    elif lower in vocabulary.SHORT_WORDS and not run.isupper():
        is_word = not before.strip() and re.match(r"\s[^=+]|[,:']", after) is not None
    else:
        is_in_formula = len(run) == 3 and (is_term or re.search(r"[\d=^_]", before + after[:1]))
        is_word = vocabulary.is_word(run) and not is_in_formula
    return [Token("word", run)] if is_word else [Token("letter", letter) for letter in run]


def _sign(piece: str) -> Token:
    piece = SYNONYMS.get(piece, piece)
    if piece in _SIGNS:
        return Token("sign", _SIGNS[piece])
    name = piece.removeprefix("\\").removeprefix("var")
    if name.lower() in _NAMED_LETTERS or name == "Pi":
        return Token("letter", name)
    if letter := greek_name(piece):
        return Token("letter", letter)
    return Token("word" if len(piece) == 1 and piece.isalpha() else "sign", piece)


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
