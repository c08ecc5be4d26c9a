"""The generated files name TRL's options and link to their help, which is upstream's to word."""

import dataclasses
import re

import pytest

from grpo_api.retired_args import RETIRED
from grpo_api.sft_args import SFTArgs
from grpo_api.trainer_args import TrainerArgs
from support.runs import ROOT

RUN = 6


def runs_of_words(text):
    """Whatever the quotes and the line breaks. A name such as a_b_c is one word."""
    words = re.findall(r"\w+", text.lower())
    return {" ".join(words[at : at + RUN]) for at in range(len(words) - RUN + 1)}


def test_no_generated_file_has_a_sentence_of_upstreams_help():
    from trl import GRPOConfig, SFTConfig

    fields = [field for config in (GRPOConfig, SFTConfig) for field in dataclasses.fields(config)]
    theirs = set().union(*(runs_of_words(field.metadata.get("help", "")) for field in fields))
    theirs -= runs_of_words("debug info warning error critical passive")  # the values of log_level
    files = [
        *ROOT.glob("crds/*.yaml"),
        *ROOT.glob("charts/*/files/crds/*.yaml"),
        ROOT / "docs/reference/fields.md",
    ]
    files += [ROOT / "crds/grpo_api/trainer_args.py", ROOT / "crds/grpo_api/sft_args.py"]
    assert len(theirs) > 1000
    assert len(files) == 11
    assert {
        (file.name, words) for file in files for words in runs_of_words(file.read_text()) & theirs
    } == set()


@pytest.mark.parametrize("model", [TrainerArgs, SFTArgs])
def test_each_option_has_only_its_default_and_a_link(model):
    for name, field in model.model_fields.items():
        assert field.description.startswith("Retired, ") == (name in RETIRED)
        assert name in RETIRED or re.fullmatch(
            r"(TRL's default is `\S+`\. |Defaults to [^.]+\. )?See https://huggingface\.co/docs/\S+",
            field.description,
        )
    assert "`0.999`" in model.model_fields["adam_beta2"].description
