"""The tokens of a run's MCP servers."""

from grpo_api.run_spec import RunSpec
from grpo_api.tools import TOKEN_KEY
from grpo_operator.resources.pods import Variables, from_secret


def client_env(spec: RunSpec) -> Variables:
    """For a container that calls the tools of this spec."""
    return {
        tool.token_variable: from_secret(tool.secret_name, TOKEN_KEY)
        for tool in spec.all_tools
        if tool.secret_name and tool.token_variable
    }
