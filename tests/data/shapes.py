"""One question in each shape that data sets have, and the text that the model must get for it."""

import json
from pathlib import Path

TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ASKED = {"role": "user", "content": "3+4?"}
PLAIN = "<user>3+4?<eos><assistant>"
_CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 3}'}}
_CALLS = [
    ASKED,
    {"role": "assistant", "content": None, "tool_calls": [_CALL]},
    {"role": "tool", "content": "7"},
]
_CALLED = PLAIN + '{"name": "add", "arguments": {"a": 3}}<eos><tool>7<eos><assistant>'

SHAPES = {
    "text": ({"prompt": "3+4?"}, PLAIN),
    "messages": ({"prompt": [ASKED]}, PLAIN),
    "as JSON": ({"prompt": json.dumps([ASKED])}, PLAIN),
    "as pandas writes": ({"prompt": str([ASKED])}, PLAIN),
    "ShareGPT": ({"prompt": [{"from": "human", "value": "3+4?"}]}, PLAIN),
    "parts": ({"prompt": [ASKED | {"content": [{"type": "text", "text": "3+4?"}]}]}, PLAIN),
    "rendered": ({"prompt": PLAIN + "So <think>"}, PLAIN + "So <think>"),
    "prefill": ({"prompt": [ASKED, {"role": "assistant", "content": "So <answer>"}]}, PLAIN + "So <answer>"),
    "tools": ({"prompt": _CALLS, "tools": [{"name": "add"}]}, '<tools>[{"name": "add"}]\n' + _CALLED),
    "null tools": ({"prompt": _CALLS, "tools": None}, _CALLED),
}
UNUSABLE = [{"prompt": float("nan")}, {"prompt": [ASKED | {"content": [{"type": "image"}]}]}]
TEXTS = {name: text for name, (_, text) in SHAPES.items()}


def rows_of(record=None, names=tuple(SHAPES)):
    """The unusable rows come first. `record` is the file that the rewards below write to."""
    rows = [*UNUSABLE, *(SHAPES[name][0] | {"id": name} for name in names)]
    return [row | {"reward_model": {"ground_truth": "7"}, "record": str(record)} for row in rows]


def _record(file, names, texts):
    with Path(file).open("a") as lines:
        lines.writelines(json.dumps(pair) + "\n" for pair in zip(names, texts, strict=True))
    return [float(at % 2) for at, _ in enumerate(names)]


def recording_completions(completions, id, record):
    return _record(record[0], id, [completion[0]["content"] for completion in completions])


def recording_texts(prompts, id, record):
    """It is written for prompts that are strings."""
    return _record(record[0], id, [prompt.strip() for prompt in prompts])
