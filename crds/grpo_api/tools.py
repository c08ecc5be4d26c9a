"""The tools that the model may call while it works on a row, and the limits on their use."""

from typing import ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, Importable, ObjectName, Rule, ShortText
from grpo_api.service_keys import KeyName, KeyRef

MAX_TOOLS = 16
SESSION_TOOLS = ("python", "shell")
"""These run in the episode's sandbox session."""


class Tool(ApiModel):
    """A tool, or a server that has several."""

    name: Literal["python", "shell", "custom", "mcp"] = Field(
        description="python: runs code, and keeps its variables within an episode. shell: runs a command. "
        "Both use the episode's sandbox session. custom: a function of your own. mcp: the tools of a server."
    )
    function: Importable | None = Field(
        None,
        description="custom: the function, as `module:attribute`. It needs type hints, and a docstring in "
        "Google's style.",
    )
    config_map: ObjectName | None = Field(
        None, description="custom: a ConfigMap whose files are put on the Python path."
    )
    url: str | None = Field(
        None,
        max_length=1024,
        pattern=r"^https?://[^@?\s]+$",
        examples=["http://search.tools:8000/mcp"],
        description="mcp: the server's Streamable HTTP address, with no credentials and no query.",
    )
    secret_name: ObjectName | None = Field(
        None, description="mcp: a Secret whose key `MCP_TOKEN` holds the server's bearer token."
    )
    only: list[ShortText] | None = Field(
        None, min_length=1, max_length=128, description="mcp: the names of the tools to offer. Default: all."
    )

    rules: ClassVar = (
        Rule["Tool"](
            cel="self.name == 'custom' ? has(self.__function__)"
            " : !(has(self.__function__) || has(self.configMap))",
            is_broken=lambda tool: (
                not tool.function if tool.name == "custom" else bool(tool.function or tool.config_map)
            ),
            message="a custom tool needs function, as module:attribute, and no other takes function or "
            "configMap",
            field="function",
        ),
        Rule["Tool"](
            cel="self.name == 'mcp' ? has(self.url)"
            " : !(has(self.url) || has(self.secretName) || has(self.only))",
            is_broken=lambda tool: (
                not tool.url if tool.name == "mcp" else bool(tool.url or tool.secret_name or tool.only)
            ),
            message="an mcp tool needs url, and no other takes url, secretName or only",
            field="url",
        ),
    )

    @property
    def key_ref(self) -> KeyRef | None:
        return KeyRef(self.secret_name, KeyName.MCP) if self.secret_name else None


class ToolLimits(ApiModel):
    """The limits of an episode with tools, and what counts as its success."""

    max_turns: int = Field(
        8, ge=2, le=1000, description="Replies of the model in an episode. Calls in the last are not run."
    )
    max_calls_per_turn: int = Field(8, ge=1, le=128, description="Further calls in a reply get an error.")
    max_tokens: int = Field(
        4096,
        ge=1,
        le=2**20,
        description="By how much the tools' descriptions, the replies and the results may grow a prompt past "
        "dataset.maxPromptTokens. An episode that needs more ends as PromptTooLong.",
    )
    max_output_characters: int = Field(
        4000, ge=100, le=2**20, description="A longer result loses its middle, and says so."
    )
    timeout_seconds: int = Field(
        30, ge=1, le=3600, description="Longest time for one call. The model is told when it passes."
    )
    success_reward: float = Field(
        1.0,
        description="An episode is a success if its main reward has this value or more, before weighting. "
        "That is the heaviest reward that is not about form or length.",
    )
