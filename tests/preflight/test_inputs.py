"""The model, the data and the template."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from grpo_trainer.data.prompts import count_tokens
from grpo_trainer.preflight.__main__ import outcome
from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.surroundings import Surroundings
from preflight.checking import ACCURACY, SUMS, said, spec_of, troubles
from support.hub_standin import Repo, contents
from support.runs import rows_file, sft_manifest, tiny_manifest
from support.tiny_model import CHAT_TEMPLATE

OPENS = CHAT_TEMPLATE.replace("a:{%", "a:<think>\n{%")
ENDS = CHAT_TEMPLATE.replace("\n", "<eos>")
ASKS = {"systemPrompt": "Use <think> and <answer>."}
FORMAT = [{"name": "format"}]


@pytest.fixture
def copy(tmp_path, tiny_model):
    return shutil.copytree(tiny_model, tmp_path / "copy")


def test_good_run_passes_every_check_and_leaves_its_folder_alone(check, tmp_path):
    checks = check(here=Surroundings(run_dir=tmp_path / "run"))
    assert troubles(checks) == []
    assert [c.name for c in checks] == ["model", "data", "rewards", "template", "steps", "memory", "disk"]
    assert "88,640 parameters" in said(checks, "model")
    assert not (tmp_path / "run").exists()


def test_independent_problems_are_reported_together(check, copy):
    (copy / "model.safetensors").unlink()
    rewards = [{"name": "accuracy", "column": "solutions"}, {"name": "custom", "function": "nowhere:f"}]
    checks = check(model={"name": str(copy)}, dataset={"promptColumn": "promt"}, rewards=rewards)
    assert [reason for *_, reason in troubles(checks)] == [
        "ModelNotFound",
        *["MissingColumn"] * 2,
        "RewardFailed",
    ]
    assert "to 'prompt'" in said(checks, "data")


def test_warn_only_turns_one_checks_errors_into_warnings(check):
    checks = check(
        dataset={"promptColumn": "x"},
        training={"lora": {"targetModules": ["qproj"]}},
        preflight={"warnOnly": ["data"]},
    )
    assert troubles(checks) == [("model", "Error", "InvalidSpec"), ("data", "Warning", "MissingColumn")]
    assert "q_proj" in said(checks, "model")


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "cannot be read"),
        ("config.json", '{"model_type": "unheard-of"}', "cannot load"),
        ("config.json", '{"model_type": "llama", "architectures": ["LlamaModel"]}', "writes no text"),
    ],
)
def test_broken_model_is_an_error(check, copy, file, text, cause):
    (copy / file).write_text(text)
    checks = check(model={"name": str(copy)})
    assert (checks[0].name, checks[0].level) == ("model", "Error")
    assert cause in said(checks, "model")


def test_missing_shard_is_an_error(check, copy):
    (copy / "model.safetensors").rename(copy / "model-1.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "lacks model-2.safetensors" in said(check(model={"name": str(copy)}), "model")


def test_model_on_the_hub_is_checked_without_its_weights(check, hub, tiny_model):
    hub.repos["org/tiny"] = Repo(False, contents(tiny_model))
    assert troubles(check(model={"name": "org/tiny"})) == []
    assert [method for method, path in hub.requests if path.endswith(".safetensors")] == ["HEAD"]
    hub.repos["org/tiny"].is_gated = True
    assert "is gated" in said(check(model={"name": "org/tiny"}), "model")
    assert troubles(check(model={"name": "org/other"})) == [("model", "Error", "ModelNotFound")]


@pytest.mark.parametrize(
    "spec", [{"model": {"name": "org/tiny"}}, {"dataset": {"name": "org/data", "path": None}}]
)
def test_outage_of_the_hub_is_retried(check, hub, monkeypatch, spec):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client would pause for 23 s in all
    hub.is_down = True
    failure = outcome(check(**spec)).failure
    assert (failure.reason, failure.is_retryable) == ("Outage", True)


def test_data_set_that_is_not_on_the_hub_is_no_outage(check, hub):
    checks = check(dataset={"name": "org/data", "path": None})
    assert troubles(checks) == [("data", "Error", "DatasetNotFound")]


def test_sure_error_is_not_held_back_by_an_outage(check, hub):
    hub.is_down = True
    result = outcome(check(model={"name": "org/tiny"}, dataset={"promptColumn": "x"}))
    assert (result.failure, result.checks[0].reason) == (None, "MissingColumn")


@pytest.mark.parametrize(
    ("rollout", "level"),
    [
        ({"engine": "Sidecar"}, "Error"),
        ({"engine": "Sidecar", "sidecar": {"args": ["--hf-overrides={}"]}}, "Warning"),
        ({"engine": "Transformers"}, "Warning"),
    ],
)
def test_context_too_short_is_an_error_only_where_vllm_refuses_it(check, rollout, level):
    assert troubles(check(rollout=rollout | {"maxCompletionTokens": 2040})) == [
        ("model", level, "ContextTooShort")
    ]


def test_dropped_prompts_are_counted_under_the_template(check):
    checks = check(SUMS[:10] * 3 + [{"prompt": "x" * 95}] * 10)
    assert troubles(checks) == [("data", "Warning", "PromptsDropped")]
    assert "10 of 40 (25.0%)" in said(checks, "data")
    assert "median 19, 90% within 100" in said(checks, "data")
    assert troubles(check(dataset={"maxPromptTokens": 5})) == [("data", "Error", "EmptyDataset")]


def test_counts_are_the_tokenizers_own_even_if_it_was_saved_with_truncation(tiny_model):
    tokenizer, texts = AutoTokenizer.from_pretrained(tiny_model), ["a", "é<eos>" * 9, "b" * 3000]
    expected = [len(tokenizer.encode(text)) for text in texts]
    tokenizer.backend_tokenizer.enable_truncation(4)
    assert list(count_tokens(tokenizer, texts)) == expected


def test_runs_that_share_a_memo_read_their_data_once(tmp_path, tiny_model):
    memo, path = Memo(), rows_file(tmp_path, SUMS)
    inspect(spec_of(tiny_manifest(tiny_model, dataset={"path": path})), Surroundings(), memo)
    (tmp_path / "rows.jsonl").unlink()
    other = spec_of(tiny_manifest(tiny_model, dataset={"path": path, "maxPromptTokens": 19}))
    assert "30 of 40" in said(inspect(other, Surroundings(), memo), "data")


@pytest.mark.parametrize(
    ("template", "dataset", "rewards", "expected"),
    [
        (CHAT_TEMPLATE, ASKS, FORMAT, []),
        (OPENS, ASKS, FORMAT, []),
        (CHAT_TEMPLATE, {}, FORMAT, [("Warning", "FormatNotAsked")]),
        (OPENS, {}, [{"name": "format", "pattern": r"\d+"}], [("Error", "PatternNeverMatches")]),
        (OPENS, {}, [{"name": "format", "pattern": r"<think>.*</think>\s*(?P<n>\d+)"}], []),
        (OPENS.replace("<think>", "<think></think>"), ASKS, FORMAT, [("Warning", "ThinkingClosed")]),
        ("{{ messages[-1].content }}", {"systemPrompt": "Hi"}, None, [("Warning", "MessageDropped")]),
    ],
)
def test_template_against_the_format_rewards(check, template, dataset, rewards, expected):
    spec = {"rewards": rewards} if rewards else {}
    checks = check(model={"chatTemplate": template}, dataset=dataset | {"maxPromptTokens": 99}, **spec)
    assert troubles(checks) == [("template", *each) for each in expected]


@pytest.mark.parametrize(("template", "level"), [(CHAT_TEMPLATE, "Warning"), (OPENS, "Error")])
def test_special_tags_are_an_error_once_no_reward_can_be_earned(check, copy, template, level):
    tokenizer = AutoTokenizer.from_pretrained(copy)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(copy)
    checks = check(
        model={"name": str(copy), "chatTemplate": template}, dataset=ASKS, rewards=FORMAT + ACCURACY
    )
    assert troubles(checks) == [("template", level, "TagsStripped")]


def test_sft_examples_that_are_cut_or_never_end(check):
    def sft(tokens, template=ENDS, **spec):
        model, sequences = {"chatTemplate": template}, {"maxTokens": tokens}
        return check(make=sft_manifest, model=model, sequences=sequences, **spec)

    assert troubles(sft(64)) == []
    assert troubles(cut := sft(22)) == [("data", "Warning", "ExamplesCut")]
    assert "30 of 40" in said(cut, "data")
    assert troubles(sft(8)) == [("data", "Error", "EmptyDataset")]
    assert troubles(sft(64, CHAT_TEMPLATE)) == [("template", "Warning", "NoStopToken")]
    assert troubles(sft(64, trainerArgs={"eos_token": "<end>"}))[0] == ("template", "Error", "InvalidSpec")
    assert troubles(sft(64, dataset={"completionColumn": "x"})) == [("data", "Error", "MissingColumn")]


def test_training_file_as_the_benchmark_is_found_out(check, tmp_path):
    path = rows_file(tmp_path, [*SUMS[:3], {"prompt": "Another?", "solution": "1"}], "held-out.jsonl")
    checks = check(benchmarks=[{"name": "custom", "path": path, "reward": ACCURACY[0]}])
    assert troubles(checks) == [("benchmarks", "Warning", "ProblemsInTraining")]
    assert "3 of its 4 problems are in training's 40 rows" in said(checks, "benchmarks")


def test_missing_checkpoint_is_an_error_and_a_missing_benchmark_file_a_warning(check, tmp_path):
    benchmarks = [{"name": "math_500", "path": "absent.jsonl"}]
    checks = check(
        here=Surroundings(resume_dir=tmp_path), resumeFrom={"folder": "old"}, benchmarks=benchmarks
    )
    assert troubles(checks) == [
        ("resume", "Error", "CheckpointNotFound"),
        ("benchmarks", "Warning", "DatasetNotFound"),
    ]
