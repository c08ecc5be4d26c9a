"""Turns a shell script that starts verl into the config that verl would get. The script is never run."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from grpo_api.base import Json
from grpo_api.errors import InputError
from grpo_cli.importing.layers import VERL_LAYERS, composed, overlaid
from grpo_cli.importing.notes import Note, Topic
from grpo_cli.importing.shell.script import Call, Script, followed
from grpo_cli.importing.shell.syntax import ScriptError
from grpo_cli.importing.shell.unknowns import why_unknown
from grpo_cli.importing.source import Source
from grpo_cli.importing.verl.overrides import is_override, overridden

_ENTRY = re.compile(r"(?:^|[./])(?:verl[./]trainer[./]main_ppo|dapo[./](?:src[./])?main_dapo)(?:\.py)?$")
_COMMAND_LINE = re.compile(r"^[^#\n]*(?:main_ppo|main_dapo|actor_rollout_ref\.[\w.]+=)", re.MULTILINE)
_VERL_KEY = re.compile(r"[+~]*(?:actor_rollout_ref|algorithm|critic|data|\w*reward\w*|trainer)\.[\w.]+=")
_ONLY_MENTION = ("echo", "printf", "pkill", "pgrep", "grep", "cp", "cat", "sed")
_CONFIG_FLAGS = {
    "--config-name": "name",
    "-cn": "name",
    "--config-path": "folder",
    "-cp": "folder",
    "--config-dir": "folder",
    "-cd": "folder",
}
_BUILT_IN = (*VERL_LAYERS, "dapo_trainer", "dapo_megatron_trainer")


def is_script(text: str, path: Path) -> bool:
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        return False
    return path.suffix.lower() == ".sh" or text.startswith("#!") or bool(_COMMAND_LINE.search(text))


def _arguments(call: Call) -> tuple[str, ...] | None:
    """Gives what verl gets, or None if the command does not start it."""
    places = [at for at, word in enumerate(call.words) if "=" not in word and _ENTRY.search(word)]
    return call.words[places[0] + 1 :] if places and call.words[0] not in _ONLY_MENTION else None


def _launch(script: Script, path: Path) -> Call:
    launches = [call for call in script.calls if _arguments(call) is not None]
    others = [call for call in script.calls if call not in launches and call.words[0] not in _ONLY_MENTION]
    for call in (call for call in others if launches and _VERL_KEY.match(call.words[0])):
        fix = "end the line above with a backslash, with no blank, comment or empty line after it"
        raise ScriptError(call.line, f"this key is cut off from verl's command; {fix}")
    if len({call.words for call in launches}) > 1:
        fix = "put each command in a file of its own"
        raise ScriptError(launches[-1].line, f"verl is started here and on line {launches[0].line}; {fix}")
    if launches:
        return launches[0]
    entries = "verl.trainer.main_ppo or recipe.dapo.main_dapo"
    for call in (call for call in others if any(map(_VERL_KEY.match, call.words))):
        fix = "if it trains as they do, write `python3 -m verl.trainer.main_ppo` in its place"
        raise ScriptError(call.line, f"this starts another program than {entries}; {fix}")
    raise InputError(f"{path}: no command of this script starts {entries}. Name the script that does.")


def _named_config(path: Path, line: int, name: str = "ppo_trainer", folder: str = "") -> Source:
    if reason := why_unknown(name):
        raise ScriptError(line, f"--config-name: {reason}")
    stem = name.removesuffix(".yaml")
    reason = why_unknown(folder)
    folders = [] if reason else [start / folder for start in (*path.absolute().parents, Path.cwd())]
    files = (each / f"{stem}.yaml" for each in (*folders, path.parent))
    try:
        file = None if stem in VERL_LAYERS else next(filter(Path.is_file, files), None)
    except OSError:
        file = None
    if file:
        source, layers = composed(Source.read(file))
        # Those that are left are named again, so that the import accounts for them.
        defaults = [*layers.missing, *[{"group": "choice"}] * layers.has_groups]
        note = Note(Topic.ASSUMED, ("--config-name",), f"also read: {', '.join([file.name, *layers.read])}")
        return Source(path, source.values | {"defaults": defaults}, notes=(note,))
    if stem in _BUILT_IN:
        return Source(
            path, {"actor_rollout_ref": {"actor": {"strategy": "megatron"}}} if "megatron" in stem else {}
        )
    raise ScriptError(line, f"--config-name: {stem[:80]}.yaml is not found; put it beside this script")


def _config(call: Call, path: Path) -> Source:
    flags: dict[str, str] = {}
    overrides = []
    words = iter(_arguments(call) or ())
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in _CONFIG_FLAGS:
            flags[_CONFIG_FLAGS[flag]] = value if equals else next(words, "")
        elif is_override(word):
            if any(map(_VERL_KEY.match, value.split()[1:])):
                fix = "remove the quotes that join them"
                raise ScriptError(call.line, f"{flag} and the keys after it are one argument; {fix}")
            overrides.append(word)
        elif word:
            # The word itself is not shown, as it may be a secret.
            place = f"after {overrides[-1].partition('=')[0]}" if overrides else "at the start"
            fix = "put a value with blanks in quotes, and let nothing follow a backslash on its line"
            raise ScriptError(call.line, why_unknown(word) or f"the argument {place} is no KEY=VALUE; {fix}")
    source = _named_config(path, call.line, **flags)
    values: Json = overlaid({"actor_rollout_ref": {}}, source.values)
    for word in overrides:
        values = overridden(values, word)
    return Source(path, values, notes=source.notes)


def _notes(script: Script) -> Iterator[Note]:
    for call in (call for call in script.calls if call.words[0] in ("source", ".")):
        text = f"line {call.line} reads another file, which is not followed; give what it sets with --set"
        yield Note(Topic.TO_DO, (), text)
    if script.exported:
        text = (
            "the pods do not get these variables; put any that you need in spec.workers.env, or in a Secret"
        )
        yield Note(Topic.DIFFERS, tuple(f"${name}" for name in script.exported), text)
    if script.taken_as_unset:
        text = "taken as unset, so the script's defaults hold; --set NAME=VALUE gives one a value"
        yield Note(Topic.ASSUMED, tuple(f"${name}" for name in script.taken_as_unset), text)


def script_source(text: str, path: Path, given: Mapping[str, str]) -> Source:
    """`given` holds values for the script's variables."""
    try:
        script = followed(text, given)
        source = _config(_launch(script, path), path)
    except ScriptError as error:
        raise InputError(f"{path}, line {error.line}: {error}.") from None
    for name in (name for name in given if name not in script.read and not name.isdigit()):
        fix = "check the name, or give a key of verl in full, as in trainer.total_epochs"
        raise InputError(f"{path}: --set {name}: the script reads no such variable; {fix}.")
    return Source(path, source.values, notes=(*source.notes, *_notes(script)))
