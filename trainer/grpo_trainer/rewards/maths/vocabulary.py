"""English words that matter next to a number."""

import re
import string

SCALES = {
    "dozen": 12,
    "hundred": 100,
    "thousand": 10**3,
    "million": 10**6,
    "billion": 10**9,
    "trillion": 10**12,
}

NUMBERS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)


def _words(text: str) -> list[str]:
    return text.split()


_UNIT_SPELLINGS = _words(
    """
    mm/millimeter/millimetre cm/centimeter/centimetre m/meter/metre km/kilometer/kilometre
    in/inch/inches ft/foot/feet yd/yard mi/mile mg/milligram g/gram kg/kilogram lb/pound oz/ounce
    ml/milliliter/millilitre l/liter/litre gal/gallon s/sec/second min/minute h/hr/hour day week month
    yr/year degree/deg rad/radian dollar/usd cent euro mph kph am pm %/percent
    celsius/centigrade fahrenheit atm/atmosphere cal/calorie kcal/kilocalorie
    angstrom erg torr mmhg amu kwh lightspeed
    """
)
_UNITS = {spelling: group.split("/")[0] for group in _UNIT_SPELLINGS for spelling in group.split("/")}

DIRECTIONS = {
    spelling: group.split("/")[0]
    for group in _words(
        """
        north south east west left/leftward right/rightward up/upward/upwards down/downward/downwards
        above below clockwise counterclockwise/anticlockwise increase decrease maximum minimum
        gain/profit loss absorbed released attractive repulsive
        """
    )
    for spelling in group.split("/")
}
"""Words after a number that may be left out, but not swapped for each other."""

# The case of these symbols matters: mW is not MW.
_PREFIXES = {"": "", "n": "nano", "u": "micro", "m": "milli", "k": "kilo", "M": "mega", "G": "giga"}
_SI_NAMES = dict(
    pair.split("/")
    for pair in _words(
        """
        m/meter s/second g/gram J/joule N/newton W/watt V/volt A/ampere K/kelvin C/coulomb F/farad T/tesla
        H/henry Pa/pascal Hz/hertz eV/electronvolt mol/mole M/molar Wb/weber ohm/ohm pc/parsec
        """
    )
)
_SI_UNITS = {
    spelling: prefix + symbol
    for prefix, prefix_name in _PREFIXES.items()
    for symbol, name in _SI_NAMES.items()
    for spelling in (prefix + symbol, prefix_name + name, f"{prefix_name}{name}s")
}

# After a number, any other word is taken for what is counted ("5 apples"). These change or withdraw it.
QUALIFIERS = frozenset(
    _words(
        """
        or not no plus minus times over divided multiplied squared cubed factorial root point power
        half halves thirds fourths fifths sixths sevenths eighths ninths tenths hundredths thousandths
        than least most maybe perhaps possibly wrong incorrect repeating mod modulo negative
        """
    )
)


SHORT_WORDS = frozenset(_words("is of to it as be in on so we if my an he"))
"""Words when they stand between blanks, and products of variables anywhere else."""

GLUED_UNITS = ("mm", "cm", "km", "kg", "ft")
"""Units even with no blank after the number. Others, such as `mg`, are too often products."""


def unit(word: str) -> str | None:
    """One name for all spellings of a unit of measure."""
    lower = word.lower()
    if word in _SI_UNITS:
        return _SI_UNITS[word]
    if len(word) <= 2:
        return _UNITS.get(lower)
    return _UNITS.get(lower) or _UNITS.get(lower.removesuffix("s")) or _SI_UNITS.get(lower)


def may_be_product(word: str) -> bool:
    """Whether a unit's symbol, outside `\\text`, is as likely to be variables: `2 kT`, `3 mV`."""
    return len(word) == 2 and word.lower() not in _UNITS and word not in ("kJ", "kW", "eV", "Hz", "Pa", "nm")


def is_part_of_unit(word: str) -> bool:
    """Whether it can follow the slash or the dot in `km/h` or `sq. units`."""
    return word.isalpha() and (len(word) > 1 or unit(word) is not None)


def is_word(letters: str) -> bool:
    """Whether a run of letters is English, and not a product of variables such as `xy` or `abc`."""
    lower = letters.lower()
    if len(lower) < 3:
        return lower == "no"
    is_variables = lower in string.ascii_lowercase or re.fullmatch("[a-z]?[xyz]{2,}", lower)
    return any(vowel in lower for vowel in "aeiou") and not is_variables
