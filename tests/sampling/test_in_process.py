"""The Transformers engine, with no trainer."""

import contextlib

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Gemma3Config, MambaConfig, TopPLogitsWarper

from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Request
from grpo_trainer.runtime.stopping import Abandoned
from grpo_trainer.sampling.drawing import process_logits
from sampling.engines import STOP_IDS, Tokens, answers, engine_of, sharp_model

REQUESTS = [Request(prompt, 0, seed) for seed, prompt in enumerate([[5, 6, 7]] * 4 + [[9] * 11] * 4)]
LONG = {"maxCompletionTokens": 30, "temperature": 2}
THROUGH_GENERATE = {"generation_kwargs": {"min_new_tokens": 5}}


@pytest.fixture(scope="module")
def model(tiny_model):
    return sharp_model(tiny_model)


def test_completion_depends_on_its_seed_alone_and_ended_rows_cost_nothing(tiny_model, model):
    engine, shapes, ended = engine_of(tiny_model, model, tokens := Tokens(), rollout=LONG), [], []
    with model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)):
        together = answers(engine, REQUESTS, on_done=lambda f: ended.append(len(f.result().completion_ids)))
    lengths = [len(rollout.completion_ids) for rollout in together]
    assert (ended, len(set(lengths)) > 3, tokens.count) == (sorted(lengths), True, max(lengths))
    assert (shapes[0], sum(rows for rows, _ in shapes[1:])) == ((2, 11), sum(lengths) - 8)
    assert together == [answers(engine, [each])[0] for each in REQUESTS]


def test_prompts_too_many_for_one_pass_give_the_same_completions(tiny_model, model):
    engine = engine_of(tiny_model, model, rollout=LONG)
    requests = [Request([30 + n] * (60 + n), n, n) for n in range(60)]
    assert answers(engine, requests) == answers(engine, requests[:30]) + answers(engine, requests[30:])


@pytest.mark.parametrize(
    ("rollout", "options"),
    [
        ({}, {}),
        ({"temperature": 1.5, "topK": 5}, {"temperature": 1.5, "top_k": 5}),
        ({"topP": 0.8, "repetitionPenalty": 1.5}, {"top_p": 0.8, "repetition_penalty": 1.5}),
        ({"minP": 0.2, "temperature": 2.0}, {"min_p": 0.2, "temperature": 2.0}),
    ],
    ids=str,
)
@pytest.mark.parametrize("trainer_args", [{}, {"generation_kwargs": {"num_beams": 1}}], ids=str)
def test_tokens_are_drawn_as_transformers_would(tiny_model, model, rollout, options, trainer_args):
    prompt, count = [5, 6, 7], 2000
    settings = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(torch.tensor([prompt]), max_new_tokens=1, **settings | options)
    wanted = output.scores[0][0].softmax(0)
    engine = engine_of(tiny_model, model, rollout=rollout, trainerArgs=trainer_args)
    drawn = answers(engine, [Request(prompt, 0, seed, max_tokens=1) for seed in range(count)])
    found = torch.bincount(torch.tensor([each.completion_ids[0] for each in drawn]), minlength=len(wanted))
    assert not found[wanted == 0].any()
    assert ((found - count * wanted).abs() <= 4 * (count * wanted).sqrt() + 1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("top_p", [0.01, 0.5, 0.95])
def test_top_p_over_a_large_vocabulary_keeps_what_transformers_keeps(top_p, dtype):
    noise = torch.randn(60, 5000, generator=torch.Generator().manual_seed(0))
    logits = (noise * torch.linspace(0.5, 8, 60)[:, None]).to(dtype).float()
    assert torch.equal(
        process_logits(logits, [], Sampling(top_p=top_p)), TopPLogitsWarper(top_p)(None, logits)
    )


def test_generation_kwargs_take_effect_and_repeat_without_touching_the_global_generator(tiny_model, model):
    engine = engine_of(tiny_model, model, tokens := Tokens(), rollout=LONG, trainerArgs=THROUGH_GENERATE)
    state, first = torch.get_rng_state(), answers(engine, REQUESTS)
    assert torch.equal(state, torch.get_rng_state())
    lengths = [len(each.completion_ids) for each in first]
    assert (min(lengths) > 5, len(set(lengths)) > 1, tokens.count >= max(lengths)) == (True, True, True)
    assert all(each.is_cut == (each.completion_ids[-1] not in STOP_IDS) for each in first)
    torch.rand(1)
    assert answers(engine, REQUESTS) == first
    assert answers(engine, [Request(each.prompt_ids, 0, each.seed + 8) for each in REQUESTS]) != first


def test_generation_kwargs_that_transformers_refuses_are_the_specs_fault(tiny_model, model):
    with pytest.raises(RunFailure, match=r"cannot be set up.*max_new_tokens") as caught:
        engine_of(tiny_model, model, trainerArgs={"generation_kwargs": {"max_new_tokens": -1}})
    assert caught.value.reason == "InvalidSpec"


def with_a_state(_):
    return AutoModelForCausalLM.from_config(MambaConfig(vocab_size=100, hidden_size=16, num_hidden_layers=1))


def with_vision(_):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 100, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
    return AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=sizes))


def with_adapters(folder):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(sharp_model(folder), config)


@pytest.mark.parametrize("make", [with_a_state, with_vision, with_adapters])
def test_other_kinds_of_model_give_their_likeliest_tokens(tiny_model, make):
    torch.manual_seed(0)
    model = make(tiny_model).train()
    for rollout in answers(engine_of(tiny_model, model, rollout={"topK": 1}), REQUESTS[3:5]):
        logits = model.eval()(torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]])).logits
        assert logits[0, len(rollout.prompt_ids) - 1 : -1].argmax(-1).tolist() == rollout.completion_ids


@pytest.mark.parametrize("trainer_args", [{}, THROUGH_GENERATE], ids=str)
def test_abandoned_sampling_puts_the_model_back_and_can_be_repeated(tiny_model, model, trainer_args):
    events = []

    @contextlib.contextmanager
    def whole():
        yield model
        events.append("put back")

    spec = {"rollout": LONG, "trainerArgs": trainer_args}
    engine, futures = engine_of(tiny_model, model, Tokens(abandon_at=3), whole, **spec), []
    with pytest.raises(Abandoned):
        answers(engine, REQUESTS, on_done=futures.append)
    assert (events, len(futures), any(each.cancelled() for each in futures)) == (["put back"], 8, True)
    assert answers(engine, REQUESTS) == answers(engine_of(tiny_model, model, **spec), REQUESTS)


@pytest.mark.parametrize("engine", ["Sidecar", "Colocated"])
def test_adapter_on_a_tied_embedding_is_kept_from_vllm(tiny_model, engine):
    tied = sharp_model(tiny_model)
    tied.lm_head.weight = tied.model.embed_tokens.weight
    adapted = get_peft_model(tied, LoraConfig(target_modules=["embed_tokens"]))
    with pytest.raises(RunFailure, match="ties to its head"):
        engine_of(tiny_model, adapted, rollout={"engine": engine})
