"""Says what is wrong with a request or a call."""

from pydantic import ValidationError

_LONGEST_PART = 300


def first_problem(error: ValidationError, whole: str) -> str:
    """The place and the cause. Each is cut, since it can quote a key or a tag of any length."""
    first = error.errors(include_input=False)[0]
    place = ".".join(map(str, first["loc"])) or whole
    return f"{place[:_LONGEST_PART]}: {first['msg'][:_LONGEST_PART]}"
