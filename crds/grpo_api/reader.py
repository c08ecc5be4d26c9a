"""The frozen language model that answers a question from a retriever's passages."""

from typing import Annotated, ClassVar

from pydantic import Field

from grpo_api.base import ApiModel, EndpointUrl, Json, ObjectName, Rule
from grpo_api.modes import Mode
from grpo_api.pods import ContainerOptions
from grpo_api.training import Dtype, Locator

_INSTRUCTION = (
    "Answer the question from the passages. Reply with the answer alone, in as few words as you can."
)


class ReaderSidecar(ContainerOptions):
    """The reader's vLLM container. It also gets the image, `env`, `envFrom` and `volumeMounts` of the
    pod's main container."""

    gpus: int | None = Field(
        None,
        ge=0,
        le=72,
        description="GPUs that share the model. Defaults to 1 if the trainer has GPUs, else 0.",
    )
    dtype: Dtype | None = Field(None, description="Defaults to the model's on GPUs, and float32 on a CPU.")
    max_model_tokens: int | None = Field(
        None, ge=1, le=2**20, description="Longest prompt with its answer. Defaults to the model's context."
    )
    args: list[Annotated[str, Field(max_length=4096)]] | None = Field(
        None, max_length=64, description="More arguments for `vllm serve`, such as `--revision=v1`."
    )


class Reader(ApiModel):
    """A model behind an OpenAI-compatible chat endpoint. With no `url`, vLLM serves it in each pod that
    asks it."""

    model: Locator = Field(
        examples=["Qwen/Qwen3-4B"], description="Its name at the endpoint; for vLLM, a Hub id or a folder."
    )
    url: EndpointUrl | None = Field(
        None,
        examples=["http://reader.tools:8000/v1"],
        description="The endpoint's address, up to `/chat/completions`, with no credentials.",
    )
    secret_name: ObjectName | None = Field(
        None, description="A Secret whose key `READER_API_KEY` holds the endpoint's key."
    )
    sidecar: ReaderSidecar | None = Field(None, description="Instead of `url`: settings of vLLM's container.")
    system_prompt: str = Field(
        _INSTRUCTION, max_length=65536, description="The system message. An empty text means none."
    )
    chat_template_args: Json | None = Field(
        None, description="Variables of the chat template, such as `enable_thinking`, as vLLM takes them."
    )
    max_completion_tokens: int = Field(32, ge=1, le=2**20, description="Longest answer.")
    temperature: float = Field(0.0, ge=0, le=2, description="Sampling temperature. 0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1, description="Nucleus sampling. 1 is off.")
    max_concurrent: int = Field(20, ge=1, le=512, description="Requests that one process has open at once.")
    timeout_seconds: int = Field(120, ge=1, le=86400, description="Longest wait for one reply.")
    retry_seconds: int = Field(
        1800,
        ge=0,
        le=7 * 86400,
        description="How long a request is tried again while the reader starts or is down. Then the attempt "
        "ends, as after a crash.",
    )

    rules: ClassVar = (
        Rule["Reader"](
            cel="!has(self.url) || !has(self.sidecar)",
            is_broken=lambda reader: bool(reader.url and reader.sidecar),
            message="with url no sidecar is started; remove one of the two",
            field="sidecar",
        ),
        Rule["Reader"](
            cel="has(self.url) || !has(self.secretName)",
            is_broken=lambda reader: bool(reader.secret_name and not reader.url),
            message="secretName is the key for url, and a sidecar needs none; set url, or remove this",
            field="secretName",
        ),
    )
    modes: ClassVar = (
        Mode("topP", "a temperature above 0", "self.temperature > 0.0", lambda reader: reader.temperature),
    )


# What an answer depends on, beside its question and passages.
ANSWERING_FIELDS = ("model", "systemPrompt", "chatTemplateArgs", "maxCompletionTokens", "temperature", "topP")
