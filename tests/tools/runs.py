"""A run in which a random model calls `python`, and a check of what it has trained on."""

from transformers import GenerationConfig

from episodes.players import batches_of
from support.tiny_model import write_tiny_model

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}"
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>"
    "{% endfor %}<eos>\n{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
# It counts its calls, so it shows a session that is shared, or that has been replaced in silence.
_COUNT = "import time; time.sleep(SECONDS); n = globals().get('n', 0) + 1; n"


def write_speaker(folder, choices):
    """Most of its tokens are one of these replies, and each of those ends its turn."""
    replies = [" " * n + reply for n in range(200) for reply in choices]
    write_tiny_model(folder, replies)
    GenerationConfig(eos_token_id=[1, *range(100, 100 + len(replies))], pad_token_id=0).save_pretrained(
        folder
    )
    return folder


def write_caller(folder, seconds=0):
    code = _COUNT.replace("SECONDS", str(seconds))
    call = f'<tool_call>{{"name": "python", "arguments": {{"code": "{code}"}}}}</tool_call>'
    return write_speaker(folder, (call, " " * 200 + call, "Yes.", "No."))


def spec_for(model):
    return {
        "model": {"name": str(model), "chatTemplate": TEMPLATE},
        "tools": [{"name": "python"}],
        "toolUse": {"maxTurns": 3, "maxTokens": 256},
        "rewards": [{"name": "format", "pattern": r"[\s\S]*Yes\."}],
        "episodes": {"groups": 2},
        "training": {"learningRate": 1e-3},
    }


def checked_episodes(run_dir):
    episodes = [episode for batch in batches_of(run_dir).values() for episode in batch]
    counted = [[call.output for turn in each.steps for call in turn.calls] for each in episodes]
    assert {tuple(outputs) for outputs in counted} == {(), ("1",), ("1", "2")}
    assert [each.reward for each in episodes] == [each.steps[-1].reply.endswith("Yes.") for each in episodes]
    assert all(turn.continues for each in episodes for turn in each.steps[1:])
    return episodes
