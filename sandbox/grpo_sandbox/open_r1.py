"""open-r1's `/execute_batch`: each script runs in the jail as a notebook cell, and grades itself."""

import asyncio
import json
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from grpo_api.base import Json
from grpo_sandbox.builds import explain
from grpo_sandbox.dispatch import Dispatcher
from grpo_sandbox.jail.job import MIB, JailError, Job, Outcome
from grpo_sandbox.providers import BadSuiteError
from grpo_sandbox.sharing import Shared

MAX_SCRIPTS = 4096
_LONGEST_SECONDS = 60
# For each of a script's streams and for its value, since the whole reply is held in memory.
_LONGEST_TEXT = 64 << 10


class ScriptBatch(BaseModel):
    """open-r1 also sends `request_timeout`, which is for the calls of its own router to E2B."""

    scripts: list[str] = Field(max_length=MAX_SCRIPTS)
    languages: list[str]
    timeout: int = Field(gt=0)

    @model_validator(mode="after")
    def _one_language_each(self) -> Self:
        if len(self.scripts) != len(self.languages):
            raise ValueError("scripts and languages must have the same length")
        return self


class _Error(BaseModel):
    name: str
    value: str
    traceback: str


class _Product(BaseModel):
    text: str | None = None
    error: _Error | None = None


def execute_batch(dispatcher: Dispatcher, batch: ScriptBatch) -> asyncio.Future[list[bytes]]:
    """One item of the reply for each script, as JSON. Equal scripts of a batch run once."""
    seconds = min(batch.timeout, _LONGEST_SECONDS)
    shared = Shared[bytes](0, len)

    async def item(script: str, language: str) -> bytes:
        async def execute() -> bytes:
            return json.dumps(await _execute(dispatcher, script, language, seconds)).encode()

        return await shared.get(repr((script, language)).encode(), execute)

    return dispatcher.accept(map(item, batch.scripts, batch.languages))


async def _execute(dispatcher: Dispatcher, script: str, language: str, seconds: float) -> Json:
    if language != "python":
        return {"execution": None, "exception_str": f"only python scripts are run, not {language}"}
    job = Job("cell", script.encode(errors="surrogatepass"), seconds=seconds, memory_bytes=1024 * MIB)
    try:
        async with dispatcher.worker():
            [outcome] = await dispatcher.run([job])
    except (JailError, BadSuiteError) as error:
        return {"execution": None, "exception_str": str(error)}
    return {"execution": _execution(outcome), "exception_str": None}


def _execution(outcome: Outcome) -> Json:
    product = _product(outcome)
    results: list[Any] = [] if product.text is None else [{"text": product.text, "is_main_result": True}]
    streams = {"stdout": outcome.stdout[:_LONGEST_TEXT], "stderr": outcome.stderr}
    return {
        "results": results,
        "logs": {name: [data.decode(errors="replace")] if data else [] for name, data in streams.items()},
        "error": product.error and product.error.model_dump(),
        "execution_count": 1,
    }


def _product(outcome: Outcome) -> _Product:
    if not outcome.succeeded or outcome.product is None:
        reason = explain(outcome)
    elif len(outcome.product) > _LONGEST_TEXT:
        reason = f"its value or error is over {_LONGEST_TEXT} bytes"
    else:
        try:
            return _Product.model_validate_json(outcome.product)
        except ValidationError:
            reason = "its value is not text"
    name = "TimeoutError" if outcome.exceeded == "time" else "ScriptError"
    return _Product(error=_Error(name=name, value=f"the script failed: {reason}", traceback=""))
