"""The tools of the harness `bash`, which here act on the agent's runtime."""

from typing import Any

import verifiers.v1 as vf


async def bash(runtime: Any, arguments: dict[str, Any], env: dict[str, str]) -> str:
    command = arguments.get("command")
    if not isinstance(command, str) or "\0" in command:
        return "error: give the command as text, in `command`"
    result = await runtime.run(["bash", "-c", command], env)
    return f"{result.stdout}{result.stderr}"


async def edit(runtime: Any, arguments: dict[str, Any]) -> str:
    path, old, new = (arguments.get(name) for name in ("path", "old_str", "new_str"))
    if not (path and old and isinstance(path, str) and isinstance(old, str) and isinstance(new, str)):
        return "error: give `path`, `old_str` and `new_str` as text. Only the last may be empty"
    try:
        text = (await runtime.read(path)).decode()
        if text.count(old) != 1:
            return f"error: {path} has old_str {text.count(old)} times, and must have it once"
        await runtime.write(path, text.replace(old, new).encode())
    except (vf.SandboxError, OSError, ValueError) as error:
        return f"error: {error}"
    return f"Edited {path}"
