"""Reads a folder of Harbor's tasks as rows for the reward `end_state`."""

import base64
import os
import re
import tomllib
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_api.grading import MIB
from grpo_api.sessions import MAX_CALL_SECONDS, MAX_FILE_BYTES
from grpo_api.text import read_text
from grpo_trainer.data.cells import BadCell
from grpo_trainer.data.tasks import MAX_FILES, MAX_TOTAL_BYTES, UNUSABLE_COLUMN

_CONFIG, _INSTRUCTION = "task.toml", "instruction.md"
_COMPOSE = "docker-compose.yaml"
_MAX_DEPTH = 3
_REWARD_FILES = ["/logs/verifier/reward.json", "/logs/verifier/reward.txt"]
_SETUP = (
    "mkdir -p /logs/agent /logs/artifacts /logs/verifier"
    " || { echo 'Harbor tasks run as root. Set spec.sandbox.pods.root to true.'; exit 1; }"
)


class _Environment(BaseModel):
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    os: str = "linux"
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None
    healthcheck: Any = None


class _Phase(BaseModel):
    """One of the tables `agent`, `solution` and `verifier`."""

    timeout_sec: float | None = None
    user: str | int | None = None
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: _Environment | None = None
    collect: Any = None


class _Artifact(BaseModel):
    source: str
    exclude: list[str] = []
    service: str | None = None


class _Config(BaseModel):
    """What matters here of task.toml. Like Harbor, it passes over keys that it does not know."""

    environment: _Environment = _Environment()
    agent: _Phase = _Phase()
    solution: _Phase = _Phase()
    verifier: _Phase = _Phase()
    artifacts: list[str | _Artifact] = []
    steps: Any = None

    @property
    def collected(self) -> list[_Artifact]:
        given = ["/logs/artifacts", *self.artifacts]
        return [_Artifact(source=each) if isinstance(each, str) else each for each in given]

    @property
    def is_separate(self) -> bool:
        return self.verifier.environment_mode == "separate" or self.verifier.environment is not None


def task_folders(folder: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    """Yields the folder if it is a task, and else the tasks below it, by name."""
    if (folder / _CONFIG).exists() or (folder / _INSTRUCTION).exists():
        yield folder
    elif depth:
        for child in sorted(folder.iterdir()):
            if child.is_dir() and not child.name.startswith((".", "__MACOSX", "lost+found")):
                yield from task_folders(child, depth - 1)


def _lacking(config: _Config, task: Path) -> Iterator[str]:
    """Yields what the task asks for and sessions do not have."""
    tables = {"environment": config.environment, "verifier.environment": config.verifier.environment}
    for name, table in tables.items():
        keys = ("gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck")
        yield from (f"{name}.{key}" for key in keys if getattr(table, key, None))
        if table and table.os.lower() != "linux":
            yield f"{name}.os = {table.os!r:.40}"
    users = {"agent.user": config.agent.user, "verifier.user": config.verifier.user}
    yield from (f"{key} other than root" for key, user in users.items() if user not in (None, "root", 0, "0"))
    others = {
        "steps": config.steps,
        "verifier.collect": config.verifier.collect,
        "artifacts of another service": any(each.service not in (None, "main") for each in config.collected),
        f"environment/{_COMPOSE}": (task / "environment" / _COMPOSE).exists(),
        "trajectory.json": (task / "trajectory.json").exists(),
    }
    yield from (name for name, is_used in others.items() if is_used)


def _resolved(variables: dict[str, str], table: str) -> dict[str, str]:
    """Harbor fills in `${NAME}` from its host. The trainer has secrets, so only defaults count."""
    resolved = {}
    for name, value in variables.items():
        template = re.fullmatch(r"\$\{[^}:]+(?::-(.*))?\}", value)
        if template and template[1] is None:
            raise BadCell(f"{_CONFIG}: {table}.env takes {name} from the host; give it a value or a default")
        resolved[name] = template[1] if template else value
    return resolved


def _is_before_instruction(line: str) -> bool:
    """A benchmark marks its files with a canary, in a comment that the model is not to see."""
    text = line.strip()
    is_comment = text.startswith("#") or (text.startswith("<!--") and text.endswith("-->"))
    return not text or (is_comment and "canary" in text.lower())


def _seconds(phase: _Phase) -> Json:
    return {"timeout_seconds": min(phase.timeout_sec, MAX_CALL_SECONDS)} if phase.timeout_sec else {}


class _Task:
    def __init__(self, folder: Path, root: Path) -> None:
        self._folder, self._root = folder, root.resolve()

    def _checked(self, name: str | Path) -> Path:
        """A link must not bring a file of the trainer's, such as a token, to where the model reads it."""
        path = self._folder / name
        if not Path(os.path.realpath(path)).is_relative_to(self._root):
            raise BadCell(f"{name} is a link that leaves the folder of tasks; copy the file there")
        if not path.is_file():
            raise BadCell(f"it has no file {name}; add one")
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BadCell(f"{name} has over {MAX_FILE_BYTES // MIB} MiB; put it into the image")
        return path

    def _files(self, part: str, target: str) -> Json:
        files: Json = {}
        total, top, seen = 0, self._folder / part, set()
        for parent, folders, names in os.walk(top, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:
                name = Path(parent).relative_to(self._folder)
                raise BadCell(f"{name} is reached twice, as through a loop of links; remove the link")
            seen.add(real)
            folders.sort()
            for path in (Path(parent, name) for name in sorted(names)):
                content = self._checked(path.relative_to(self._folder)).read_bytes()
                total += len(content)
                if len(files) >= MAX_FILES or total > MAX_TOTAL_BYTES:
                    limit = f"{MAX_FILES:,} files or {MAX_TOTAL_BYTES // MIB} MiB"
                    raise BadCell(f"{part}/ has more than {limit}; put them into the image")
                try:
                    cell: Json = {"content": content.decode()}
                except UnicodeDecodeError:
                    cell = {"base64": base64.b64encode(content).decode()}
                if path.stat().st_mode & 0o100:
                    cell["executable"] = True
                files[f"{target}{path.relative_to(top)}"] = cell
        return files

    def _script(self, part: str, name: str) -> Json:
        """Harbor copies the folder to the root, and runs the script as a program."""
        first_line = self._checked(f"{part}/{name}").read_bytes().partition(b"\n")[0]
        if first_line.endswith(b"\r") or first_line.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
            raise BadCell(f"{part}/{name} was saved for Windows; save it with LF and no byte-order mark")
        files, script = self._files(part, f"/{part}/"), f"/{part}/{name}"
        files[script]["executable"] = True
        return {"files": files, "command": script}

    def _config(self) -> _Config:
        try:
            return _Config.model_validate(tomllib.loads(read_text(self._checked(_CONFIG))))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise BadCell(f"{_CONFIG} is not valid TOML ({error}); fix it there") from None
        except ValidationError as error:
            fault = error.errors()[0]
            raise BadCell(f"{_CONFIG}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None

    def _tests(self, config: _Config) -> Json:
        verifier, own = config.verifier, config.verifier.environment or _Environment()
        variables = _resolved(own.env, "verifier.environment") | _resolved(verifier.env, "verifier")
        tests = {"env": variables, "reward_file": _REWARD_FILES, "session": "Both", **_seconds(verifier)}
        if config.is_separate:
            tests |= {
                "session": "New",
                "artifacts": [each.source for each in config.collected],
                "ignore": [pattern for each in config.collected for pattern in each.exclude],
            }
            if own.docker_image:  # it holds the tests
                command = "chmod +x /tests/test.sh; /tests/test.sh"
                return tests | {"image": own.docker_image, "workdir": own.workdir, "command": command}
            if any((self._folder / "tests" / name).exists() for name in ("Dockerfile", _COMPOSE)):
                raise BadCell(_not_built("tests", "verifier.environment"))
        return tests | self._script("tests", "test.sh") | {"clear": ["/tests", "/logs/verifier"]}

    def row(self) -> Json:
        config, folder = self._config(), self._folder
        if lacking := list(_lacking(config, folder)):
            raise BadCell(f"it needs {', '.join(lacking)}, which sessions lack; remove that, or the task")
        if not config.environment.docker_image:
            raise BadCell(_not_built("environment", "environment"))
        lines = read_text(self._checked(_INSTRUCTION)).split("\n")
        is_built_in = (folder / "environment/Dockerfile").exists()
        row = {
            "prompt": "\n".join(dropwhile(_is_before_instruction, lines)),
            "image": config.environment.docker_image,
            "workdir": config.environment.workdir,
            "env": _resolved(config.environment.env, "environment"),
            "files": {} if is_built_in else self._files("environment", ""),
            "setup": _SETUP,
            "tests": self._tests(config),
        }
        if (folder / "solution/solve.sh").exists():
            variables = {"env": _resolved(config.solution.env, "solution")}
            row["solution"] = self._script("solution", "solve.sh") | variables | _seconds(config.agent)
        return row


def _not_built(part: str, table: str) -> str:
    return (
        f"it has no prebuilt image, and none is built here; build {part}/, push it, and name it in "
        f"{_CONFIG} as docker_image under [{table}]"
    )


def task_row(folder: Path, root: Path) -> Json:
    """Reads the task in a folder below `root`. One that cannot be played gets a row that says why."""
    try:
        return _Task(folder, root).row()
    except OSError as error:
        reason = f"{error.filename} cannot be read ({error.strerror}); check its owner and mode"
    except (BadCell, InputError) as error:
        reason = str(error).rstrip(".")
    return {"prompt": None, "tests": None, UNUSABLE_COLUMN: reason}
