"""Completions whose worth is known beforehand, built from a row."""

import json
import zlib
from dataclasses import dataclass, field

from grpo_api.grading import Case
from grpo_api.rewards import MATHS_REWARDS, Reward
from grpo_trainer.data.prompts import Messages
from grpo_trainer.data.rows import Row
from grpo_trainer.rewards.code.problems import BadRowError, Problem, row_language, structured
from grpo_trainer.rewards.maths.golds import accepted_answers
from grpo_trainer.rewards.samples import Sample

NO_ANSWER = "I do not know."
_WRONG_NUMBER = "\\boxed{-987654321.125}"
# A source may have a MiB, and a byte of output takes up to four characters in it.
_MAX_TABLE_BYTES = 200_000

_PYTHON = """import sys, zlib
table = {table!r}
sys.stdout.buffer.write(bytes.fromhex(table[zlib.crc32(sys.stdin.buffer.read())]))
"""
_FUNCTION = """import json
def {name}(*arguments):
    keyed = lambda value: dict(value["$items"]) if value.keys() == {{"$items"}} else value
    table = json.loads(bytes.fromhex({table!r}), object_hook=keyed)
    return next(out for given, out in table if given == list(arguments))
"""
_CPP = """#include <cstdio>
int main() {{
    unsigned crc = ~0U;
    for (int c; (c = std::getchar()) != EOF;) {{
        crc ^= c;
        for (int bit = 0; bit < 8; bit++) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
    }}
    switch (~crc) {{
{cases}
    }}
}}
"""
_WRONG_PROGRAMS = {
    "python": 'print("not the answer")\n',
    "cpp": '#include <cstdio>\nint main() { std::puts("not the answer"); }\n',
}


@dataclass(frozen=True)
class Posed:
    """A row as the model gets it."""

    place: str
    row: Row
    messages: Messages
    think_opened: bool
    prompt_text: str | None = None


@dataclass(frozen=True)
class Probe:
    """Pairs a wrong completion with right ones, to see whether a reward tells them apart."""

    wrong: Sample
    right: list[Sample] = field(default_factory=list)
    """One of these must earn more than `wrong`. There are none if no right answer can be known."""


def completed(posed: Posed, text: str, tokens: int = 1) -> Sample:
    return Sample(
        posed.messages, text, [0] * tokens, posed.row, 0, posed.think_opened, posed.prompt_text, posed.place
    )


def answered(posed: Posed, answer: str) -> Sample:
    """Makes a sample that gives this answer, with the thinking and the tags that the format rewards want."""
    thinking = "Step 1: read.\nStep 2: solve.\nStep 3: check.\n</think>\n"
    opening = "" if posed.think_opened else "<think>\n"
    return completed(posed, f"{opening}{thinking}<answer>\n{answer}\n</answer>")


def _program(posed: Posed, language: str, source: str) -> Sample:
    return answered(posed, f"```{language}\n{source}```")


def _cpp_case(key: int, output: bytes) -> str:
    escaped = "".join(f"\\{byte:03o}" for byte in output)
    return f'    case {key}U: std::fwrite("{escaped}", 1, {len(output)}, stdout); break;'


def _tests(problem: Problem) -> list[Case]:
    return [test for part in problem.parts for test in part.tests]


def lookup_program(problem: Problem) -> str | None:
    """A program that knows each test's output. None where the program has to talk to other code."""
    suite, tests = problem.parts[0], _tests(problem)
    if suite.harness:
        return None
    table_bytes = sum(len(test.output) + 20 for test in tests)
    if suite.function:
        table_bytes += sum(len(test.input) for test in tests)
    if suite.manager or any(name.endswith(".cpp") for name in suite.files) or table_bytes > _MAX_TABLE_BYTES:
        return None
    # Outputs are escaped, so that no fence or tag in them can end the program early.
    if suite.function:
        pairs = [[json.loads(test.input), json.loads(test.output)] for test in tests]
        return _FUNCTION.format(name=suite.function, table=json.dumps(pairs).encode().hex())
    outputs = {zlib.crc32(test.input): test.output for test in tests}
    if len(outputs) < len({test.input for test in tests}):
        return None
    if suite.language == "python":
        return _PYTHON.format(table={key: output.hex() for key, output in outputs.items()})
    return _CPP.format(cases="\n".join(_cpp_case(*item) for item in outputs.items()))


def for_code(posed: Posed, problem: Problem) -> Probe:
    language, right = problem.parts[0].language, lookup_program(problem)
    wrong = _program(posed, language, _WRONG_PROGRAMS[language])
    return Probe(wrong, [_program(posed, language, right)] if right else [])


def _language(reward: Reward, row: Row) -> str:
    try:
        return row_language(reward, row, structured(row.get("verification_info"), "verification_info"))
    except BadRowError:
        return row_language(reward, row)


def for_text(reward: Reward, posed: Posed, max_completion_tokens: int) -> Probe:
    """Builds the probe for a built-in reward that runs no code."""
    if reward.name in MATHS_REWARDS:
        # The cell holds a whole solution, or the answer alone.
        gold = accepted_answers(posed.row[reward.data_column or ""])[0].rpartition("</think>")[2]
        right = [answered(posed, text) for text in (gold, f"\\boxed{{{gold}}}")]
        return Probe(answered(posed, _WRONG_NUMBER), right)
    plain = completed(posed, NO_ANSWER)
    match reward.name:
        case "format" if reward.pattern:
            return Probe(plain)
        case "countdown":
            return Probe(plain)
        case "code_format":
            return Probe(plain, [_program(posed, _language(reward, posed.row), "pass\n")])
        case "repetition_penalty":
            return Probe(completed(posed, "again " * 4 * (reward.ngram_size or 3)), [plain])
        case "soft_overlong_punishment":
            return Probe(completed(posed, NO_ANSWER, max_completion_tokens), [plain])
    return Probe(plain, [answered(posed, "42")])
