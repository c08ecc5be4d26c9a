"""The wire protocol of the sandbox router.

`POST /v1/grade` takes a `GradeRequest` as `application/json`, with `Authorization: Bearer TOKEN`. Send
`request.model_dump_json()` and read the answer with `GradeReply.model_validate_json`.

| Status | Meaning | The client |
| --- | --- | --- |
| 200 | A `GradeReply`: one `Grade` per program, in order | checks each `Grade.failure` |
| 400, 415 | The request is malformed or breaks a limit stated here | does not retry |
| 401 | The token is missing or wrong | does not retry |
| 413 | The body is over `MAX_REQUEST_BYTES` | splits the request |
| 429 | The queue is full; nothing was accepted | waits `Retry-After` seconds; this is not an outage |
| 503 | The replica is draining | retries on a new connection, after `Retry-After` seconds |

Every answer but 200 carries a `Refusal`. Any other status, a lost connection and a cut body are outages.
Grading is idempotent, so any request may be sent again, to any replica.

A 200 may take minutes. Until its JSON is ready the router sends a newline every `HEARTBEAT_SECONDS`, so a
client sets a time-out on silence, not on the whole call. Closing the connection withdraws the work.

Whatever a program does is its own fault, and shows as a `Verdict` with a score of 0. `Grade.failure` is set
only when the fault is the router's or the data's: such a grade has no score and must never count as 0.
"""

import base64
from enum import StrEnum
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from grpo_api.base import ApiModel, Document

GRADE_PATH = "/v1/grade"
HEARTBEAT_SECONDS = 5

MIB = 1 << 20
MAX_REQUEST_BYTES = 256 * MIB
MAX_PROGRAMS = 256
MAX_TESTS = 4096
MAX_FILES = 64
MAX_SOURCE_BYTES = MIB
MAX_TEST_BYTES = 64 * MIB
MAX_CODE_TESTS_BYTES = 4 * MIB
MAX_TIME_SECONDS = 60
MAX_MEMORY_MIB = 8192


def _to_bytes(value: object) -> object:
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    if isinstance(value, dict) and isinstance(value.get("base64"), str):
        return base64.b64decode(value["base64"], validate=True)
    return value


def _to_wire(value: bytes) -> str | dict[str, str]:
    try:
        return value.decode()
    except UnicodeDecodeError:
        return {"base64": base64.b64encode(value).decode()}


# Any bytes. On the wire: a string where they are UTF-8, else {"base64": "..."}. A `str` is accepted too.
_Wire = (BeforeValidator(_to_bytes), PlainSerializer(_to_wire, when_used="json"))
Source = Annotated[bytes, Field(max_length=MAX_SOURCE_BYTES), *_Wire]
Data = Annotated[bytes, Field(max_length=MAX_TEST_BYTES), *_Wire]

# A name with no folder: all the files of a build lie side by side.
FileName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.+-]{0,99}$")]
Files = Annotated[dict[FileName, Source], Field(max_length=MAX_FILES)]
Language = Literal["python", "cpp"]


class Case(ApiModel):
    """One test. With `Suite.function`, `input` is a JSON array of arguments and `output` a JSON value.

    Among the arguments, `{"$items": [[key, value], ...]}` is a dict whose keys need not be strings.
    With `Suite.harness`, `input` is the test's code or its name, and there is no `output`.
    """

    input: Data
    output: Data = b""


class Limits(ApiModel):
    """What one test may use. Time is CPU time, so a busy router does not change a verdict."""

    time_seconds: float = Field(5.0, gt=0, le=MAX_TIME_SECONDS)
    memory_mib: int = Field(1024, ge=16, le=MAX_MEMORY_MIB, description="Resident memory.")


class Comparison(ApiModel):
    """How output is matched when there is no checker. The whole output must match in every mode.

    - `Lines`: line ends, blanks at the end of a line and empty lines at the end do not count.
    - `Tokens`: only the sequence of whitespace-separated words counts, as on Codeforces and in CMS.
    - `LiveCodeBench`: blanks around the text and around each line do not count, and a line of numbers
      matches one of equal decimals (`1.0` is `1`).

    Returned values are compared as JSON: 1 equals 1.0, and only under `LiveCodeBench` does it equal true.
    """

    mode: Literal["Lines", "Tokens", "LiveCodeBench"] = "Lines"
    float_tolerance: float = Field(
        0.0, ge=0, le=1, description="Absolute or relative error allowed where a non-integer is expected."
    )
    unwraps: bool = Field(False, description="Where a list of one item is expected, the item matches too.")


class Checker(ApiModel):
    """A program that judges an output: `checker input.txt correct_output.txt solution_output.txt`.

    It prints a score first. `Codeforces` (open-r1's `generated_checker`): 1 or 100 passes and all else
    fails. `CMS` (the IOI's `checker/checker.cpp`): a fraction from 0 to 1. A checker that crashes fails the
    test, unless it also crashes on the expected output: then the suite is at fault.
    """

    language: Language
    convention: Literal["Codeforces", "CMS"]
    source: Source
    files: Files = Field({}, description="Put beside the source, such as `testlib.h`.")


class Manager(ApiModel):
    """The C++ manager of a CMS communication task (the IOI's `graders/manager.cpp`).

    It reads the test's input, talks to each copy of the program over two pipes whose paths are its
    arguments (from the program, then to it), and prints a fraction from 0 to 1. A copy has the pipes as its
    standard input and output (`Stdio`), or as arguments, to it and then from it (`Fifos`). Where there are
    several copies, each gets its index as its last argument.
    """

    source: Source
    files: Files = Field({}, description="Put beside the source.")
    processes: int = Field(1, ge=1, le=4)
    io: Literal["Stdio", "Fifos"] = "Fifos"


class Harness(ApiModel):
    """Makes the tests Python code. They run in one process and the program, as `solution`, in another.

    The tests' process runs `imports`, `given` and `prelude`; a failure so far is the suite's. Then the
    program runs, the tests take `names` from it, and `setup` runs; a later failure is the program's.

    With `Statements`, a test is code that must not raise. With `Pytest`, `prelude` and `setup` are the two
    halves of a file, and a test is the name of a function in it, such as `TestAdd::test_small`.
    """

    runner: Literal["Statements", "Pytest"]
    imports: list[str] = Field([], description="Import statements that must work.")
    given: Data = Field(b"", description="Imports and helpers that the program gets too. No secrets.")
    node_classes: list[str] = Field([], description="Classes of `given` whose instances cross as copies.")
    prelude: Data = b""
    names: list[str] = Field([])
    setup: Data = b""
    patched: list[str] = Field(
        [], description="Such as `builtins.input`: when the tests replace one, so does the program."
    )
    may_skip: list[str] = Field([], description="Tests for which a skip is `Excluded`, and no failure.")
    together: bool = Field(False, description="The tests share their processes, and so their state.")


class Suite(ApiModel):
    """The tests of one problem and how to run them. All the programs of a group share one."""

    language: Language = "python"
    tests: list[Case] = Field(min_length=1, max_length=MAX_TESTS)
    limits: Limits = Limits()
    stop_at_first_failure: bool = Field(False, description="Skip all tests after one that scores 0.")
    comparison: Comparison = Comparison()
    checker: Checker | None = None
    manager: Manager | None = None
    harness: Harness | None = None
    function: str | None = Field(
        None,
        pattern=r"^[^\W\d]\w{0,199}$",
        description="Python: call this method of `Solution`, or else this function of the module.",
    )
    preamble: bool | Literal["Verl"] = Field(
        False, description="Python: start with LiveCodeBench's implicit imports. `Verl` also recurses deeper."
    )
    file_io: bool = Field(
        False, description="Also offer the input as `input.txt`, and take `output.txt` if it is written."
    )
    files: Files = Field(
        {}, description="C++: headers, and graders or stubs; every `.cpp` is linked with the program."
    )
    source_name: FileName = Field("main.cpp", description="C++: the program's name; replaces such a file.")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.language == "cpp" and (self.function or self.preamble):
            raise ValueError("function and preamble need the language python")
        if self.language == "python" and (self.files or self.manager):
            raise ValueError("files and manager need the language cpp")
        if sum(map(bool, (self.function, self.checker, self.manager))) > 1:
            raise ValueError("give at most one of function, checker and manager")
        if self.file_io and (self.function or self.manager):
            raise ValueError("fileIo goes with neither function nor manager")
        if self.harness and (self.language != "python" or self.function or self.checker or self.file_io):
            raise ValueError("harness needs the language python, and none of function, checker and fileIo")
        return self


class Program(ApiModel):
    """Source code, already taken out of its fence."""

    source: Source
    suite: int = Field(0, ge=0, description="An index into `GradeRequest.suites`.")


class GradeRequest(ApiModel):
    """A batch. Programs run in parallel, and the tests of one program in order."""

    suites: list[Suite] = Field(min_length=1, max_length=MAX_PROGRAMS)
    programs: list[Program] = Field(min_length=1, max_length=MAX_PROGRAMS)

    @model_validator(mode="after")
    def _suites_exist(self) -> Self:
        if any(program.suite >= len(self.suites) for program in self.programs):
            raise ValueError(f"a program names a suite beyond the {len(self.suites)} given")
        return self


class Verdict(StrEnum):
    """How one test ended. All but `Passed` and `Partial` score 0.

    `Skipped` was not run, after a failure. `Excluded` was skipped by its own file, and does not count.
    """

    PASSED = "Passed"
    PARTIAL = "Partial"
    WRONG_ANSWER = "WrongAnswer"
    COMPILE_ERROR = "CompileError"
    RUNTIME_ERROR = "RuntimeError"
    TIME_LIMIT = "TimeLimit"
    MEMORY_LIMIT = "MemoryLimit"
    OUTPUT_LIMIT = "OutputLimit"
    SKIPPED = "Skipped"
    EXCLUDED = "Excluded"


class CaseResult(Document):
    verdict: Verdict
    score: float = Field(0.0, ge=0, le=1)
    cpu_seconds: float = 0.0


class Failure(Document):
    """Why there is no grade. `Outage` is worth a retry; `BadSuite`, such as a broken checker, is not."""

    reason: Literal["Outage", "BadSuite"]
    message: str


class Grade(Document):
    """Either one result for each test of the suite, or a failure and no results.

    A program that does not compile, Python with a syntax error included, has `CompileError` for every test.
    """

    results: list[CaseResult] = Field([])
    failure: Failure | None = None
    detail: str = Field("", description="For people: the end of what the first failing test wrote to stderr.")

    @property
    def score(self) -> float | None:
        """The mean over the tests that count, skipped ones included; None after a failure."""
        counted = self._counted()
        return sum(result.score for result in counted) / len(counted) if counted else None

    @property
    def passed(self) -> bool:
        counted = self._counted()
        return bool(counted) and all(result.verdict is Verdict.PASSED for result in counted)

    def _counted(self) -> list[CaseResult]:
        return [result for result in self.results if result.verdict is not Verdict.EXCLUDED]


class GradeReply(Document):
    grades: list[Grade]


class Refusal(Document):
    """The body of every answer but 200."""

    message: str
