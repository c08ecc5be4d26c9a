"""What several tests of tools play with."""

from support.families import written
from support.runs import make_spec, merged, rows_file

FAMILY = "qwen2_5"
PYTHON, SHELL = {"name": "python"}, {"name": "shell"}
RIGHT = "It is 42."


def own(name):
    return {"name": "custom", "function": f"tools.own:{name}"}


def call(name, **arguments):
    return written(FAMILY, (name, arguments))


def tool_spec(folder, tools, **spec):
    least = {
        "dataset": {"path": rows_file(folder, [{"prompt": "What is 6 times 7?", "solution": "42"}])},
        "rewards": [{"name": "format", "pattern": "It is 42[.]"}],
        "tools": tools,
        "episodes": {"groups": 1},
        "rollout": {"maxCompletionTokens": 1000},
    }
    return make_spec(**merged(least, spec))


def answers_of(episode):
    return [(call.output, call.error) for turn in episode.steps for call in turn.calls]
