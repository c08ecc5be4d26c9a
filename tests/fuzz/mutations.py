"""Makes inputs: values at the edges of a JSON schema, and damage to values and to text."""

import copy
import re

INTEGERS = [
    0,
    1,
    -1,
    2,
    3,
    7,
    64,
    255,
    4097,
    10**9 - 1,
    2**31,
    2**53,
    2**53 + 1,
    2**63,
    -(2**63) - 1,
    10**300,
]
FLOATS = [0.0, -0.0, 0.5, -0.5, 0.999999, 1.5, 1e-9, 5e-324, 1e9, 1e19, 1e300, 1.7e308, -1.7e308]
TEXTS = [
    *(
        "",
        " ",
        "a",
        "A",
        "Crashed",
        "a.b",
        "a/b",
        "..",
        "-",
        "0",
        "1",
        "-1",
        "1e3",
        "true",
        "null",
        "None",
        "[]",
        "{}",
    ),
    *(
        "\0",
        "\n",
        "a\nb",
        "\x1b[2J",
        "\x85",
        "é",
        "İ",
        "²",
        "٣",
        "😀",
        "\ufeff",
        "%s",
        "{0}",
        "\\",
        '"',
        "x" * 300,
    ),
]
TIMES = [
    *("2026-01-01T12:00:00Z", "2026-01-01T11:00:00.5+05:30", "2026-01-01T12:00:00", "1970-01-01T00:00:00Z"),
    *(
        "0001-01-01T00:00:00Z",
        "0001-01-01T00:00:00+23:59",
        "9999-12-31T23:59:59-23:59",
        "9999-12-31T23:59:59Z",
    ),
]
ODD = [None, True, False, [], {}, [None], [[]], [{}], {"": None}, float("nan"), float("inf"), "\ud800"]
JSON_PIECES = [
    '"',
    "\\",
    "\\u0000",
    "\\ud800",
    ",",
    ":",
    "[",
    "]",
    "{",
    "}",
    "[" * 1100,
    "NaN",
    "1e999",
    "9" * 4400,
]


def any_value(rng):
    return copy.deepcopy(rng.choice(rng.choice([INTEGERS, FLOATS, TEXTS, ODD])))


def _number(rng, schema):
    low, high = schema.get("minimum", -float("inf")), schema.get("maximum", float("inf"))
    usual, edges = ([1, 2, 3, 5, 10], INTEGERS) if schema["type"] == "integer" else ([0.25, 0.5, 1], FLOATS)
    edges = [*edges, *(schema[end] for end in ("minimum", "maximum") if end in schema)]
    return rng.choice([n for n in rng.choice([usual, edges]) if low <= n <= high] or [low])


def _text(rng, schema):
    if schema.get("format") == "date-time":
        return rng.choice(TIMES)
    longest = schema.get("maxLength", 5000)
    options = [*TEXTS, *schema.get("examples", ()), "A" * longest, "😀" * longest]
    return rng.choice([t for t in options if len(t) <= longest and re.search(schema.get("pattern", ""), t)])


def _size(rng, most):
    return min(most, 100) if rng.random() < 0.05 else min(most, rng.choice([0, 1, 1, 2, 3]))


def instance(rng, schema, root=None):
    """A value that fits the schema of a pydantic model, so a new field is fuzzed as soon as it exists."""
    root = root or schema
    if "$ref" in schema:
        return instance(rng, root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if "anyOf" in schema:
        return instance(rng, rng.choice([s for s in schema["anyOf"] if s.get("type") != "null"]), root)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema["type"]:
        case "object" if "properties" in schema:
            required = schema.get("required", ())
            chosen = [name for name in schema["properties"] if name in required or rng.random() < 0.5]
            return {name: instance(rng, schema["properties"][name], root) for name in chosen}
        case "object":
            names = ["loss", *TEXTS[:-1], *map(str, range(100))][
                : _size(rng, schema.get("maxProperties", 100))
            ]
            return {name: instance(rng, schema["additionalProperties"], root) for name in names}
        case "array":
            return [
                instance(rng, schema["items"], root) for _ in range(_size(rng, schema.get("maxItems", 100)))
            ]
        case "string":
            return _text(rng, schema)
        case "boolean":
            return rng.random() < 0.5
    return _number(rng, schema)


def places(value):
    """Each container with each of its keys."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def of_same_type(rng, value):
    if isinstance(value, bool):
        return not value
    kinds = {int: INTEGERS, float: FLOATS, str: TEXTS}
    return rng.choice(kinds[type(value)]) if type(value) in kinds else any_value(rng)


def mutated(rng, value):
    """A copy in which one place has another value, another key, or is gone."""
    value = copy.deepcopy(value)
    if not (found := list(places(value))):
        return any_value(rng)
    (owner, key), (other, other_key) = rng.choice(found), rng.choice(found)
    match rng.randrange(8):
        case 0:
            del owner[key]
        case 1:
            owner[key] = copy.deepcopy(other[other_key])
        case 2 if isinstance(owner, dict):
            owner[rng.choice(TEXTS)] = owner.pop(key)
        case 2:
            owner.append(copy.deepcopy(owner[key]))
        case 3 | 4:
            owner[key] = any_value(rng)
        case _:
            owner[key] = of_same_type(rng, owner[key])
    return value


def garbled(rng, text, pieces):
    """The text with one stretch cut, repeated or replaced by one of the pieces."""
    start = rng.randint(0, len(text))
    end = min(len(text), start + rng.choice([0, 0, 1, 1, 2, 5, 20]))
    if rng.random() < 0.05:
        return text[:start]
    middle = rng.choice(["", text[start:end] * rng.choice([2, 2, 3, 40]), *rng.choices(pieces, k=4)])
    return text[:start] + middle + text[end:]
