"""Reads a row as a task that is graded by its end state: what it starts from, and the tests that follow."""

import base64
import posixpath
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from grpo_api.grading import MIB
from grpo_api.rewards import Reward
from grpo_api.session_pods import ImageName
from grpo_api.sessions import MAX_CALL_SECONDS, MAX_FILE_BYTES
from grpo_trainer.data.cells import BadCell, Row, is_empty, unpacked

MAX_FILES = 5000
MAX_TOTAL_BYTES = 64 * MIB
"""These two bound each set of files that is put into a session."""
DEFAULT_SECONDS = 600
UNUSABLE_COLUMN = "unusable"
"""It holds the reason why a task that was converted from another format cannot be played."""
STAND_INS = ("pytest", "pytest.py", "_pytest", "unittest", "unittest.py")
"""These are guarded only where they are new. One that the task began with is its own code."""
GUARDED = (
    *("conftest.py", "pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
    *("tox.ini", "setup.cfg", "pyproject.toml"),
    *("sitecustomize*", "usercustomize*", "site-packages", "dist-packages", "*.dist-info", "*.egg-info"),
    *STAND_INS,
    *(".git", ".venv", "node_modules", ".cache", ".pytest_cache", "__pycache__", "*.pyc"),
)
"""Names through which a change would steer the test runner or the tool chain, and not the code under test."""

_COLUMNS = ("image", "workdir", "env", "files", "setup")
_MAX_COMMAND_BYTES = 64 * 1024
_MAX_VARIABLES_BYTES = 16 * 1024
_MAX_PATH_BYTES = 1024


def _text(value: str, limit: int) -> str:
    if "\0" in value:
        raise ValueError("it holds a NUL character; remove that")
    if len(value.encode()) > limit:
        raise ValueError(f"it has more than {limit:,} bytes; shorten it")
    return value


def _path(value: str) -> str:
    if not value.strip() or "\n" in value or ".." in value.split("/"):
        raise ValueError(f"{value!r:.80} is no usable path; give one on a single line, without `..`")
    return posixpath.normpath(re.sub("^/+", "/", _text(value, _MAX_PATH_BYTES)))


def _inner_path(value: str) -> str:
    if (path := _path(value)) in (".", "/"):
        raise ValueError(f"{value!r} is a whole folder; name something inside it")
    return path


def _structure(value: Any) -> Any:
    """A table's cell holds an object as text, and Arrow gives each object the keys of all others."""
    value = unpacked(value)
    if isinstance(value, str) and re.match(r"""\s*(\[\s*)?\{\s*["']""", value):
        raise ValueError("it starts as an object, but is not valid JSON; write it with json.dumps")
    return (
        {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value
    )


def _mapping(value: Any) -> Any:
    """Arrow gives a map as a list of pairs."""
    value = _structure(value)
    is_pairs = isinstance(value, list) and all(isinstance(each, tuple) for each in value)
    return dict(value) if is_pairs else value


def _variables(variables: dict[str, str]) -> dict[str, str]:
    if bad := [name for name in variables if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name)]:
        raise ValueError(f"{bad[0]!r:.80} is no name of a variable; use letters, digits and _")
    if extended := [name for name, value in variables.items() if re.search(rf"\$\{{?{name}\b", value)]:
        raise ValueError(f"${extended[0]:.80} is not filled in; write the whole value out")
    _text("".join(f"{name}={value}" for name, value in variables.items()), _MAX_VARIABLES_BYTES)
    return variables


_Folder = Annotated[str, AfterValidator(lambda text: _path(text.strip()))]
_InnerPath = Annotated[str, AfterValidator(_inner_path)]
_Paths = Annotated[
    tuple[_InnerPath, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(max_length=64),
]
_Image = Annotated[ImageName, BeforeValidator(lambda name: str(name).strip())]
_Variables = Annotated[dict[str, str], BeforeValidator(_mapping), AfterValidator(_variables)]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)


class _WrittenFile(_Part):
    path: _InnerPath
    content: bytes = b""
    base64: str | None = None
    executable: bool | None = None


@dataclass(frozen=True)
class File:
    path: str
    """From the working folder, unless it is absolute."""
    content: bytes
    is_executable: bool = False


def _file(given: Any) -> File:
    written = _WrittenFile.model_validate(_structure(given))
    content = written.content
    if written.base64 is not None:
        content = base64.b64decode("".join(written.base64.split()), validate=True)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{written.path} has over {MAX_FILE_BYTES // MIB} MiB; put it into the image")
    is_executable = content.startswith(b"#!") if written.executable is None else written.executable
    return File(written.path, content, is_executable)


def _files(value: Any) -> list[File]:
    if isinstance(value := _mapping(value), dict):
        value = [
            {"path": path, **(each if isinstance(each, dict) else {"content": each})}
            for path, each in value.items()
        ]
    if not isinstance(value, list):
        raise ValueError('it must give the text of each path, as in {"main.py": "print(1)"}')
    files = list(map(_file, value))
    if len(files) > MAX_FILES or sum(len(each.content) for each in files) > MAX_TOTAL_BYTES:
        limit = f"{MAX_FILES:,} files or {MAX_TOTAL_BYTES // MIB} MiB"
        raise ValueError(f"it has more than {limit}; put them into the image")
    return files


_Files = Annotated[tuple[File, ...], BeforeValidator(_files)]


class Script(_Part):
    """Files to write, and then a command to run. Text alone is the command."""

    files: _Files = ()
    command: Annotated[str, AfterValidator(lambda text: _text(text, _MAX_COMMAND_BYTES))] = ""
    env: _Variables = {}
    timeout_seconds: float = Field(DEFAULT_SECONDS, gt=0, le=MAX_CALL_SECONDS)

    @model_validator(mode="before")
    @classmethod
    def _from_cell(cls, value: Any) -> Any:
        value = _structure(value)
        return {"command": value} if isinstance(value, str) else value


class HiddenTests(Script):
    """What runs after the episode. docs/reference/tasks.md describes each field."""

    session: Literal["New", "Same", "Both"] = "New"
    reward_file: _Paths = ()
    clear: _Paths = ()
    only: _Paths = ()
    ignore: _Paths = ()
    allow: _Paths = ()
    artifacts: _Paths = ()
    image: _Image | None = None
    workdir: _Folder | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.command.strip():
            raise ValueError('it needs a command, as in {"command": "pytest -q"}')
        if unknown := [name for name in self.allow if name not in GUARDED]:
            raise ValueError(f"allow has {unknown[0]!r:.80}, which is not guarded; remove it")
        if not self.artifacts and any(map(posixpath.isabs, (*self.only, *self.ignore))):
            raise ValueError("only and ignore take paths from the working folder; start none with /")
        if self.image and not self.artifacts:
            raise ValueError("tests with an image of their own need artifacts, the paths to give them")
        if self.workdir and not self.image:
            raise ValueError("only tests with an image of their own have a workdir; use the row's")
        return self


class TaskRow(_Part):
    """A task, as the reward `end_state` reads it."""

    image: _Image | None = None
    workdir: _Folder | None = None
    env: _Variables = {}
    files: _Files = ()
    setup: Script = Script()
    tests: HiddenTests
    solution: Script | None = None

    @property
    def images(self) -> list[str]:
        return [image for image in (self.image, self.tests.image) if image]


def task_columns(reward: Reward) -> tuple[str, ...]:
    return (*_COLUMNS, "solution", UNUSABLE_COLUMN, reward.data_column or "")


def _explained(error: ValidationError, tests_column: str) -> str:
    fault = error.errors(include_url=False, include_input=False)[0]
    column, *inner = map(str, fault["loc"])
    cause = {
        "extra_forbidden": "there is no such key; see docs/reference/tasks.md for those that exist",
        "model_type": "it must be an object",
        "string_pattern_mismatch": "it must name an image, as python:3.12-slim does",
    }.get(fault["type"], fault["msg"].removeprefix("Value error, "))
    return f"{'.'.join([tests_column if column == 'tests' else column, *inner]):.200}: {cause}"


def read_task(row: Row, reward: Reward) -> TaskRow:
    """Reads the row, and applies what the reward overrides. Raises BadCell."""
    if not is_empty(reason := row.get(UNUSABLE_COLUMN)) and reason:
        raise BadCell(str(reason))
    column = reward.data_column or ""
    if is_empty(tests := row.get(column)):
        raise BadCell(f'{column}: it is empty; give the tests, as in {{"command": "pytest -q"}}')
    cells = {name: cell for name in _COLUMNS if not is_empty(cell := row.get(name))}
    # Text in that column is a gold answer, a patch or prose, none of which can be run.
    if isinstance(solution := unpacked(row.get("solution")), dict) and any(solution.values()):
        cells["solution"] = solution
    try:
        task = TaskRow.model_validate(cells | {"tests": tests})
    except ValidationError as error:
        raise BadCell(_explained(error, column)) from None
    overrides = {"session": reward.session, "timeout_seconds": reward.timeout_seconds}
    final = task.tests.model_copy(update={key: value for key, value in overrides.items() if value})
    if final.session != "New" and final.image:
        raise BadCell("its tests have an image of their own, so they need a new session; remove `session`")
    return task.model_copy(update={"tests": final})
