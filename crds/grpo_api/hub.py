"""The part of a spec that says where models are read from and published to."""

import re
from typing import ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, ObjectName, Rule
from grpo_api.modes import Mode
from grpo_api.pods import PodOptions

_WORD = "[A-Za-z0-9_]+([-.][A-Za-z0-9_]+)*"
REPO = f"^{_WORD}/{_WORD}$"
_REFUSED_NAME = "[.]git$|[^/]{97}"


class Hub(ApiModel):
    """The Hugging Face Hub."""

    repo: str | None = Field(
        None,
        max_length=128,
        pattern=f"^{_WORD}(/{_WORD})?$",
        examples=["my-org/my-model"],
        description="Publish exports to this repository. With no owner it is the token's user's. It can "
        "be changed once training has started, but not added or removed.",
    )
    revision: str = Field(
        "main",
        max_length=64,
        pattern=f"^{_WORD}$",
        examples=["main", "v05.30"],
        description="The branch of the final model. Each export goes to `<revision>-step-<9 digits>`.",
    )
    secret_name: ObjectName | None = Field(
        None,
        description="A Secret whose key `HF_TOKEN` holds a write token. Only the Jobs that check the "
        "repository and publish get it.",
    )
    private: bool = Field(
        True,
        description="Upload only to a private repository, and create it as one. A public one is refused.",
    )
    publish: Literal["All", "BestAndLast"] = Field(
        "All",
        description="Which exports are published: each as it is saved, or only the best and the last, once "
        "training has ended.",
    )
    overwrite: bool = Field(False, description="Replace revisions that this run did not write.")
    retry_seconds: int = Field(
        86400,
        ge=0,
        le=30 * 86400,
        description="How long after training a failing upload is retried. Then the run fails, and keeps its "
        "exports.",
    )
    read_secret_name: ObjectName | None = Field(
        None, description="A Secret whose key `HF_TOKEN` holds a read token, for gated models and data."
    )
    publisher: PodOptions = Field(
        PodOptions(),
        description="The pods of the Jobs that publish exports or remove them. From `workers` they take only "
        "pull settings, labels, security contexts, tolerations and priority.",
    )

    rules: ClassVar = (
        Rule["Hub"](
            cel="has(self.repo) || !has(self.secretName)",
            is_broken=lambda hub: hub.repo is None and hub.secret_name is not None,
            message="secretName is the write token for publishing; set repo too, or use readSecretName to "
            "read gated models and data",
            field="secretName",
        ),
        Rule["Hub"](
            cel="!has(self.secretName)"
            " || !has(self.readSecretName) || self.secretName != self.readSecretName",
            is_broken=lambda hub: hub.secret_name is not None and hub.secret_name == hub.read_secret_name,
            message="this would give the write token to pods that run your code; "
            "name a Secret with a read token",
            field="readSecretName",
        ),
        Rule["Hub"](
            cel=f"!has(self.repo) || !self.repo.matches('{_REFUSED_NAME}')",
            is_broken=lambda hub: bool(re.search(_REFUSED_NAME, hub.repo or "")),
            message="the Hub takes no name that ends in .git or has more than 96 characters; choose another",
            field="repo",
        ),
    )
    modes: ClassVar = (
        Mode(
            "revision private publish overwrite retrySeconds",
            "hub.repo",
            "has(self.repo)",
            lambda hub: hub.repo,
        ),
    )
