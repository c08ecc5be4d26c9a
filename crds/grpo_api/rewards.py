"""The rewards that a run can name."""

import re
from typing import ClassVar, Literal

from pydantic import Field, field_validator
from pydantic.alias_generators import to_camel

from grpo_api.base import (
    IDENTIFIER,
    ApiModel,
    EndpointUrl,
    Importable,
    Json,
    ObjectName,
    PathText,
    Rule,
    ShortText,
)
from grpo_api.service_keys import KeyName, KeyRef

RewardName = Literal[
    "accuracy",
    "format",
    "tag_count",
    "reasoning_steps",
    "length",
    "cosine",
    "repetition_penalty",
    "soft_overlong_punishment",
    "code",
    "binary_code",
    "weighted_binary_code_reward",
    "code_format",
    "cf_code",
    "ioi_code",
    "countdown",
    "judge",
    "end_state",
    "custom",
]

MATHS_REWARDS = ("accuracy", "length", "cosine")
TEST_CASE_REWARDS = ("code", "binary_code", "weighted_binary_code_reward")
CONTEST_REWARDS = ("cf_code", "ioi_code")
CODE_REWARDS = TEST_CASE_REWARDS + CONTEST_REWARDS

# Twice open-r1's limit: accepted Python solutions take over 6 s on an ordinary cloud core.
DEFAULT_TEST_SECONDS = 10
DEFAULT_FUNCTION_SECONDS = 60
DEFAULT_JUDGE_SECONDS = 300
DEFAULT_JUDGE_TOKENS = 4096
DEFAULT_JUDGE_CONCURRENCY = 16
_MAX_BUILT_IN_SECONDS = 60
_MAY_TAKE_LONG = ("custom", "judge", "end_state")

_JUDGE_NEEDS = ("url", "model", "rubric")
_OF_JUDGE = (*_JUDGE_NEEDS, "secret_name", "max_concurrent", "max_completion_tokens", "request_args")
_OWN_REQUEST_KEYS = ("model", "messages", "stream", "n", "max_completion_tokens")

# Each parameter, and the rewards that read it. Any other reward would ignore it in silence, so it is refused.
PARAMETERS: dict[str, tuple[str, ...]] = {
    "column": (*MATHS_REWARDS, *TEST_CASE_REWARDS, "judge", "end_state", "custom"),
    "timeout_seconds": (*MATHS_REWARDS, *CODE_REWARDS, "judge", "end_state", "custom"),
    "pattern": ("format",),
    "min_value_wrong": ("cosine",),
    "max_value_wrong": ("cosine",),
    "min_value_correct": ("cosine",),
    "max_value_correct": ("cosine",),
    "max_characters": ("cosine",),
    "ngram_size": ("repetition_penalty",),
    "max_penalty": ("repetition_penalty",),
    "max_tokens": ("soft_overlong_punishment",),
    "ramp_tokens": ("soft_overlong_punishment",),
    "language": (*TEST_CASE_REWARDS, "code_format", "cf_code"),
    "memory_mib": CODE_REWARDS,
    "comparison": TEST_CASE_REWARDS,
    "float_tolerance": TEST_CASE_REWARDS,
    "scoring_mode": ("cf_code",),
    "tests_path": CONTEST_REWARDS,
    "session": ("end_state",),
    "function": ("custom",),
    "input": ("custom",),
    "config_map": ("custom",),
    **dict.fromkeys(_OF_JUDGE, ("judge",)),
}


def _ownership_rule(parameter: str) -> Rule["Reward"]:
    """The rule that only the rewards that read a parameter may set it."""
    field, owners = to_camel(parameter), PARAMETERS[parameter]
    # `function` is a reserved word of CEL, which Kubernetes escapes.
    in_cel = "__function__" if field == "function" else field
    return Rule(
        cel=f"!has(self.{in_cel}) || self.name in {list(owners)}",
        is_broken=lambda reward: getattr(reward, parameter) is not None and reward.name not in owners,
        message=f"{field} is a parameter of {', '.join(owners)} only",
        field=field,
        explain=lambda reward, message: f"{message}; {reward.takes()}",
    )


def _first(reward: "Reward", parameters: tuple[str, ...], *, is_set: bool) -> str:
    """The first of these parameters that is set, or is not, as a manifest spells it. Empty if none is."""
    return next((to_camel(each) for each in parameters if (getattr(reward, each) is not None) == is_set), "")


# One rule for all of a judge's parameters, since a CRD pays for each rule in each place that has rewards.
_JUDGE_RULES = (
    Rule["Reward"](
        cel=f"self.name == 'judge' || !({' || '.join(f'has(self.{to_camel(each)})' for each in _OF_JUDGE)})",
        is_broken=lambda reward: reward.name != "judge" and bool(_first(reward, _OF_JUDGE, is_set=True)),
        message=f"{', '.join(map(to_camel, _OF_JUDGE))} are parameters of judge only",
        python_field=lambda reward: _first(reward, _OF_JUDGE, is_set=True),
        explain=lambda reward, message: f"{message}; {reward.takes()}",
    ),
    Rule["Reward"](
        cel=f"self.name != 'judge' || ({' && '.join(f'has(self.{each})' for each in _JUDGE_NEEDS)})",
        is_broken=lambda reward: reward.name == "judge" and bool(_first(reward, _JUDGE_NEEDS, is_set=False)),
        message="a judge needs url, model and rubric",
        python_field=lambda reward: _first(reward, _JUDGE_NEEDS, is_set=False),
        explain=lambda reward, message: f"{message}; add {_first(reward, _JUDGE_NEEDS, is_set=False)}",
    ),
)


class Reward(ApiModel):
    """One reward function, its weight and its parameters."""

    name: RewardName = Field(description="Which reward function to use; `custom` is one of your own.")
    weight: float = Field(1.0, ge=-1000, le=1000, description="Factor on this reward in the sum.")
    alias: str | None = Field(
        None,
        max_length=63,
        pattern=f"^{IDENTIFIER}$",
        description="Name in metrics and logs, to tell two uses of one reward apart. "
        "Default: `name`, or the name of a custom function.",
    )
    column: ShortText | None = Field(
        None,
        description="Data column with the gold answer (accuracy, length, cosine; default `solution`), the "
        "tests (code, binary_code, weighted_binary_code_reward; default `verification_info`; end_state, "
        "default `tests`), the gold answer that a judge is shown (default none), or the `ground_truth` of a "
        "custom function with verl's signature. A dot reaches into a nested column.",
    )
    timeout_seconds: float | None = Field(
        None,
        ge=0.1,
        le=3600,
        description="Time for a custom function's work on one completion (60 unless set) or one request to a "
        "judge (300 unless set) or a task's tests (end_state; the row's own unless set), which alone may "
        "have over a minute; for judging one maths answer "
        "(default 5) or for running one test (default 10, or the problem's own limit for cf_code and "
        "ioi_code). Past it, the answer or the test is wrong; a judge is first asked again.",
    )
    pattern: PathText | None = Field(
        None,
        description="format: a Python regular expression that the whole completion must match, in place of "
        "the think and answer tags. A dot matches line ends too.",
    )
    min_value_wrong: float | None = Field(
        None, ge=-1000, le=1000, description="cosine: value of the shortest wrong answer. Default -1."
    )
    max_value_wrong: float | None = Field(
        None, ge=-1000, le=1000, description="cosine: value of the longest wrong answer. Default -0.5."
    )
    min_value_correct: float | None = Field(
        None, ge=-1000, le=1000, description="cosine: value of the longest right answer. Default 0.5."
    )
    max_value_correct: float | None = Field(
        None, ge=-1000, le=1000, description="cosine: value of the shortest right answer. Default 1."
    )
    max_characters: int | None = Field(
        None, ge=1, le=10_000_000, description="cosine: length that counts as the longest. Default 1000."
    )
    ngram_size: int | None = Field(
        None, ge=1, le=1000, description="repetition_penalty: words in an n-gram. Default 3."
    )
    max_penalty: float | None = Field(
        None, ge=-1000, le=0, description="repetition_penalty: value of pure repetition. Default -1."
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        le=10_000_000,
        description="soft_overlong_punishment: length at which the value reaches -1. "
        "Default: rollout.maxCompletionTokens.",
    )
    ramp_tokens: int | None = Field(
        None,
        ge=0,
        le=10_000_000,
        description="soft_overlong_punishment: the value falls from 0 over this many tokens before "
        "maxTokens. Default: a quarter of maxTokens.",
    )
    language: str | None = Field(
        None,
        max_length=32,
        pattern=r"^[A-Za-z][A-Za-z0-9+#._-]*$",
        description="Language of the code, for rows that name none. Default `python`; `cpp` for cf_code. "
        "Rewards that run code accept these two; code_format accepts any.",
    )
    memory_mib: int | None = Field(
        None,
        ge=16,
        le=8192,
        description="Memory for one test. Default 1024, or the problem's own limit for cf_code and ioi_code.",
    )
    comparison: Literal["Lines", "Tokens", "LiveCodeBench"] | None = Field(
        None,
        description="How a program's whole output is matched: line by line (the default), word by word, or "
        "by LiveCodeBench's rules and with its implicit imports.",
    )
    float_tolerance: float | None = Field(
        None,
        ge=0,
        le=1,
        description="Absolute or relative error allowed in a program's output where a non-integer is "
        "expected. Default 0.",
    )
    scoring_mode: Literal["pass_fail", "partial", "weighted_sum"] | None = Field(
        None,
        description="cf_code: all or nothing, the share of tests passed, or the first plus a tenth of the "
        "second. Default `weighted_sum`.",
    )
    tests_path: PathText | None = Field(
        None,
        description="cf_code, ioi_code: a folder of Parquet files with the tests that are too large for the "
        "data set's rows. Default: for cf_code, the official tests alone; for ioi_code, the Hub's.",
    )
    session: Literal["New", "Same", "Both"] | None = Field(
        None,
        description="end_state: where every task's tests run. New: in a session that is set up afresh and "
        "given the episode's changes. Same: in the episode's, once its processes are ended. Both: in the "
        "episode's, and if they pass again in a new one. Default: New for a row, and Both for a Harbor task.",
    )
    function: Importable | None = Field(
        None,
        description="custom: the function, as `module:attribute`, with the signature of a reward of TRL or "
        "of verl.",
    )
    input: Literal["Messages", "Text", "Conversation"] | None = Field(
        None,
        description="custom: whether the function gets its prompts and completions as chat messages or as "
        "strings. Default: messages, or strings if the prompts are strings and it does not read messages. "
        "Conversation: messages, and with tools a completion has all calls and results before its answer.",
    )
    config_map: ObjectName | None = Field(
        None, description="custom: a ConfigMap whose files are put on the Python path. Default: the image's."
    )
    url: EndpointUrl | None = Field(
        None,
        examples=["https://api.openai.com/v1"],
        description="judge: an OpenAI-compatible endpoint, up to `/chat/completions`, with no credentials.",
    )
    model: ShortText | None = Field(None, description="judge: the model's name at that endpoint.")
    rubric: str | None = Field(
        None,
        min_length=1,
        max_length=32768,
        description="judge: what earns a score from 0 to 10. The reward is a tenth of the score.",
    )
    secret_name: ObjectName | None = Field(
        None, description="judge: a Secret whose key `JUDGE_API_KEY` holds the endpoint's key."
    )
    max_concurrent: int | None = Field(
        None, ge=1, le=512, description="judge: requests that each rank has open at once. Default 16."
    )
    max_completion_tokens: int | None = Field(
        None, ge=1, le=2**20, description="judge: its longest answer, with its reasoning. Default 4096."
    )
    request_args: Json | None = Field(
        None,
        description="judge: more fields for each request, such as `temperature` (default 0), "
        "`reasoning_effort` or `chat_template_kwargs`.",
    )

    rules: ClassVar = (
        *(_ownership_rule(parameter) for parameter in PARAMETERS if parameter not in _OF_JUDGE),
        *_JUDGE_RULES,
        Rule["Reward"](
            cel="self.name != 'custom' || has(self.__function__)",
            is_broken=lambda reward: reward.name == "custom" and reward.function is None,
            message="a custom reward needs function, as module:attribute",
            field="function",
            explain=lambda _, message: f"{message}, such as my_rewards:brevity",
        ),
        Rule["Reward"](
            cel="!has(self.rampTokens) || !has(self.maxTokens) || self.rampTokens <= self.maxTokens",
            is_broken=lambda reward: (
                reward.max_tokens is not None and (reward.ramp_tokens or 0) > reward.max_tokens
            ),
            message="rampTokens must not exceed maxTokens",
            field="rampTokens",
            explain=lambda reward, message: f"{message} ({reward.max_tokens})",
        ),
        Rule["Reward"](
            cel=f"self.name in {list(_MAY_TAKE_LONG)} || !has(self.timeoutSeconds) || "
            f"self.timeoutSeconds <= {_MAX_BUILT_IN_SECONDS}.0",
            is_broken=lambda reward: (
                reward.name not in _MAY_TAKE_LONG and (reward.timeout_seconds or 0) > _MAX_BUILT_IN_SECONDS
            ),
            message=f"timeoutSeconds of a built-in reward must not exceed {_MAX_BUILT_IN_SECONDS}, "
            "except for judge and end_state",
            field="timeoutSeconds",
        ),
    )

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        # Not one of `rules`: CEL's regular expressions are another dialect.
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError) as error:
            raise ValueError(f"not a regular expression: {error}") from None
        return pattern

    @field_validator("request_args")
    @classmethod
    def _leaves_own_keys(cls, arguments: Json | None) -> Json | None:
        # Not one of `rules`: CEL cannot see into free-form JSON.
        if taken := [key for key in _OWN_REQUEST_KEYS if key in (arguments or {})]:
            raise ValueError(f"the reward sets {taken[0]} itself; remove it")
        return arguments

    def takes(self) -> str:
        """Says which parameters this reward has."""
        own = [to_camel(parameter) for parameter, owners in PARAMETERS.items() if self.name in owners]
        return f"{self.name} takes {', '.join(own) or 'no parameters'}"

    @property
    def label(self) -> str:
        """The name of this reward in metrics. It must be unique in a run."""
        if self.alias:
            return self.alias
        return re.split("[.:]", self.function)[-1] if self.function else self.name

    @property
    def runs_code(self) -> bool:
        """Whether it needs the sandbox."""
        return self.name in CODE_REWARDS

    @property
    def key_ref(self) -> KeyRef | None:
        return KeyRef(self.secret_name, KeyName.JUDGE) if self.secret_name else None

    @property
    def needs_service(self) -> bool:
        """Whether an outage can make it wait: one of the sandbox, or of a judge's endpoint."""
        return self.runs_code or self.name == "judge"

    @property
    def data_column(self) -> str | None:
        """The column with the gold answer or the tests, for a reward that reads one such column."""
        if self.name in MATHS_REWARDS:
            return self.column or "solution"
        if self.name in TEST_CASE_REWARDS:
            return self.column or "verification_info"
        if self.name == "end_state":
            return self.column or "tests"
        return self.column
