"""Generating on the CPU: what is drawn, what is kept, and what is never mixed."""

import json
import multiprocessing
import shutil
import sys
from types import SimpleNamespace

import pytest

from benchmarks.bench import LETTER, benchmark, run, sums
from grpo_api.errors import InputError
from grpo_api.training import Model
from grpo_trainer.benchmarks import engines, parallel
from grpo_trainer.benchmarks.subject import Subject, fetch_setup, gpu_names
from grpo_trainer.core.rollout import Request
from grpo_trainer.sampling.local import LocalSampler
from rewards.harness import read_rows
from support.runs import write_rows

pytestmark = pytest.mark.xdist_group("benchmarks")


@pytest.fixture
def generate(tmp_path, model):
    """Runs a custom benchmark, and returns its summary and the lines of completions.jsonl in order of id."""

    def generate(folder="out", rows=None, model=model, template=None, **fields):
        path = write_rows(tmp_path / "held-out.jsonl", rows or sums(5))
        subject = Subject(Model(name=str(model), chat_template=template))
        fields = {"samples": 3, "maxCompletionTokens": 24, "reward": LETTER, **fields}
        _, summary = run(tmp_path / folder, "custom", subject, path=path, **fields)
        lines = read_rows(tmp_path / folder / "completions.jsonl")
        return summary, sorted(lines, key=lambda line: (line["id"], line["sample"]))

    return generate


def texts(lines):
    return [line["completion"] for line in lines]


@pytest.mark.parametrize("has_convolutions", [False, True])
def test_a_padded_batch_decodes_as_transformers_does_one_prompt(model, tmp_path, has_convolutions):
    import torch
    from transformers import AutoModelForCausalLM, Lfm2Config

    reference = AutoModelForCausalLM.from_pretrained(model)
    if has_convolutions:
        sizes = {"vocab_size": 100, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
        layers = {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"], "intermediate_size": 32}
        torch.manual_seed(0)
        reference = AutoModelForCausalLM.from_config(Lfm2Config(**sizes, **layers, eos_token_id=1)).eval()
    # Larger weights make the next token depend on every position.
    for weight in reference.parameters():
        weight.data *= 12 if weight.dim() == 2 else 1
    reference.save_pretrained(shutil.copytree(model, tmp_path / "model"))
    prompts = [(5, 6, 7), (5, 6, 7), tuple(range(10, 40)), (90,), tuple(range(50, 20, -2))]
    requests = [Request(prompt, n, 0, 6 + 7 * (n % 2)) for n, prompt in enumerate(prompts)]
    setup = fetch_setup(Subject(Model(name=str(tmp_path / "model"))), benchmark("math_500", temperature=0))
    completions = {rollout.group: rollout.completion_ids for rollout in engines.complete(setup, requests)}
    for request in requests:
        ids = torch.tensor([request.prompt_ids])
        expected = reference.generate(ids, do_sample=False, max_new_tokens=request.max_tokens)
        assert completions[request.group] == expected[0, ids.shape[1] :].tolist()


def test_a_completion_depends_on_its_seed_and_not_on_the_rest_of_the_batch(generate):
    _, lines = generate()
    assert len(set(texts(lines))) == 15
    assert {line["finish"] for line in lines} == {"stop", "length"}
    assert texts(generate("fewer", limit=2, samples=1)[1]) == texts(lines[:6:3])
    assert not set(texts(generate("seeded", seed=1)[1])) & set(texts(lines))


def test_an_interrupted_run_keeps_what_it_had_and_ends_the_same(generate, tmp_path):
    _, whole = generate()
    file = tmp_path / "out/completions.jsonl"
    lines = file.read_text().splitlines(keepends=True)
    marked = {**json.loads(lines[0]), "completion": "kept from before"}
    file.write_text(json.dumps(marked) + "\n" + "".join(lines[1:6]) + lines[6][:40])
    assert generate()[1] == [marked if line["key"] == marked["key"] else line for line in whole]


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1.5},
        {"topK": 3},
        {"seed": 1},
        {"maxCompletionTokens": 23},
        {"systemPrompt": "Be brief."},
        {"template": "Q: {{ messages[0].content }}"},
        {"rows": [{**row, "prompt": "Another?"} for row in sums(5)]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_completions_of_other_settings_are_set_aside_and_can_come_back(generate, tmp_path, change):
    _, lines = generate(limit=2)
    marked = [{**line, "completion": "made before"} for line in lines]
    write_rows(tmp_path / "out/completions.jsonl", marked)
    assert generate(limit=2, **change)[1] == generate("fresh", limit=2, **change)[1]
    assert generate(limit=2)[1] == marked


def test_new_weights_in_the_same_folder_are_another_model(generate, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    _, before = generate(model=copy, limit=1)
    (copy / "model.safetensors").touch()
    assert not {line["key"] for line in before} & {line["key"] for line in generate(model=copy, limit=1)[1]}


def test_the_context_clamps_a_limit_and_keeps_a_long_prompt_from_the_model(generate, tmp_path):
    # The template adds 5 tokens, and the context holds 2,048.
    rows = [{"prompt": "x" * length} for length in (2043, 2042, 2038)]
    summary, lines = generate(rows=rows, samples=1, temperature=0, maxCompletionTokens=32768)
    assert [(line["finish"], line["tokens"]) for line in lines] == [
        ("prompt_too_long", None),
        ("length", 1),
        ("length", 5),
    ]
    assert (summary.problem_count, summary.counts) == (
        3,
        {"clamped": 2, "prompts_too_long": 1, "truncated": 2},
    )
    settings = json.loads((tmp_path / "out/settings.json").read_text())
    assert (settings["generation"]["contextTokens"], settings["generation"]["maxCompletionTokens"]) == (
        2048,
        5,
    )
    assert {"torch", "transformers", "grpo-operator"} <= settings["versions"].keys()
    with pytest.raises(InputError, match="no prompt leaves room"):
        generate(rows=rows[:1])


def test_the_template_gets_its_arguments_and_an_open_thought_is_recorded(generate):
    template = "{{ messages[0].content }}{% if enable_thinking %}<think>\n{% endif %}"
    for thinks in (True, False):
        _, lines = generate(template=template, chatTemplateArgs={"enable_thinking": thinks}, limit=1)
        assert {line["think_opened"] for line in lines} == {thinks}
    with pytest.raises(InputError, match="line 1: the chat template fails on this prompt: no way"):
        generate(template="{{ raise_exception('no way') }}")


@pytest.mark.parametrize(
    ("heads", "cached_heads", "width", "gpus", "groups"),
    [
        (28, 4, 18944, 8, ["0,1,2,3", "4,5,6,7"]),
        (28, 4, 18944, 7, ["0,1,2,3"]),
        (40, 8, 27648, 8, ["0,1,2,3,4,5,6,7"]),
        (12, 2, 8960, 6, ["0,1,2,3"]),
        (14, 2, 4864, 8, ["0,1", "2,3", "4,5", "6,7"]),
        (9, 3, 1536, 2, ["0", "1"]),
        (32, 8, 14336, 1, ["0"]),
        (32, 8, 14336, 0, []),
    ],
)
def test_gpus_are_shared_so_that_every_divided_size_divides(heads, cached_heads, width, gpus, groups):
    config = SimpleNamespace(
        num_attention_heads=heads,
        num_key_value_heads=cached_heads,
        intermediate_size=width,
        vocab_size=151936,
    )
    assert (
        parallel.device_groups(gpu_names(gpus, None), parallel.tensor_parallel_size(config, gpus)) == groups
    )


def test_gpus_keep_the_names_that_the_process_was_given():
    assert gpu_names(2, "4, GPU-ab,6") == ("4", "GPU-ab")


ENGINE = """
import contextlib
import os
import pathlib
from grpo_trainer.core.rollout import Rollout

class Steps:
    def __init__(self):
        self.open = {}

    def add(self, key, request):
        if request.max_tokens == 0:
            raise ValueError("no room")
        if request.max_tokens < 0:
            os._exit(9)
        self.open[key] = request

    def abort(self, key):
        del self.open[key]

    def step(self):
        for key in [key for key, request in self.open.items() if request.max_tokens == 1]:
            group = self.open.pop(key).group
            yield key, Rollout((), [int(os.environ["CUDA_VISIBLE_DEVICES"]), len(self.open)], None, group, 0)

@contextlib.contextmanager
def start():
    try:
        yield Steps()
    finally:
        pathlib.Path(__file__).with_name("stopped-" + os.environ["CUDA_VISIBLE_DEVICES"]).touch()
"""


@pytest.fixture
def start_copies(tmp_path, monkeypatch):
    """A copy answers a request for one token with its device and the number of requests it has left."""
    (tmp_path / "device_engine.py").write_text(ENGINE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "device_engine", raising=False)
    from device_engine import start

    return lambda: parallel.started_copies(start, ["4", "7"])


def answer(sampler, request):
    future = sampler.submit(request)
    while not future.done():
        sampler.pump()
    return future.result().completion_ids


def test_copies_share_the_groups_take_requests_at_any_time_and_stop_their_engines(start_copies, tmp_path):
    with start_copies() as steps:
        sampler = LocalSampler(steps)
        endless = sampler.submit(Request((1,), 0, 0, max_tokens=2))
        assert [answer(sampler, Request((1,), group, 0, 1)) for group in range(3)] == [[4, 1], [7, 0], [4, 1]]
        endless.cancel()
        sampler.pump()
        assert answer(sampler, Request((1,), 0, 0, 1)) == [4, 0]
    assert sorted(file.name for file in tmp_path.glob("stopped-*")) == ["stopped-4", "stopped-7"]


@pytest.mark.parametrize(("max_tokens", "said"), [(0, "ValueError: no room"), (-1, "ended with status 9")])
def test_failure_of_one_copy_ends_all(start_copies, max_tokens, said):
    before = multiprocessing.active_children()
    with pytest.raises(parallel.CopyFailed, match=said), start_copies() as steps:
        answer(LocalSampler(steps), Request((1,), 0, 0, max_tokens))
    assert multiprocessing.active_children() == before
