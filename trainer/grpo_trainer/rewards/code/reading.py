"""Reads the tests of a row, in whichever form it has them."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any, cast

from pydantic import ValidationError

from grpo_api.grading import MAX_TEST_BYTES, MIB
from grpo_api.rewards import CONTEST_REWARDS, Reward
from grpo_trainer.rewards.code import code_tests, contests, verification
from grpo_trainer.rewards.code.problems import BadRowError, Problem


def read_problem(
    reward: Reward, row: Mapping[str, Any], *, stop_early: bool = False, fetches: bool = True
) -> Problem:
    """Reads a row's tests. Without `fetches`, an empty test stands for those that are stored outside the row.

    Raises BadRowError for a fault of the row, and other errors where stored tests are out of reach.
    """
    try:
        if reward.name in CONTEST_REWARDS:
            read = contests.read_codeforces if reward.name == "cf_code" else contests.read_ioi
            return read(reward, row, stop_early=stop_early, fetches=fetches)
        column = reward.data_column or ""
        # Tests can take megabytes, so their text is parsed once for both readers.
        row = ChainMap({column: code_tests.cell_value(row[column], column)}, cast(dict[str, Any], row))
        problem = code_tests.read_problem(reward, row, stop_early=stop_early)
        return problem or verification.read_problem(reward, row, stop_early=stop_early)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadRowError(
            f"the sandbox cannot take this row's {'.'.join(map(str, first['loc']))} "
            f"({first['input']!r:.60}): {first['msg']}. Fix the row or leave it out"
        ) from error
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError) as error:
        # A cell can hold anything, at any depth.
        raise BadRowError(
            f"this row's tests cannot be read ({type(error).__name__}: {error!s:.100}). "
            "Fix the row or leave it out"
        ) from error


def why_unusable(reward: Reward, row: Mapping[str, Any]) -> str | None:
    """Why a code reward cannot use the row's tests, or None. It runs nothing and opens no file."""
    try:
        if read_problem(reward, row, fetches=False).parts:
            return None
    except BadRowError as error:
        return f"reward {reward.label}: {error}."
    kinds = ", or is interactive or output-only" if reward.name in CONTEST_REWARDS else ""
    return (
        f"reward {reward.label}: the row has no tests, or a test of over {MAX_TEST_BYTES // MIB} MiB{kinds}. "
        "Fix the row or leave it out."
    )
