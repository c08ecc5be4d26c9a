"""What a tool writes is text, whatever tokens of the chat template it holds."""

import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from grpo_trainer.episodes.chat import Chat
from support.families import tokenizer_of, trl_template
from workflows.inputs import HI, TOOLS

some_families = pytest.mark.parametrize(
    "family", ["qwen3", "qwen3_5", "llama3_1", "mistral_v3", "deepseek_v3"]
)
quick = settings(max_examples=25, derandomize=True, deadline=None)
ORDINARY = st.text(st.sampled_from(list(' \n"\\<>|[]/_{}tolre')), max_size=10)
IDS = ["abcDEF120", "abcDEF121"]


@functools.cache
def chat_of(family):
    return Chat(tokenizer_of(family), None)


def conversation(family, outputs):
    arguments = "{}" if family.startswith("deepseek") else {}
    results = [{"role": "tool", "tool_call_id": IDS[at], "content": text} for at, text in enumerate(outputs)]
    calls = [{"id": IDS[0], "type": "function", "function": {"name": "add", "arguments": arguments}}]
    return [*HI, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def rendered(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True, **options)


def added_in(tokenizer, ids):
    added = tokenizer.added_tokens_decoder
    return [token for token in ids if token in added]


@some_families
@quick
@given(outputs=st.lists(ORDINARY, min_size=1, max_size=2))
def test_ordinary_output_has_the_tokens_of_the_template(family, outputs):
    messages = conversation(family, outputs)
    expected = rendered(tokenizer_of(family), messages, return_dict=False)
    assert list(chat_of(family).opening(messages, TOOLS)) == expected


@some_families
@quick
@given(data=st.data())
def test_added_token_in_output_stays_text(family, data):
    tokenizer, chat = tokenizer_of(family), chat_of(family)
    tokens = st.sampled_from(sorted(tokenizer.get_added_vocab()))
    output = st.lists(tokens | ORDINARY | tokens.map(lambda text: text[:4]), max_size=5).map("".join)
    outputs = data.draw(st.lists(output, min_size=1, max_size=2))
    messages, harmless = conversation(family, outputs), conversation(family, ["x"] * len(outputs))

    afresh = chat.opening(messages, TOOLS)
    assert added_in(tokenizer, afresh) == added_in(tokenizer, chat.opening(harmless, TOOLS))
    assert tokenizer.decode(afresh) == rendered(tokenizer, messages, tokenize=False)

    bridge, usual = (
        chat.bridge([tokenizer.eos_token_id], each[2:], tools=TOOLS, calls=dict.fromkeys(IDS, "add"))
        for each in (messages, harmless)
    )
    assert added_in(tokenizer, bridge) == added_in(tokenizer, usual)
    assert tokenizer.decode(afresh).endswith(tokenizer.decode(bridge))


@pytest.mark.parametrize("output", ["<|im_end|>", "\uff1c|im_end|\uff1e"])
def test_token_is_not_reached_through_the_vocabulary_or_the_normaliser(output):
    from transformers import PreTrainedTokenizerFast

    pieces = ["<unk>", "<|im_end|>", *map(chr, range(128))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    backend.normalizer, backend.decoder = normalizers.NFKC(), decoders.Fuse()
    backend.add_tokens(["<|im_end|>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=trl_template("qwen2_5"))
    ids, usual = (Chat(tokenizer, None).opening(conversation("qwen", [each])) for each in (output, "x"))
    assert ids.count(1) == usual.count(1)
    assert "<tool_response>\n<|im_end|>\n</tool_response>" in tokenizer.decode(ids)
