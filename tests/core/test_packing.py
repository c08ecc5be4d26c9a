"""The plan of passes, and the attention that they use."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from grpo_trainer.core.packing import Shape, load_of, plan_passes
from grpo_trainer.learner import attention
from grpo_trainer.learner.layout import lay_out

CPU = torch.device("cpu")
GROUPS = st.lists(
    st.tuples(st.integers(1, 50), st.lists(st.integers(1, 100), min_size=1, max_size=8)), max_size=12
)


def shapes_of(groups):
    return [Shape(at, prompt, length) for at, (prompt, lengths) in enumerate(groups) for length in lengths]


@settings(derandomize=True, max_examples=200, deadline=None, database=None, phases=[Phase.generate])
@given(GROUPS, st.integers(1, 5), st.integers(1, 600), st.none() | st.integers(1, 4))
def test_each_completion_is_in_one_pass_within_the_budget(groups, ranks, budget, max_rows):
    shapes = shapes_of(groups)
    turns = plan_passes(shapes, ranks, budget, max_rows)
    passes = [each for turn in turns for each in turn]
    assert {len(turn) for turn in turns} == {ranks}
    assert sorted(at for each in passes for at in each) == list(range(len(shapes)))
    for each in filter(None, passes):
        assert len(each) == 1 or load_of(each, shapes) <= budget
        assert len(each) <= (max_rows or len(each))
        pairs = [
            ([shapes[at].prompt] * shapes[at].prompt_tokens, [0] * shapes[at].completion_tokens)
            for at in each
        ]
        layout, load = lay_out(pairs, CPU), load_of(each, shapes)
        assert (len(layout.ids_T) <= load, len(layout.key_index_K) <= 8 * load) == (True, True)


@pytest.mark.parametrize(("useful_groups", "least_busy"), [(96, 0.95), (38, 0.9), (3, 0.7)])
def test_ranks_share_a_large_step_evenly(useful_groups, least_busy):
    lengths = (
        torch.rand(useful_groups, 16, generator=torch.Generator().manual_seed(0)) ** 2 * 4000 + 96
    ).int()
    shapes = shapes_of((600, group) for group in lengths.tolist())
    turns = [[load_of(each, shapes) for each in turn] for turn in plan_passes(shapes, 12, 16384)]
    assert sum(map(sum, turns)) / (12 * sum(map(max, turns))) > least_busy


def by_the_rule(module, query, key, value, mask, *, cu_seq_lens_q, cu_seq_lens_k, sliding_window, **longest):
    """flash-attn needs a GPU. This is its documented rule for `flash_attn_varlen_func`, by a plain mask."""
    queries, keys = cu_seq_lens_q.diff().tolist(), cu_seq_lens_k.diff().tolist()
    assert longest == {"max_length_q": max(queries), "max_length_k": max(keys)}
    assert cu_seq_lens_q.dtype == torch.int32
    blocks = (
        torch.ones(q, k).tril(k - q).triu(k - q - (sliding_window or k) + 1)
        for q, k in zip(queries, keys, strict=True)
    )
    allowed = torch.block_diag(*blocks).bool()
    found = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, enable_gqa=True)
    return found.transpose(1, 2), None


# Around the size of a block of queries.
LENGTHS = st.sampled_from([1, 2, 7, 255, 256, 257, 530])


@settings(derandomize=True, max_examples=25, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=2), st.none() | LENGTHS)
def test_arguments_for_flash_attention_describe_the_same_attention(lengths, window):
    layout = lay_out([([1] * prompt, [2] * completion) for prompt, completion in lengths], CPU)
    query, (key, value) = (
        torch.randn(1, 4, len(layout.ids_T), 4),
        torch.randn(2, 1, 2, len(layout.key_index_K), 4),
    )
    found = [
        attend(by_the_rule, layout, None, query, key, value, sliding_window=window)[0]
        for attend in attention.BACKENDS.values()
    ]
    torch.testing.assert_close(*found)
