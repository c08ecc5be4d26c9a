"""Recognises credentials: by the name that they go under, or by their own shape."""

import re
from typing import Any

HIDDEN = "***"

# Not `eos_token` or `max_new_tokens`, which are about text.
_KEY = re.compile(
    r"^token$|(hub|hf|auth|admin|access|api|bearer|refresh|session|github|wandb)[-_]?token$|secret"
    r"|passw(or)?d|(api|access|private)[-_]?key|credential|authorization",
    re.IGNORECASE,
)
_TOKENS = (
    r"(?:hf_|api_org_|e2b_|gh[pousr]_|gsk_|r8_|xai-|pplx-|[sr]k_(?:live|test)_)[A-Za-z0-9]{20,}",
    r"sk-(?:[a-z0-9]{1,10}-){0,3}[A-Za-z0-9]{20}[\w-]*",
    r"(?:sk-(?:proj|ant|svcacct|admin)-|github_pat_|glpat-|nvapi-|tvly-|wandb_v1_|xox[abeprs]-)[\w-]{20,}",
    r"(?:AKIA|ASIA)[A-Z0-9]{16}\b",  # AWS
    r"AIza[\w-]{35}|ya29\.[\w.-]{20,}",  # Google
    r"(?<!-)eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",  # a JSON Web Token
)
_QUOTE = r"""\\?["']?"""
_PARAMETERS = (
    r"(?:[\w-]{0,24}[-_])?(?:signature|sig|token|credential|secret|password|api[-_]?key)|accesstoken"
)
# Each finds what comes before a secret, as its first group, and then the secret.
_SHAPES = [
    re.compile(pattern)
    for pattern in (
        rf"(\b|(?<=\\[nt]))(?:{'|'.join(_TOKENS)})",
        r"(?s)()-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
        r"""(://)(?:[^/\s:@"']*:[^/\s"']{2,}|[\w-]{20,})(?=@)""",
        rf"""(?i)([?&;](?:{_PARAMETERS})=|[?&]key=(?=[\w-]{{16}}))[^\s&;"'<>)\\]{{3,}}""",
        r"(hooks\.slack\.com/services/|discord\.com/api/webhooks/)[\w/-]{16,}",
        rf"(?i)(authorization{_QUOTE}\s?[:=,]\s?b?{_QUOTE}(?:bearer|basic|token) )[\w.~+/=-]{{6,}}",
        r"(\bBearer )(?=[\w.~+/-]{0,64}\d)[\w.~+/=-]{12,}",
        rf"(?i)(api[-_]?key{_QUOTE}\s?[:=,]\s?b?{_QUOTE})(?=[\w-]{{0,64}}\d)[\w-]{{16,}}",
    )
]

# These match a name in lower case, with "_" between its words.
_SECRET_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|(api|access|secret|private|account|license|subscription)_?key)"
    r"(?![a-z])|(^|_)(pass|pat|auth|authorization|credentials?|cookie|api_?keys|secrets)$|_pwd$"
)
_NAME_OF_SOMETHING_ELSE = re.compile(
    r"_(file|path|dir|name|url|uri|endpoint|id|ids|type|header|env|var|limit|budget|count|length|ttl|mode)$"
    r"|(^|_)(bos|eos|pad|unk|sep|cls|mask|stop|start|end|think|image|special|per|max|min)_token"
)
_ANY_KEY_NAME = re.compile(r"(^|_)key(_?\d+)?$")
_DUMMY_WORD = (
    "sk|hf|empty|dummy|none|null|fake|test|local|localhost|placeholder|unused|not|no|needed|required|used|set"
    "|key|api|token|your|here|any|anything|x+|abc123|123456?7?8?9?0?|ollama|lm|studio|vllm|true|false|default"
)
_DUMMY = re.compile(rf"(?:(?:{_DUMMY_WORD})(?:[-_ ]|$))+", re.IGNORECASE)
# A reference to another variable, a count, a special token, or the path of a file.
_NO_SECRET = re.compile(
    r"\$\(\w+\)|\d{,9}|<.*>|\[\w+\]|[~.]*/[a-z0-9_./-]*|[\w./~-]+\.(?:json|pem|txt|ya?ml)"
)
_MIN_SECRET_CHARS = 6


def is_secret_key(key: str) -> bool:
    return bool(_KEY.search(key))


def is_dummy(value: str) -> bool:
    """Whether it only stands in for a key, as local servers need, or is too short to protect anything."""
    return len(value) < _MIN_SECRET_CHARS or bool(_DUMMY.fullmatch(value))


def is_secret(name: str, value: str) -> bool:
    """Whether the name of a variable, an option or a flag says that this value of it is a credential."""
    words = re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")
    if _NAME_OF_SOMETHING_ELSE.search(words) or is_dummy(value) or _NO_SECRET.fullmatch(value):
        return False
    if _SECRET_NAME.search(words):
        return True
    # JUDGE_KEY is one, but ANSWER_KEY=solution names a column.
    return bool(_ANY_KEY_NAME.search(words)) and not re.fullmatch(r"[A-Za-z_. -]{,19}|[a-z_.]+", value)


def without_secret_shapes(text: str) -> str:
    """Hides well-known tokens, the credentials and signatures of URLs, and keys in headers."""
    for shape in _SHAPES:
        text = shape.sub(rf"\g<1>{HIDDEN}", text)
    return text


def holds_secret(value: Any) -> bool:
    if isinstance(value, dict):
        return holds_secret([*value, *value.values()])
    if isinstance(value, list):
        return any(map(holds_secret, value))
    return isinstance(value, str) and without_secret_shapes(value) != value


def without_secret_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_secret_keys(item) for key, item in value.items() if not is_secret_key(key)}
    return list(map(without_secret_keys, value)) if isinstance(value, list) else value
