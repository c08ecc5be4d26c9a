"""The Transformers engine, the order of prompts, and dynamic sampling."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.rollout import Request
from grpo_trainer.orchestrator.prompt_order import PromptOrder
from grpo_trainer.sampling.own_model import sample
from learner.parity import ROWS
from support.in_process import train_here
from support.local import distance, metrics_of


@pytest.fixture(scope="module")
def model(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():  # or every token would be as likely as the next
        model.model.norm.weight *= 8
    return model


def test_completion_depends_on_its_seed_alone_and_ended_rows_cost_nothing(model):
    prompts = [[5, 6, 7]] * 4 + [[9] * 11] * 4
    requests, shapes, ended = [Request(prompt, 0, seed) for seed, prompt in enumerate(prompts)], [], []
    sampling, stops = Sampling(max_completion_tokens=30, temperature=2), range(20, 30)
    with model.model.embed_tokens.register_forward_pre_hook(
        lambda _, ids: shapes.append(tuple(ids[0].shape))
    ):
        together = sample(
            model, requests, sampling, stops, 0, lambda at, r: ended.append(len(r.completion_ids))
        )
    assert together == [sample(model, [each], sampling, stops, 0, lambda *_: None)[0] for each in requests]
    lengths = [len(rollout.completion_ids) for rollout in together]
    assert (ended, len(set(lengths)) > 3) == (sorted(lengths), True)
    assert (shapes[0], sum(rows for rows, _ in shapes[1:])) == ((2, 11), sum(lengths) - 8)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 1.5, "top_k": 5},
        {"top_p": 0.8, "repetition_penalty": 1.5},
        {"min_p": 0.2, "temperature": 2.0},
    ],
    ids=str,
)
def test_tokens_are_drawn_as_transformers_would(model, options):
    prompt, count = [5, 6, 7], 4000
    settings = {
        "do_sample": True,
        "top_k": 0,
        "output_scores": True,
        "return_dict_in_generate": True,
    } | options
    wanted = model.generate(torch.tensor([prompt]), max_new_tokens=1, **settings).scores[0][0].softmax(0)
    requests = [Request(prompt, 0, seed) for seed in range(count)]
    drawn = sample(model, requests, Sampling(max_completion_tokens=1, **options), (), 0, lambda *_: None)
    found = torch.bincount(
        torch.tensor([rollout.completion_ids[0] for rollout in drawn]), minlength=len(wanted)
    )
    assert not found[wanted == 0].any()
    assert ((found - count * wanted).abs() <= 4 * (count * wanted).sqrt() + 1).all()


def test_each_epoch_has_each_prompt_once_and_another_order():
    order = PromptOrder(count=13, per_batch=4, seed=1, is_shuffled=True)
    first, second = ([at for n in range(start, start + 3) for at in order.of_batch(n)] for start in (0, 3))
    assert (len(set(first)), len(set(second)), first != second) == (12, 12, True)


def train_on(folder, model_dir, useful, attempt=1, **spec):
    folder.mkdir(exist_ok=True)
    rows = [row | {"useful": useful(n)} for n, row in enumerate(ROWS)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rewards = [{"name": "custom", "function": "support.own_rewards:by_row"}]
    own = {
        "dataset": {"path": str(folder / "rows.jsonl")},
        "rewards": rewards,
        "training": {"perDeviceBatchSize": 16},
    }
    return train_here(folder / "run", model_dir, attempt, logging={"completions": True}, **own | spec)


def test_dynamic_sampling_fills_the_batch_and_reports_the_reward_of_all_that_it_drew(tmp_path, tiny_model):
    spec = {"algorithm": {"dynamicSampling": {"maxRounds": 20}}}
    final = train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, **spec)
    rows = metrics_of(tmp_path / "run")
    assert {(row["frac_reward_zero_std"], row["update/trained_share"]) for row in rows} == {(0, 1)}
    assert [row["sampling/extra_rounds"] + 1 for row in rows] == [row["batches"] for row in rows]
    for row in rows:
        assert row["reward"] == pytest.approx(0.5 * (1 - row["sampling/equal_groups"]))
    assert min(row["reward"] for row in rows) < 0.4

    for folder in tmp_path.glob("run/*/step-000000004"):
        folder.rename(folder.with_name("lost"))
    (tmp_path / "run/exported.json").unlink()
    assert distance(train_on(tmp_path, tiny_model, lambda n: n % 3 == 0, attempt=2, **spec), final) == 0


def test_dynamic_sampling_gives_up_after_its_rounds(tmp_path, tiny_model):
    train_on(tmp_path, tiny_model, lambda n: False, algorithm={"dynamicSampling": {"maxRounds": 2}})
    assert [row["batches"] for row in metrics_of(tmp_path / "run")] == [3] * 4
    assert {row["frac_reward_zero_std"] for row in metrics_of(tmp_path / "run")} == {1}
