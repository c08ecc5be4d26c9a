"""Training, workflows, benchmarks, preflight and `grpo score` read each shape of row alike."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks.bench import run
from data.shapes import ASKED, PLAIN, SHAPES, TEMPLATE, TEXTS, rows_of
from episodes.players import Script, play_jobs
from grpo_api.rewards import Reward
from grpo_api.training import Model
from grpo_trainer.benchmarks.subject import Subject
from grpo_trainer.data.prompts import load_prompts
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.rewards.score_file import read_rows
from grpo_trainer.workflows.playing import player_of
from preflight.checking import SUMS, check, said, troubles
from support.in_process import train_here
from support.runs import make_spec, write_rows

ACCURACY = {"name": "accuracy", "column": "reward_model.ground_truth"}


@pytest.fixture
def tokenizer(tiny_model):
    return AutoTokenizer.from_pretrained(tiny_model, chat_template=TEMPLATE)


@pytest.fixture
def model_inputs(tokenizer):
    """The texts that any model gets, without their padding."""
    texts = set()

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[-1] > 1:
            texts.update(tokenizer.decode(ids).replace("<pad>", "") for ids in inputs[0].tolist())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        yield texts


def trained(folder, model_dir, path, reward, size):
    train_here(
        folder / "run",
        model_dir,
        model={"chatTemplate": TEMPLATE},
        dataset={"path": str(path), "maxPromptTokens": 200},
        rewards=[reward],
        algorithm={"generations": 2},
        training={"perDeviceBatchSize": 2 * size, "maxSteps": 1},
        rollout={"maxCompletionTokens": 2},
    )
    assert '"droppedPrompts":2' in (folder / "run/progress.json").read_text().replace(" ", "")


def benchmarked(folder, model_dir, path, reward, size):
    subject = Subject(Model(name=str(model_dir), chat_template=TEMPLATE))
    _, summary = run(
        folder / "out", "custom", subject, path=path, samples=1, maxCompletionTokens=2, reward=reward
    )
    assert summary.problem_count + summary.counts.get("repeated_problems", 0) == size


def played(tokenizer, path, reward):
    """The texts that the policy gets. It answers each rightly."""
    workflow, rewards = {"name": "single_turn"}, [reward, ACCURACY]
    spec = make_spec(dataset={"path": str(path)}, workflow=workflow, rewards=rewards, episodes={"groups": 1})
    prompts = load_prompts(spec, tokenizer)
    script = Script(tokenizer, lambda prompt: "7</answer>" if "<answer>" in prompt else "</think>\\boxed{7}")
    with player_of(spec, Chat(tokenizer, None), GradingContext(100), None) as player:
        episodes = play_jobs([player.job(prompts, at) for at in prompts.kept], script, tries=1)
    assert {each.metrics["rewards/accuracy"] for each in episodes} == {1}
    return set(script.prompts)


@pytest.fixture(params=["training", "benchmark", "workflow"])
def use(request, tmp_path, tiny_model, tokenizer, model_inputs):
    """Gives the texts that the model got, and by shape what the reward recorded."""

    def use(function, names):
        path = write_rows(tmp_path / "rows.jsonl", rows_of(tmp_path / "seen", names))
        reward = {"name": "custom", "function": f"data.shapes:{function}"}
        if request.param == "workflow":
            model_inputs.update(played(tokenizer, path, reward))
        else:
            start = trained if request.param == "training" else benchmarked
            start(tmp_path, tiny_model, path, reward, len(names))
        return model_inputs, dict(map(json.loads, (tmp_path / "seen").read_text().splitlines()))

    return use


def test_model_gets_each_shape_and_rewards_get_an_answer_that_the_prefill_opened(use):
    texts, completions = use("recording_completions", list(SHAPES))
    assert set(TEXTS.values()) <= texts
    assert completions.keys() == SHAPES.keys()
    assert [name for name, text in completions.items() if text.startswith("<answer>")] == ["prefill"]


def test_reward_gets_a_prompt_that_is_a_string_as_written(use):
    _, prompts = use("recording_texts", ["text", "rendered"])
    assert prompts == {"text": "3+4?", "rendered": TEXTS["rendered"]}


def test_score(tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [row | {"completion": "7"} for row in rows_of()])
    rows = read_rows(path, [Reward(**ACCURACY)], think_opened=False, tokenizer=None)
    samples = {row.id: row.sample for row in rows}
    assert [samples[name].prompt for name in ("text", "ShareGPT", "parts")] == [[ASKED]] * 3
    assert (samples["text"].prompt_text, samples["parts"].prompt_text) == ("3+4?", None)
    assert (samples["text"].place, samples["text"].row[ACCURACY["column"]]) == (f"{path}, line 3", "7")
    assert [name for name in SHAPES if samples[name].think_opened] == ["rendered"]
    assert [name for name in SHAPES if samples[name].completion == "<answer>7"] == ["prefill"]


def test_preflight_names_the_bad_row_and_reads_the_nested_gold(tmp_path, tiny_model):
    model, dataset = {"chatTemplate": TEMPLATE}, {"maxPromptTokens": 200}
    checks = check(tmp_path, tiny_model, rows_of(), model=model, dataset=dataset, rewards=[ACCURACY])
    assert troubles(checks) == [("data", "Warning", "BadRows"), ("data", "Warning", "EmptyRows")]
    assert "line 2: 'prompt' is no prompt: a message has a part of the type 'image'" in said(checks, "data")
    assert "10 of 10" in " ".join(each.message for each in checks if each.name != "data")


def changed(change):
    return [row | change(row) for row in SUMS]


def with_reply(row):
    return {"prompt": [ASKED, {"role": "assistant", "content": f"It is {row['solution']}."}]}


@pytest.mark.parametrize(
    ("rows", "template", "dataset", "reason"),
    [
        (SUMS, TEMPLATE.replace("<eos>", "<|end|>"), {}, "NoStopToken"),
        (changed(lambda _: {"tools": [{"name": "add"}]}), None, {}, "ToolsDropped"),
        (changed(lambda _: {"prompt": PLAIN}), TEMPLATE, {"systemPrompt": "Add."}, "MessageDropped"),
        (changed(with_reply), TEMPLATE, {}, "AnswerInPrompt"),
    ],
    ids=["end token", "tools", "system prompt", "answer"],
)
def test_preflight_warns(tmp_path, tiny_model, rows, template, dataset, reason):
    spec = {"model": {"chatTemplate": template}, "dataset": dataset, "rewards": [{"name": "accuracy"}]}
    assert [found[1:] for found in troubles(check(tmp_path, tiny_model, rows, **spec))] == [
        ("Warning", reason)
    ]
