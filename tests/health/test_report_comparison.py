"""The report's table of what differs between runs."""

import html
import re

from grpo_cli.report.page import page
from grpo_cli.report.runs import read_runs
from grpo_cli.report.settings import differences
from health.histories import write_folder, write_score, write_state
from support.runs import make_spec


def rising(steps):
    return [{"step": step, "loss": 0.1, "reward": step} for step in range(1, steps + 1)]


def section_of(*paths):
    return page(read_runs(paths)).partition('id="comparison"')[2].partition("</section>")[0]


def rows_of(section):
    cells = (re.findall(r"<t[hd]\b.*?</t[hd]>", row, re.DOTALL) for row in section.split("<tr>")[1:])
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]


def test_only_settings_that_differ_are_listed_and_defaults_count():
    default = make_spec().algorithm.generations
    specs = [make_spec(algorithm={"generations": 4}), make_spec(), None]
    assert differences(specs) == {"algorithm.generations": ["4", str(default), None]}
    assert differences([make_spec(algorithm={"generations": default}), make_spec()]) == {}


def test_rewards_are_matched_by_name():
    more = make_spec(rewards=[{"name": "format"}, {"name": "accuracy", "weight": 2}])
    found = differences([make_spec(), more])
    assert found["rewards[format].name"] == ["not set", "format"]
    assert [path for path in found if "accuracy" in path] == ["rewards[accuracy].weight"]


def test_secrets_that_a_stored_spec_still_has_stay_off_the_page(tmp_path):
    env = [{"name": "JUDGE_API_KEY", "value": "opensesame7"}, {"name": "NCCL_DEBUG", "value": "INFO"}]
    dataset = {"systemPrompt": f"Say opensesame7 and hf_{'a' * 30}."}
    first = write_folder(tmp_path / "a", rising(3), "a", workers={"env": env}, dataset=dataset)
    assert "opensesame7" in (first / "spec.json").read_text()
    shown = page(read_runs([first, write_folder(tmp_path / "b", rising(3), "b")]))
    assert not re.search("opensesame7|hf_aaa", shown)
    assert all(part in shown for part in ("JUDGE_API_KEY", "INFO", "Say *** and ***."))


def test_outcomes_stand_beside_the_settings_and_runs_also_meet_at_the_same_step(tmp_path):
    short = write_folder(tmp_path / "a", rising(20), "a", training={"learningRate": 1e-5})
    long = write_folder(tmp_path / "b", rising(40), "b", training={"learningRate": 1e-6})
    write_score(long, 0, 0.4)
    write_score(long, 30, 0.5)
    section = section_of(short, long)
    assert rows_of(section) == [
        ["", "a", "b"],
        ["Settings"],
        ["training.learningRate", "1e-05", "1e-06"],
        ["Outcomes"],
        ["Steps", "20", "40"],
        ["Score on math_500", "", "0.500 ± 0.020at step 30"],
        ["Reward at step 20", "15.5", "15.5"],
        ["Latest reward", "15.5", "35.5"],
    ]
    assert "compare their scores" not in section


def test_many_runs_get_a_row_each_and_unlike_rewards_a_warning(tmp_path):
    folders = [
        write_folder(tmp_path / name, rising(1), name, rewards=[{"name": "accuracy", "weight": weight}])
        for weight, name in enumerate("abcde", 1)
    ]
    section = section_of(*folders)
    assert rows_of(section)[1:3] == [
        ["", "rewards[accuracy].weight", "Steps", "Latest reward"],
        ["a", "1.0", "1", "1"],
    ]
    assert "compare their scores" in section


def test_run_without_a_spec_is_not_taken_for_an_equal_one(tmp_path):
    folder = write_folder(tmp_path / "a", rising(3))
    assert "Settings are not compared" in section_of(folder, write_state(tmp_path / "b.json", rising(3)))
    assert section_of(folder) == ""
