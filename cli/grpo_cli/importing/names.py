"""Names for runs and variants, from the names of their files."""

import re
from collections.abc import Sequence

from grpo_api.run import MAX_NAME_CHARS
from grpo_cli.importing.draft import Imported

# open-r1 keeps a `config_demo.yaml` in the folder of each model, so such a name needs the model's too.
_SAYS_NOTHING = ("config", "recipe", "stdin")


def _words(text: str) -> list[str]:
    # A version such as v05.30 stays in one piece, so that no name starts halfway through it.
    return re.findall(r"[a-z0-9]+(?:\.[0-9][a-z0-9]*)*", text.lower())


def words_of(imported: Imported) -> list[str]:
    words = _words(imported.source.path.stem)
    if not words or words[0] in _SAYS_NOTHING:
        return _words(imported.spec.model.label.rstrip("/").rpartition("/")[2]) + words[1:]
    return words


def joined(words: Sequence[str], limit: int) -> str:
    """Too long a name loses its middle, since files differ most at their ends."""
    name = "-".join(words).replace(".", "-")
    if len(name) <= limit:
        return name
    tail = max(limit // 3, 1)
    return f"{name[: max(limit - tail - 1, 0)].rstrip('-')}-{name[-tail:].lstrip('-')}".strip("-")


def starting_with_a_letter(words: Sequence[str], filler: str) -> list[str]:
    return list(words) if words and words[0][0].isalpha() else [filler, *words]


def distinct(wanted: Sequence[Sequence[str]], limit: int) -> list[str]:
    names: list[str] = []
    for place, words in enumerate(wanted, 1):
        name, number = joined(words, limit) or str(place), 1
        while name in names:
            number += 1
            name = joined([*words, str(number)], limit)
        names.append(name)
    return names


def without_common_start(wanted: Sequence[Sequence[str]]) -> tuple[list[str], list[Sequence[str]]]:
    count = 0
    while all(len(words) > count + 1 and words[count] == wanted[0][count] for words in wanted):
        count += 1
    return list(wanted[0][:count]), [words[count:] for words in wanted]


def run_names(runs: Sequence[Imported], name: str | None) -> list[str]:
    """With several runs, `name` is the start of each name."""
    wanted: Sequence[Sequence[str]] = [words_of(run) for run in runs]
    if name and len(runs) == 1:
        return [name]
    if name:
        wanted = [[name, *words] for words in without_common_start(wanted)[1]]
    return distinct([starting_with_a_letter(words, "run") for words in wanted], MAX_NAME_CHARS)
