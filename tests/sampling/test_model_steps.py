"""Continuous batching with Transformers, against one plain forward pass."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM, MambaConfig, MistralConfig

from grpo_api.rollout import Rollout as Sampling
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Request
from grpo_trainer.sampling import prefix_cache
from grpo_trainer.sampling.model_steps import ModelSteps

SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2}


def make_model(window=None):
    torch.manual_seed(0)
    config = MistralConfig(
        **SIZES,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=window,
        initializer_range=0.3,
    )
    return AutoModelForCausalLM.from_config(config).eval()


def steps_of(model, temperature=0.7, **options):
    sampling = Sampling(max_completion_tokens=9).model_copy(update={"temperature": temperature})
    return ModelSteps(
        model, sampling, {1, 2, 3}, lambda ids: "".join(chr(65 + token) for token in ids), 0, **options
    )


def alone(model, request, **options):
    (steps := steps_of(model, **options)).add("a", request)
    while not (ended := steps.step()):
        pass
    return ended[0][1]


def test_single_answers_keep_no_more_than_a_layers_window_as_they_join_and_leave():
    model, chance, asked, ended, widths = make_model(window=5), random.Random(0), {}, {}, set()
    steps = steps_of(model, for_episodes=False)

    def note(module, arguments, keywords, output):
        widths.update(layer.keys.shape[2] for layer in keywords["past_key_values"].layers)

    with model.register_forward_hook(note, with_kwargs=True):
        while len(ended) < 30:
            if chance.random() < 0.4 or len(asked) == len(ended):
                prompt = [chance.randrange(4, 50) for _ in range(chance.choice([1, 2, 3, 12]))]
                asked[key := str(len(asked))] = Request(prompt, 0, len(asked))
                steps.add(key, asked[key])
            ended |= steps.step()
    assert max(widths) == 4
    assert all(ended[key].completion_ids == alone(model, asked[key]).completion_ids for key in ended)


@pytest.mark.parametrize(("window", "kept_bytes"), [(None, 2**30), (5, 2**30), (None, 1)])
def test_completions_that_join_and_leave_at_any_token_are_the_models_own(window, kept_bytes, monkeypatch):
    monkeypatch.setattr(prefix_cache, "_MOST_BYTES", kept_bytes)
    model, chance, asked, ended = make_model(window), random.Random(0), {}, {}
    steps = steps_of(model)
    while len(ended) < 30:
        for _ in range(chance.randrange(3)):
            earlier = [[*each.prompt_ids, *each.completion_ids] for each in ended.values()]
            start = chance.choice([[], [9, 9, 9], *earlier])[: chance.randrange(1, 40)]
            prompt = start + [chance.randrange(4, 50) for _ in range(chance.randrange(not start, 4))]
            asked[key := str(len(asked))] = Request(prompt, 0, len(asked), with_entropy=True)
            steps.add(key, asked[key])
        if len(asked) > len(ended):
            ended |= steps.step()
    assert list(ended) != sorted(ended, key=int)  # a short one has overtaken a long one
    for key, rollout in ended.items():
        ids = torch.tensor([[*rollout.prompt_ids, *rollout.completion_ids]])
        logprobs = (model(ids).logits[0, len(rollout.prompt_ids) - 1 : -1].detach() / 0.7).log_softmax(-1)
        likeliest = logprobs.topk(20).values
        assert rollout.logprobs == pytest.approx(
            logprobs[range(len(logprobs)), rollout.completion_ids].tolist(), abs=1e-3
        )
        assert rollout.entropy == pytest.approx(float(-(likeliest.exp() * likeliest).sum(1).mean()), abs=1e-3)
        assert rollout.is_cut == (rollout.completion_ids[-1] > 3)
        assert rollout.completion_ids == alone(model, asked[key]).completion_ids


def test_next_turn_reads_only_what_it_adds():
    model, read = make_model(), []
    steps = steps_of(model)
    steps.add("a", Request(list(range(4, 44)), 0, 0, max_tokens=1))
    ((_, first),) = steps.step()
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel()))
    steps.add("b", Request([*first.prompt_ids, *first.completion_ids, 5, 6], 0, 0, max_tokens=1))
    steps.step()
    assert sum(read) == 3


def test_stop_text_ends_a_completion_and_an_aborted_one_leaves_the_rest_alone():
    model, request = make_model(), Request([5, 6], 0, 0)
    whole = alone(model, request, temperature=0).completion_ids
    stop = "".join(chr(65 + token) for token in whole[1:3])
    stopped = alone(model, Request([5, 6], 0, 0, stop=(stop,)), temperature=0)
    assert (len(whole) > 3, stopped.completion_ids, stopped.is_cut) == (True, whole[:3], False)
    steps = steps_of(model, temperature=0)
    steps.add("long", Request([5] * 20, 0, 0))
    steps.add("kept", request)
    ended = dict([*steps.step(), *steps.step()])
    steps.abort("long")
    while not ended:
        ended = dict(steps.step())
    assert {key: rollout.completion_ids for key, rollout in ended.items()} == {"kept": whole}


def test_model_with_other_layers_is_sent_to_vllm():
    with pytest.raises(RunFailure, match="engine to Sidecar"):
        steps_of(AutoModelForCausalLM.from_config(MambaConfig(**SIZES)))
