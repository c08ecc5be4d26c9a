"""An SFTRun trains as stock TRL does, and stops and resumes as a GRPORun does."""

import json
import os
import signal

import datasets
import pytest
import torch
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from grpo_api.errors import InputError
from grpo_api.managed_args import MANAGED_SFT_ARGS
from grpo_api.sft import Examples
from grpo_api.sft_args import SFTArgs
from grpo_trainer.core.errors import RunFailure, Terminated
from grpo_trainer.data.examples import ExampleReader
from grpo_trainer.data.rows import read_file
from grpo_trainer.health import diagnose, load_history
from support.in_process import train_here, train_manifest
from support.local import distance, metrics_of, weights_of
from support.runs import SUMS, sft_manifest

ROWS = [json.loads(line) for line in SUMS.open()][:48]
NO_COLUMNS = {"promptColumn": None, "completionColumn": None}


def turn(role, content):
    return {"role": role, "content": str(content)}


PAIRS = [
    {"prompt": [turn("user", r["prompt"])], "completion": [turn("assistant", r["solution"])]} for r in ROWS
]
CHATS = [{"messages": pair["prompt"] + pair["completion"]} for pair in PAIRS]
TEXTS = [{"text": f"{row['prompt']} {row['solution']}"} for row in ROWS]


def file_of(folder, rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "rows.jsonl"


def on(folder, model_dir, rows, **spec):
    return sft_manifest(model_dir, dataset={"path": str(file_of(folder, rows)), **NO_COLUMNS}, **spec)


@pytest.mark.parametrize(
    ("rows", "packing"), [(PAIRS, False), (CHATS, True), (TEXTS, False)], ids=["pairs", "chats", "texts"]
)
def test_weights_equal_those_of_stock_trl(tmp_path, tiny_model, rows, packing):
    sequences = {"maxTokens": 64, "packing": packing}
    ours = train_manifest(tmp_path / "run", on(tmp_path, tiny_model, rows, sequences=sequences))
    settings = {"learning_rate": 1e-2, "max_steps": 4, "max_length": 64, "packing": packing}
    config = SFTConfig(
        tmp_path / "stock", use_cpu=True, bf16=False, save_strategy="no", report_to=[], **settings
    )
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    stock = SFTTrainer(str(tiny_model), config, None, datasets.Dataset.from_list(rows), None, tokenizer)
    stock.train()
    assert distance(ours, weights_of(tiny_model)) > 1e-3
    # Packed, each example has attention of its own where TRL has one mask, and so rounds otherwise.
    assert distance(ours, stock.model.state_dict()) <= (1e-4 if packing else 0)
    assert diagnose(load_history(tmp_path / "run")) == []
    assert not (tmp_path / "run/.examples").exists()


def test_template_gets_its_variables(tmp_path, tiny_model):
    def tokens(name, **variables):
        template = "{% for m in messages %}{{ m.content }}{{ ' 7' * (pad or 0) }}{% endfor %}"
        model = {"chatTemplate": template, "chatTemplateArgs": variables or None}
        training = {"maxSteps": 1, "perDeviceBatchSize": 2}
        train_manifest(tmp_path / name, on(tmp_path, tiny_model, CHATS[:2], model=model, training=training))
        return metrics_of(tmp_path / name)[0]["num_tokens"]

    assert tokens("given", pad=3) >= tokens("plain") + 2 * 2 * 3
    rows = read_file(file_of(tmp_path, TEXTS))
    with pytest.raises(RunFailure, match="chatTemplateArgs: plain text"):
        ExampleReader.of(rows, Examples(path="rows"), AutoTokenizer.from_pretrained(tiny_model), {"pad": 3})


def test_packed_examples_do_not_attend_to_each_other(tmp_path, tiny_model):
    def first_step(packing):
        sequences, training = (
            {"maxTokens": 128, "packing": packing},
            {"perDeviceBatchSize": 48, "maxSteps": 1},
        )
        document = on(tmp_path, tiny_model, PAIRS, sequences=sequences, training=training)
        train_manifest(tmp_path / str(packing), document)
        (row,) = metrics_of(tmp_path / str(packing))
        return row["loss"], row["grad_norm"]

    assert first_step(True) == pytest.approx(first_step(False), rel=1e-5)


def test_sigterm_saves_the_step_and_resumes_exactly_across_epochs(tmp_path, tiny_model):
    spec = {"training": {"maxSteps": 15, "lora": {"dropout": 0.1}}, "checkpoints": {"every": 100}}
    document, passes = on(tmp_path, tiny_model, PAIRS, **spec), []

    def stop_in_step_8(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(1)
            if len(passes) == 8:
                os.kill(os.getpid(), signal.SIGTERM)

    with torch.nn.modules.module.register_module_forward_pre_hook(stop_in_step_8), pytest.raises(Terminated):
        train_manifest(tmp_path / "stopped", document)
    assert [path.name for path in tmp_path.glob("stopped/*/step-*")] == ["step-000000008"]
    resumed = train_manifest(tmp_path / "stopped", document, attempt=2)
    assert distance(resumed, train_manifest(tmp_path / "calm", document)) == 0


def test_grpo_does_not_go_on_from_its_checkpoint(tmp_path, tiny_model):
    train_manifest(tmp_path / "sft", sft_manifest(tiny_model, trainerArgs={"eos_token": "\n"}))
    with pytest.raises(RunFailure, match=r"another kind.*fromRun"):
        train_here(tmp_path / "grpo", tiny_model, resumeFrom={"folder": str(tmp_path / "sft")})
    stops = json.loads((tmp_path / "sft/exports/step-000000004/generation_config.json").read_text())
    assert AutoTokenizer.from_pretrained(tiny_model).decode(stops["eos_token_id"]) == "\n<eos>"


@pytest.fixture
def reader_of(tmp_path, tiny_model):
    def reader_of(rows, has_template=True, **dataset):
        file, tokenizer = file_of(tmp_path, rows), AutoTokenizer.from_pretrained(tiny_model)
        tokenizer.chat_template = tokenizer.chat_template if has_template else None
        return ExampleReader.of(read_file(file), Examples(path=str(file), **dataset), tokenizer)

    return reader_of


@pytest.fixture
def read(reader_of):
    return lambda rows, **options: [example.fields for example in reader_of(rows, **options)]


CHAT = [turn("user", "1+1"), turn("assistant", "2")]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT, "prompt": "a column that many data sets also have"},
        {"messages": json.dumps(CHAT)},
        {"messages": [each | {"name": None} for each in CHAT]},
        {"Messages": [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]},
        {"conversations": [{"from": "human", "value": "1+1"}, {"from": "gpt", "value": "2"}]},
    ],
)
def test_usual_forms_of_a_conversation(read, row):
    assert read([row, dict.fromkeys(row)]) == [{"messages": CHAT}]


def test_pairs_get_the_template_if_there_is_one(read):
    rows = [{"prompt": "[1, 2]", "completion": 3}]
    prompt = [turn("system", "Add."), turn("user", "[1, 2]")]
    assert read(rows, system_prompt="Add.") == [{"prompt": prompt, "completion": [turn("assistant", 3)]}]
    assert read(rows, has_template=False) == [{"prompt": "[1, 2]", "completion": "3"}]


@pytest.mark.parametrize(
    ("rows", "dataset", "message"),
    [
        ([{"message": CHAT}], {}, "no column 'messages'.*messagesColumn.*'message'"),
        ([{"text": "a"}], {"text_column": "txt"}, "textColumn to 'text'"),
        ([{"messages": None}, {"messages": "hello"}], {}, "line 2: 'messages' is no example"),
        ([{"messages": [{"role": "user", "content": [{"type": "image"}]}]}], {}, "must be text"),
        ([{"text": "a"}], {"system_prompt": "Add."}, "no system message"),
    ],
)
def test_bad_data_is_explained(read, rows, dataset, message):
    with pytest.raises(InputError, match=message):
        read(rows, **dataset)


def test_bad_row_among_good_ones_is_dropped_and_counted(reader_of):
    reader = reader_of([{"messages": "hello"}, {"messages": CHAT}, {"messages": float("nan")}])
    assert ([example.index for example in reader], reader.bad.count) == ([1], 1)


def test_rendered_prompt_is_not_wrapped_again_and_a_prefill_joins_its_completion(reader_of):
    (rendered,) = reader_of([{"prompt": "u:1+1\na:", "completion": "2"}])
    (prefilled,) = reader_of([{"prompt": [CHAT[0], turn("assistant", "It is ")], "completion": "2"}])
    assert (rendered.whole, prefilled.whole) == ("u:1+1\na:2", "u:1+1\na:It is 2\n")


def test_tool_calls_reach_the_template(tmp_path, tiny_model):
    call = {
        "role": "assistant",
        "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}],
    }
    rows = [{"messages": [CHAT[0], call], "tools": [{"name": "add"}]}, {"messages": CHAT}]
    template = "{{ tools }}{% for m in messages %}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    training = {"maxSteps": 1, "perDeviceBatchSize": 2}
    document = on(tmp_path, tiny_model, rows, model={"chatTemplate": template}, training=training)
    train_manifest(tmp_path / "run", document)
    texts = [f"{rows[0]['tools']}1+1{call['tool_calls']}", "None1+12"]
    assert metrics_of(tmp_path / "run")[0]["num_tokens"] == sum(map(len, texts))


def test_each_option_of_trl_has_one_home():
    options = {name for name, field in SFTConfig.__dataclass_fields__.items() if field.init}
    assert set(SFTArgs.model_fields) == options - set(MANAGED_SFT_ARGS)
