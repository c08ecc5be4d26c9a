"""How the report reads and words groups of completions."""

import pyarrow.parquet

from grpo_cli.report.page import page
from grpo_cli.report.runs import read_runs
from grpo_cli.report.samples import read_samples
from health.histories import append_rows, noisy_rows, write_folder
from support.runs import ROOT


def row(completion, total, group=0, **facts):
    return {"step": 1, "group": group, "prompt": "Why?", "completion": completion, "total": total} | facts


def page_with(folder, *rows):
    append_rows(write_folder(folder, noisy_rows(3)) / "samples.jsonl", rows)
    return page(read_runs([folder]))


def completions_of(groups):
    return [[sample.completion for sample in group.samples] for group in groups]


def test_groups_of_one_prompt_stay_apart_and_run_from_the_best_total_to_none(tmp_path):
    rows = [row("d", 1), row("e", 1), row("c", None, 1), row("b", -2, 1, rewards={"x": 9}), row("a", -1, 1)]
    append_rows(tmp_path / "samples.jsonl", rows)
    assert completions_of(read_samples(tmp_path)[1]) == [["a", "b", "c"], ["d", "e"]]


def test_prompt_is_shown_once_and_each_completion_with_its_standing(tmp_path):
    html = page_with(
        tmp_path,
        row("a", 2, groupSize=16, advantage=0.7, tokens=1200, cutOff=True),
        row("b", 0, advantageRange=[-1, 0.5], turns=3, ending="OutOfTurns"),
        row("c", None),
    )
    assert html.count("Why?") == 1
    for expected in ("3 of 16 completions, best first", "Reward 2", "advantage +0.7", "1,200 tokens"):
        assert expected in html
    for expected in (">cut off<", "advantage -1 to +0.5", "3 turns · ended OutOfTurns", "No reward"):
        assert expected in html


def test_episode_that_began_otherwise_shows_its_own_prompt(tmp_path):
    html = page_with(tmp_path, row("a", 1), row("b", 1, prompt="How?"))
    assert (html.count("Its prompt differs"), "How?" in html, "with equal rewards" in html) == (1, True, True)


def test_fields_of_the_wrong_type_do_not_stop_the_page(tmp_path):
    fields = ("group", "groupSize", "source", "rewards", "advantage", "advantageRange", "tokens", "ending")
    rows = [row("a", odd) | dict.fromkeys(fields, odd) for odd in ([{}], {"a": []}, "x", None, 1e999)]
    assert "Why?" in page_with(tmp_path, *rows)


def test_samples_of_the_first_release_are_grouped_by_their_prompt():
    groups = read_samples(ROOT / "tests/formats/0.1.0/grpo")[4]
    assert completions_of(groups) == [["sz*=ebrG", "6G#5v>;d"]]


def test_trl_log_is_grouped_by_prompt_and_ordered_by_advantage(tmp_path):
    rows = [
        {"step": 1, "prompt": f"p{at // 20}", "completion": str(at), "total": -1.0 * at, "advantage": at / 1}
        for at in range(100)
    ]
    (tmp_path / "completions").mkdir()
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist(rows), tmp_path / "completions/completions_1.parquet"
    )
    groups = read_samples(tmp_path)[1]
    assert [(group.size, len(group.samples)) for group in groups] == [(20, 8)] * 3
    assert completions_of(groups)[0][::7] == ["19", "0"]
