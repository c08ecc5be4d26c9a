"""Preflight's episode with each tool."""

import pytest

from grpo_trainer.preflight.inspector import inspect
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.surroundings import Surroundings
from support.families import trl_template
from support.router import TOKEN
from tools.inputs import PYTHON, SHELL, own, tool_spec

pytestmark = pytest.mark.slow


@pytest.fixture
def check(tmp_path, tiny_model):
    def checked(tools, url=None, template=trl_template("qwen2_5"), **spec):  # noqa: B008
        model = {"name": str(tiny_model), "chatTemplate": template}
        parsed = tool_spec(tmp_path, tools, model=model, **spec)
        checks = inspect(parsed, Surroundings(sandbox_url=url, sandbox_token=TOKEN), Memo())
        return [(each.level, each.reason, each.message) for each in checks if each.name == "tools"]

    return checked


def test_each_tool_is_called_unless_it_may_destroy(check, router, server):
    found = check([PYTHON, SHELL, own("multiply"), {"name": "mcp", "url": server.url}], router.url)
    message = "Calls are read in the form hermes. An episode ran with python, shell, multiply, draw, look_up."
    assert (found, server.wiped) == ([("Passed", "Passed", message)], 0)


@pytest.mark.parametrize(
    ("tools", "options", "level", "reason", "said"),
    [
        ([own("troubled")], {}, "Warning", "ToolFailed", 'with {"how": "1"}, and failed: Error: ValueError'),
        ([own("absent")], {}, "Error", "InvalidSpec", "cannot be imported"),
        ([PYTHON], {"url": "http://127.0.0.1:9"}, "Error", "Outage", "that the tool python needs is down"),
        ([own("echo")], {"template": None}, "Error", "InvalidSpec", "chat template shows no tools"),
        ([own("echo")], {"template": trl_template("qwen3_5_think")}, "Passed", "Passed", "form qwen_xml"),
        ([own("echo")], {"rollout": {"maxCompletionTokens": 4}}, "Passed", "Passed", "ran with echo"),
    ],
)
def test_a_tool_that_cannot_be_used_is_found(check, tools, options, level, reason, said):
    ((*verdict, message),) = check(tools, **options)
    assert verdict == [level, reason]
    assert said in message
