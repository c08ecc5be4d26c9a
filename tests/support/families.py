"""Small tokenizers with the chat templates of real models, which TRL and mistral-common ship."""

import functools
import json
from dataclasses import dataclass
from importlib.resources import files

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

_QWEN_SPECIAL = ("<|im_end|>", "<|im_start|>")
_QWEN_ADDED = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>")
_LLAMA = ("<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>")
_MISTRAL = ("</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[ARGS]")
_MISTRAL += ("[CALL_ID]", "[TOOL_CONTENT]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[THINK]", "[/THINK]")


def deepseek(text):
    """DeepSeek's tokens have wide bars and low blocks, which this puts in place of | and ~."""
    return text.replace("|", "\uff5c").replace("~", "\u2581")


_DEEPSEEK_ADDED = [
    f"<|tool~{part}~{edge}|>" for part in ("call", "calls", "output", "outputs") for edge in ("begin", "end")
]
_DEEPSEEK_ADDED += ["<|tool~sep|>", "<|User|>", "<|Assistant|>", "<think>", "</think>"]


def trl_template(name):
    return (files("trl") / f"chat_templates/{name}.jinja").read_text(encoding="utf-8")


def _mistral_template(version):
    from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
    from mistral_common.tokens.tokenizers.base import TokenizerVersion

    return generate_chat_template(
        spm=version == "v3",
        tokenizer_version=TokenizerVersion(version),
        image_support=False,
        audio_support=False,
        thinking_support=version == "v13",
        default_system_prompt=None,
        plain_thinking_support=False,
        use_special_token_variables=True,
        model_settings_fields=None,
        reasoning_effort_values=None,
        reasoning_effort_default=None,
    )


def _deepseek_template(version):
    """DeepSeek's own template shows no tools, so they are added. That of 3.1 is made from it."""
    template = trl_template("deepseekv3").replace(
        "{{ bos_token }}", "{{ bos_token }}{{ tools | tojson if tools }}"
    )
    if version == "v3_1":
        separator = deepseek("'<|tool~sep|>'")
        template = template.replace(f"tool['type'] + {separator} + ", "").replace(
            " + '\\n' + '```' + ", " + "
        )
        template = template.replace("'\\n' + '```json' + '\\n'", separator)
    return template


@dataclass(frozen=True)
class Family:
    template: object
    form: str
    special: tuple
    """The first ends a turn."""
    added: tuple = ()
    is_sentencepiece: bool = False


def _qwen(name, form):
    return Family(lambda: trl_template(name), form, _QWEN_SPECIAL, _QWEN_ADDED)


def _deepseek(version):
    end, added = deepseek("<|end~of~sentence|>"), tuple(map(deepseek, _DEEPSEEK_ADDED))
    return Family(lambda: _deepseek_template(version), f"deepseek_{version}", (end,), added)


FAMILIES = {
    "qwen2_5": _qwen("qwen2_5", "hermes"),
    "qwen3": _qwen("qwen3", "hermes"),
    "qwen3_5": _qwen("qwen3_5_think", "qwen_xml"),
    "llama3_1": Family(lambda: trl_template("llama3_1"), "llama3", _LLAMA),
    "llama3_2": Family(lambda: trl_template("llama3_2"), "llama3", _LLAMA),
    "mistral_v3": Family(lambda: _mistral_template("v3"), "mistral_json", _MISTRAL, is_sentencepiece=True),
    "mistral_v7": Family(lambda: _mistral_template("v7"), "mistral_json", _MISTRAL),
    "mistral_v11": Family(lambda: _mistral_template("v11"), "mistral_args", _MISTRAL),
    "mistral_v13": Family(lambda: _mistral_template("v13"), "mistral_args", _MISTRAL),
    "deepseek_v3": _deepseek("v3"),
    "deepseek_v3_1": _deepseek("v3_1"),
}


def _backend(is_sentencepiece):
    """Its merges join punctuation, line breaks and words, so that tokens depend on where a text is cut."""
    backend = Tokenizer(models.BPE())
    if is_sentencepiece:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first", split=False)
        alphabet = list(map(chr, range(128)))
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, max_token_length=6, show_progress=False
    )
    backend.train_from_iterator(trl_template("qwen3").replace("\\n", "\n").split("{%"), trainer)
    return backend


@functools.cache
def tokenizer_of(name):
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[name]
    backend = _backend(family.is_sentencepiece)
    backend.add_special_tokens(["<s>", *family.special])
    backend.add_tokens([AddedToken(text, normalized=False) for text in family.added])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=family.special[0],
        chat_template=family.template(),
    )


def _xml_call(name, arguments):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def written(family, *calls):
    """What a model of the family writes for these calls, each a name and its arguments."""
    form = FAMILIES[family].form
    objects = [{"name": name, "arguments": arguments} for name, arguments in calls]
    texts = [(name, json.dumps(arguments)) for name, arguments in calls]
    if form == "hermes":
        return "\n".join(f"<tool_call>\n{json.dumps(each)}\n</tool_call>" for each in objects)
    if form == "qwen_xml":
        return "\n".join(_xml_call(*call) for call in calls)
    if form == "llama3":
        ((name, arguments),) = calls
        return json.dumps({"name": name, "parameters": arguments})
    if form == "mistral_json":
        space = " " * FAMILIES[family].is_sentencepiece
        with_ids = [each | {"id": f"abcDEF12{at}"} for at, each in enumerate(objects)]
        return f"[TOOL_CALLS]{space}{json.dumps(with_ids)}"
    if form == "mistral_args":
        ids = [f"[CALL_ID]abcDEF12{at}" if family == "mistral_v11" else "" for at in range(len(calls))]
        return "".join(f"[TOOL_CALLS]{name}{ids[at]}[ARGS]{text}" for at, (name, text) in enumerate(texts))
    body = "function<|tool~sep|>{}\n```json\n{}\n```" if form == "deepseek_v3" else "{}<|tool~sep|>{}"
    parts = "\n".join(deepseek(f"<|tool~call~begin|>{body}<|tool~call~end|>").format(*each) for each in texts)
    return deepseek("<|tool~calls~begin|>") + parts + deepseek("<|tool~calls~end|>")
