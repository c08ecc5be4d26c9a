"""LiveCodeBench's releases, prompt and tests."""

import base64
import io
import json
import pickle
import zlib
from collections.abc import Mapping
from datetime import date, datetime
from typing import Any, NoReturn

from grpo_api.base import Json
from grpo_api.benchmarks import Benchmark
from grpo_trainer.rewards.code.problems import BadRowError, structured

_MAX_DECODED_BYTES = 2 << 30

# The prompt is part of the protocol. It is lighteval's (MIT), adapted there from LiveCodeBench's own (MIT).
_QUESTION = (
    "You will be given a question (problem specification) and will generate a correct Python program that "
    "matches the specification and passes all tests.\n\nQuestion: {}\n\n"
)
_WITH_STARTER = (
    "You will use the following starter code to write the solution to the problem and enclose your code "
    "within delimiters.\n```python\n{}\n```\n\n"
)
_WITH_STDIN = (
    "Read the inputs from stdin solve the problem and write the answer to stdout (do not directly test on "
    "the sample inputs). Enclose your code within delimiters as follows. Ensure that when the python program "
    "runs, it reads the inputs, runs the algorithm and writes output to STDOUT.\n"
    "```python\n# YOUR CODE HERE\n```\n\n"
)


def is_in_window(row: Mapping[str, Any], benchmark: Benchmark) -> bool:
    """Says whether a contest is between the benchmark's dates. Both end days count whole."""
    if not (benchmark.start_date or benchmark.end_date):
        return True
    value = row.get("contest_date")
    try:
        day = (value if isinstance(value, date) else datetime.fromisoformat(str(value).strip())).isoformat()
    except ValueError:
        raise BadRowError(
            f"contest_date is {value!r:.40}, and a date window needs it. Write it as 2024-08-01"
        ) from None
    return (benchmark.start_date or "") <= day[:10] <= (benchmark.end_date or "9")


def prompt(row: Mapping[str, Any]) -> str:
    starter = row.get("starter_code")
    return _QUESTION.format(row["question_content"]) + (
        _WITH_STARTER.format(starter) if starter else _WITH_STDIN
    )


def tests(row: Mapping[str, Any]) -> Json:
    """Gives the public tests and then the private ones, as the code rewards read them."""
    cases = [case for column in ("public_test_cases", "private_test_cases") for case in _cases(row, column)]
    metadata = structured(row.get("metadata"), "metadata")
    function = metadata.get("func_name") if isinstance(metadata, Mapping) else None
    if not function and any(case.get("testtype") == "functional" for case in cases):
        raise BadRowError("its tests call a function, but metadata has no func_name. Add it")
    kind = "functional" if function else "stdin"
    return {
        "language": "python",
        "fn_name": function,
        "test_cases": [{"input": case["input"], "output": case["output"], "type": kind} for case in cases],
    }


def _cases(row: Mapping[str, Any], column: str) -> list[Json]:
    cell = row.get(column)
    is_packed = isinstance(cell, str) and cell.lstrip()[:1] not in ("[", "")
    cases = structured(_unpack(cell, column) if is_packed else cell, column) or []
    if not isinstance(cases, list) or not all(
        isinstance(case, dict) and {"input", "output"} <= case.keys() for case in cases
    ):
        example = json.dumps([{"input": "1 2\n", "output": "3\n", "testtype": "stdin"}])
        raise BadRowError(f"{column} is not a list of tests. Store {example}")
    return cases


class _PlainUnpickler(pickle.Unpickler):
    """Loads no class and no function, and so can call none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it would load {module}.{name}")


def _unpack(cell: Any, column: str) -> str:
    """Unpacks private tests, which are base64 of zlib of a pickle of JSON text."""
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(cell), _MAX_DECODED_BYTES)
        if not inflater.eof:
            raise ValueError("it is cut short, or too large")
        text = _PlainUnpickler(io.BytesIO(pickled)).load()
        if not isinstance(text, str):
            raise ValueError(f"it holds a {type(text).__name__}")
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise BadRowError(
            f"{column} is neither JSON nor packed JSON text ({error!s:.100}). Store the tests as JSON"
        ) from None
    return text
