"""Recipes for tests, and the importer without its process."""

from pathlib import Path

import pytest
import yaml

from grpo_api.errors import InputError
from grpo_cli.importing.kinds import imported
from grpo_cli.importing.source import Options, Source
from support.runs import ROOT, merged

GRPO = {
    "model_name_or_path": "org/model",
    "dataset_name": "org/data",
    "reward_funcs": ["accuracy"],
    "use_vllm": True,
    "bf16": True,
}
SFT = {"model_name_or_path": "org/model", "dataset_name": "org/data", "bf16": True, "max_length": 2048}


def text_of(base=GRPO, **changes):
    return yaml.safe_dump(merged(base, changes))


def from_text(text, name="recipe.yaml", **options):
    return imported(Source.parse(text, Path(name)), Options(**options))


def run_of(base=GRPO, *, options=None, file="recipe.yaml", **changes):
    return from_text(text_of(base, **changes), file, **options or {})


def refusal(base=GRPO, **changes):
    with pytest.raises(InputError) as caught:
        run_of(base, **changes)
    return str(caught.value)


def notes_on(run, key):
    return " ".join(note.text for note in run.notes if key in note.keys)


def value_at(spec, path):
    for part in path.split("."):
        spec = spec[int(part)] if isinstance(spec, list) else (spec or {}).get(part)
    return spec


def public(pattern):
    if not (files := sorted((ROOT.parent / "shared/data/recipes").glob(pattern))):
        pytest.skip("needs the public recipes")
    return files


def import_file(path, **options):
    return imported(Source.read(path), Options(**options))
