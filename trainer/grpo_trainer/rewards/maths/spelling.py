"""Reduces a text to its spelling: what is left without the spacing and notation that change nothing.

Two texts with one spelling are the same answer, whether or not they can be read.
"""

import re
import unicodedata
from typing import TypeAlias


def signs_by_spelling(table: dict[str, str]) -> dict[str, str]:
    """Turns a table of signs, each with its other spellings, into a look-up."""
    return {
        re.sub(r"\\N\{(.*?)\}", lambda name: unicodedata.lookup(name[1]), spelling): sign
        for sign, spellings in table.items()
        for spelling in re.findall(r"\\N\{.*?\}|\S+", spellings)
    }


SYNONYMS = signs_by_spelling(
    {
        "*": r"\ast",
        "/": r"\div ÷ \N{FRACTION SLASH}",
        "-": r"\N{MINUS SIGN} \N{EN DASH}",
        "<": r"\lt",
        ">": r"\gt",
        "<=": r"\le \leq \leqslant ≤ ⩽",
        ">=": r"\ge \geq \geqslant ≥ ⩾",
        "!=": r"\ne \neq ≠",
        "≈": r"\approx",
        "±": r"\pm +/-",
        "∓": r"\mp",
        "%": r"\%",
        "°": r"\degree",
        "|": r"\vert \lvert \rvert \mid",
        ":": r"\colon",
        "[": r"\lbrack",
        "]": r"\rbrack",
        r"\|": r"\Vert \lVert \rVert ‖",
        r"\{": r"\lbrace",
        r"\}": r"\rbrace",
        r"\cdot": "· ⋅",
        r"\times": r"\N{MULTIPLICATION SIGN}",
        r"\equiv": "≡",
        r"\frac": r"\dfrac \tfrac \cfrac",
        r"\binom": r"\dbinom \tbinom",
        r"\sqrt": "√",
        r"\pi": "π",
        r"\infty": "∞",
        r"\in": "∈",
        r"\notin": "∉",
        r"\cup": r"\N{UNION}",
        r"\cap": "∩",
        r"\setminus": r"\backslash",
        r"\emptyset": r"\varnothing ∅",
        r"\overline": r"\bar",
        r"\hat": r"\widehat",
        r"\tilde": r"\widetilde",
        r"\langle": "⟨",
        r"\rangle": "⟩",
        r"\ldots": r"\dots \cdots \dotsc \dotsb \dotsm ⋯",
        r"\sum": "∑",
        r"\prod": "∏",
        r"\int": "∫",
        r"\partial": "∂",
        r"\nabla": "∇",
        r"\hbar": r"\hslash ħ",
        r"\to": r"\rightarrow \longrightarrow →",
        r"\Rightarrow": r"\implies \Longrightarrow ⇒",
        r"\Leftrightarrow": r"\iff \Longleftrightarrow ⇔",
        r"\land": r"\wedge",
        r"\lor": r"\vee",
        r"\neg": r"\lnot ¬",
    }
)
BLANK = r"""[\s~$\u200b]+|\\[\s,;:!>$()\[\]]
    |\\(?:left|right|middle|[bB]igg?[lrm]?|(?:display|text|script)style|q?quad|(?:no)?limits|rm|bf|it
        |[lL]arge|LARGE|[hH]uge|(?:thin|en)space|nonumber)(?![A-Za-z])"""
"""A verbose pattern for spacing, delimiters and sizes."""

_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SUBSCRIPTS = str.maketrans("₀₁₂₃₄₅₆₇₈₉", "0123456789")
_PRIMES = re.compile(r"\^\s*(?:\\prime|\{(?:\s*(?:\\prime|'))++\s*(?P<power>\d*)\s*\})|\\prime")
_BRACED_ARRAY = r"(?:\\left\s*)?\\\{\s*\\begin\{array\}\s*\{[lcr ]*\}"
_REWRITES = [
    (re.compile(pattern, re.DOTALL), replacement)
    for pattern, replacement in [
        (r"\\not\s*=|(?<=[A-Za-z] )!=(?= )", r"\\ne "),
        (r"\.{3,}", r"\\ldots "),
        (r"[\N{PRIME}\N{RIGHT SINGLE QUOTATION MARK}]", "'"),
        (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),
        (r"\^\s*(?:\\circ|\{\s*\\circ\s*\})", "°"),
        (r"\\([dt]?frac|[dt]?binom)\s*(\d)\s*(\d)", r"\\\1{\2}{\3}"),
        (r"\\(?:(?:text)?color|hspace)\s*\{[\w.]+\}", " "),
        (
            _BRACED_ARRAY + r"((?:(?!\\begin).)*?)\\end\{array\}\s*\\right\s*\.",
            r"\\begin{cases}\1\\end{cases}",
        ),
        (r"\\(?:left|right)\s*\.", " "),
        (r"\\(?:begin|end)\{(?:equation\*?|displaymath|math)\}", " "),
        (r"(?<=\\begin\{array\})\s*\{[lcr ]*\}", "{c}"),
        (r"\\\\\s*(?=\\end)", " "),
    ]
]

_TOKEN = re.compile(
    rf"""\\\\ | (?P<blank>{BLANK})
    | (?P<grouped>[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})++(?!,?[0-9])(?:\.[0-9]+)?)
    | [0-9]*\.[0-9]+ | [0-9]+ | \\[A-Za-z]+ | \\. | [<>]= | .""",
    re.VERBOSE | re.DOTALL,
)
_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|sf|tt|normal)?|mbox|math(?:rm|bf|it|sf|tt)|boldsymbol|bm|operatorname|boxed|ce)"
)
_UPRIGHT_NAME = re.compile(r"\\((?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|ln|log|exp|max|min|lim|det|gcd)")
_TWO_ARGUMENTS = (r"\frac", r"\binom", r"\overset", r"\underset", r"\stackrel")
_TAKES_ARGUMENT = re.compile(
    r"[_^]|\\(?:sqrt|vec|hat|tilde|d*dot|over\w+|under\w+|math\w+|pmod|frac|binom|stackrel|x\w+arrow)"
)
_MAX_DEPTH = 100

Spelling: TypeAlias = "tuple[str | Spelling, ...]"


def standardised(text: str) -> str:
    """The text with one way to write primes, dots, powers and the like."""
    text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda run: f"^{{{run[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[₀-₉]+", lambda run: f"_{{{run[0].translate(_SUBSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: _as_latex(fraction[0]), text)
    text = re.sub("[\N{DOUBLE-STRUCK CAPITAL C}-\N{DOUBLE-STRUCK CAPITAL Z}]", _as_number_set, text)
    text = unicodedata.normalize("NFKC", _PRIMES.sub(_as_apostrophes, text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def _as_latex(fraction: str) -> str:
    top, bottom = unicodedata.normalize("NFKC", fraction).split("\N{FRACTION SLASH}")
    return rf"\frac{{{top}}}{{{bottom}}}"


def _as_number_set(letter: re.Match[str]) -> str:
    is_set = unicodedata.name(letter[0], "").startswith("DOUBLE-STRUCK")
    return rf"\mathbb{{{unicodedata.normalize('NFKC', letter[0])}}}" if is_set else letter[0]


def _as_apostrophes(primes: re.Match[str]) -> str:
    power = f"^{{{primes['power']}}}" if primes["power"] else ""
    return "'" * (primes[0].count("prime") + primes[0].count("'")) + power


def greek_name(character: str) -> str | None:
    """LaTeX's name for a Greek letter."""
    described = unicodedata.name(character, "") if len(character) == 1 and character.isalpha() else ""
    if not described.startswith("GREEK"):
        return None
    name = described.split()[-1].lower().replace("lamda", "lambda")
    return name.title() if character.isupper() else name


def spelling(text: str) -> Spelling:
    """The signs, letters and numbers of the text, with a tuple for each group in braces that matters."""
    tokens = _tokens(standardised(text))
    while len(tokens) > 1 and tokens[-1] in (".", ",", ";", "。"):
        tokens.pop()
    spelled = _grouped(tokens)
    while len(spelled) > 1 and spelled[-1] == ".":  # It was inside a closing \text{...}.
        spelled.pop()
    if _is_chemical_formula(spelled):
        return tuple(part[0] if isinstance(part, tuple) else part for part in spelled if part != "_")
    return spelled[0] if len(spelled) == 1 and isinstance(spelled[0], tuple) else tuple(spelled)


def _is_chemical_formula(parts: list["str | Spelling"]) -> bool:
    """Whether its numbers count atoms, so that H2O is H_2O."""
    plain = [part[0] if isinstance(part, tuple) and len(part) == 1 else part for part in parts]
    written = "".join(part if isinstance(part, str) else "?" for part in plain)
    return re.fullmatch(r"(?:\(?[A-Z][a-z]?(?:_?\d++)?(?:\)_?\d++)?)++", written) is not None


def _tokens(text: str) -> list[str]:
    tokens: list[str] = []
    depth = 0
    for found in _TOKEN.finditer(text):
        token = SYNONYMS.get(found[0], found[0])
        if found["blank"]:
            continue
        if token in ("(", "[", r"\{", r"\langle"):
            depth += 1
        elif token in (")", "]", r"\}", r"\rangle"):
            depth -= 1
        if found["grouped"]:
            # Between brackets, the comma of (12,102) parts two numbers.
            tokens += re.split("(,)", token) if depth else [token.replace(",", "")]
        elif name := _UPRIGHT_NAME.fullmatch(token):
            tokens += name[1]
        else:
            letter = greek_name(token)
            tokens.append("\\" + letter if letter else token)
    return tokens


def _grouped(tokens: list[str]) -> list["str | Spelling"]:
    """Pairs the braces. One that has no partner stays as a sign."""
    levels: list[list[str | Spelling]] = [[]]
    for token in tokens:
        if token == "{" and len(levels) < _MAX_DEPTH:
            levels.append([])
        elif token == "}" and len(levels) > 1:
            group = levels.pop()
            _add_group(levels[-1], _without_fonts(group))
        else:
            levels[-1].append(token)
    return _without_fonts([part for level in levels for part in ["{", *level]][1:])


def _without_fonts(parts: list["str | Spelling"]) -> list["str | Spelling"]:
    return [part for part in parts if not _matches(_FONT, part)]


def _add_group(before: list["str | Spelling"], group: list["str | Spelling"]) -> None:
    """Adds the group to what precedes it, without its braces if they change nothing."""
    is_font = bool(before) and _matches(_FONT, before[-1])
    if is_font:
        before.pop()
    is_argument = bool(before) and _matches(_TAKES_ARGUMENT, before[-1])
    is_argument = is_argument or (len(before) > 1 and before[-2] in _TWO_ARGUMENTS)
    # To TeX, x^12 is x^{1}2: a number of several digits is not one token.
    is_one_token = len(group) == 1 and not _matches(re.compile(r"[\d.]{2,}"), group[0])
    if is_one_token or (not is_argument and (is_font or not group)):
        before += group
    else:
        before.append(tuple(group))


def _matches(pattern: re.Pattern[str], part: "str | Spelling") -> bool:
    return isinstance(part, str) and pattern.fullmatch(part) is not None
