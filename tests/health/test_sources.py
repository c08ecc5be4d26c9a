"""The diagnosis and the report of a mixture."""

import pytest

from api.mixture_cases import MATHS, mixing
from grpo_cli.report.page import page
from grpo_cli.report.runs import read_runs
from grpo_trainer.health import diagnose
from health.histories import changed, flat, history_of, noisy_rows, write_folder
from support.runs import make_spec, write_rows

SOURCES = mixing(MATHS | {"weight": 9}, MATHS | {"name": "hard", "weight": 1, "maxCompletionTokens": 64})
HEALTHY = noisy_rows()
ALL = range(1, 201)


def mixed(maths, hard):
    def row(first, second):
        own = {"maths": first, "hard": second}
        totals = {key: 0.9 * first[key] + 0.1 * second[key] for key in first} | {"step": first["step"]}
        return totals | {f"sources/{name}/{key}": own[name][key] for name in own for key in first}

    return list(map(row, maths, hard))


def found_in(rows):
    return {each.reason: each.message for each in diagnose(history_of(rows, make_spec(**SOURCES), 200))}


def test_sources_that_all_learn_have_no_finding():
    assert found_in(mixed(HEALTHY, noisy_rows(seed=1))) == {}


@pytest.mark.parametrize(
    ("hard", "reason", "words"),
    [
        (noisy_rows(accuracy=flat, seed=2), "NotImproving", "no rise"),
        (changed(HEALTHY, ALL, {"frac_reward_zero_std": 1}), "NoSignal", "100% of groups"),
        (
            changed(HEALTHY, ALL, {"completions/clipped_ratio": 0.9}),
            "Truncated",
            "Raise spec.mixture[1].maxCompletionTokens",
        ),
    ],
)
def test_source_that_the_totals_hide_is_found_and_named(hard, reason, words):
    rows = mixed(HEALTHY, hard)
    assert found_in([{key: row[key] for key in row if "sources/" not in key} for row in rows]) == {}
    found = found_in(rows)
    assert list(found) == [reason]
    assert found[reason].startswith("Source hard: ")
    assert words in found[reason]


def test_one_finding_names_all_the_sources_that_have_it():
    cut = changed(HEALTHY, ALL, {"completions/clipped_ratio": 0.9})
    message = found_in(mixed(cut, cut))["Truncated"]
    assert message.startswith("Source maths: ")
    assert message.endswith("The same holds for hard.")


def test_report_has_the_curves_and_samples_of_each_source(tmp_path):
    write_folder(tmp_path, mixed(HEALTHY, HEALTHY), **SOURCES)
    sample = {"step": 1, "prompt": "p", "completion": "c", "rewards": {"accuracy": 1}}
    write_rows(tmp_path / "samples.jsonl", [sample | {"source": name} for name in ["maths"] * 4 + ["hard"]])
    html = page(read_runs([tmp_path]))
    sources = html.partition('id="sources"')[2].partition("</section>")[0]
    assert ["Reward: accuracy" in part for part in sources.split("<h3>")[1:]] == [True, True]
    groups = html.split("Prompt, from ")[1:]
    assert [(each.partition("<")[0], each.count("<li")) for each in groups] == [("maths", 4), ("hard", 1)]
