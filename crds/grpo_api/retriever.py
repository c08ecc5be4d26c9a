"""The spec of a RetrieverRun."""

from typing import ClassVar, Literal

from pydantic import Field

from grpo_api.base import ApiModel, Rule
from grpo_api.benchmarks import MAX_BENCHMARKS
from grpo_api.reader import ANSWERING_FIELDS, Reader
from grpo_api.retrieval import ANSWER_SCORES, Retrieval, RetrievalBenchmark
from grpo_api.run_spec import RunSpec
from grpo_api.training import ModelSource, RowSource, RunExport, Steps

Pooling = Literal["Mean", "First", "Last"]
Scoring = Literal["Cosine", "DotProduct"]
_ASKS_READER = (
    f"(self.feedback.source == 'Reader' || self.benchmarks.exists(b, b.name in {list(ANSWER_SCORES)}))"
)


class FromRetrieverRun(RunExport):
    """An export of another run in the same namespace. This run waits until that one has succeeded."""

    kind: Literal["RetrieverRun"] = Field("RetrieverRun", description="Its kind.")


class EncoderModel(ModelSource):
    """The text encoder that both of a retriever's encoders start from, or a retriever's export."""

    from_run: FromRetrieverRun | None = Field(
        None, description="Instead of `name`: an export of another run."
    )
    dtype: Literal["bfloat16", "float32"] | None = Field(
        None,
        description="Precision of the computation. Defaults to bfloat16 on GPUs and float32 on a CPU. "
        "Weights and exports are always float32.",
    )
    layers: int | None = Field(None, ge=1, le=1024, description="Keep only the first so many layers.")
    scoring: Scoring = Field(
        "Cosine",
        description="Cosine starts as plain similarity. DotProduct is Q-RAG's method as published, with mean "
        "pooling, no prefixes and no ranking loss. An export or a checkpoint keeps its own.",
    )
    pooling: Pooling | None = Field(
        None,
        description="The tokens that make a text's vector. Defaults to what the model's files of Sentence "
        "Transformers say, or else Mean. An export keeps its own, and its prefixes too.",
    )
    query_prefix: str | None = Field(
        None,
        max_length=1024,
        description="Put before each question. Defaults to the prompt in those files, or `query: ` for E5.",
    )
    passage_prefix: str | None = Field(
        None,
        max_length=1024,
        description="Put before each passage. Defaults to the prompt in those files, or `passage: ` for E5.",
    )


class Feedback(ApiModel):
    """What a pick earns."""

    source: Literal["Gold", "Reader"] = Field(
        "Gold",
        description="Gold pays once, when every gold passage has been chosen. Reader pays after each pick "
        "from which spec.reader answers rightly.",
    )
    scale: float = Field(1.0, gt=0, le=1e6, description="The full payment.")
    penalize_extra_picks: bool = Field(
        False, description="Gold: pay one half, and the other by the share of gold among the chosen."
    )
    stop_when_paid: bool = Field(True, description="End the episode at the first payment.")


class QLearning(ApiModel):
    """Soft Q-learning with lambda returns, on-policy and with no replay buffer (PQN)."""

    discount: float = Field(0.99, ge=0, le=1, description="Discount of later rewards.")
    lambda_: float = Field(
        0.5, alias="lambda", ge=0, le=1, description="Weight of the later return, against the soft value."
    )
    alpha: float = Field(
        0.05,
        ge=1e-9,
        le=100,
        description="Temperature of picking and of the soft value. It follows the learning rate's schedule.",
    )
    tau: float = Field(0.02, gt=0, le=1, description="How far the target encoders follow, at each step.")
    top_k: int = Field(
        5, ge=1, le=10000, description="Picking and the soft value look at the best so many passages."
    )
    ranking_weight: float = Field(
        1.0,
        ge=0,
        le=1000,
        description="Weight of the ranking loss, which lifts the gold passages over the best `topK` others. "
        "With a reader, those of a paid episode count as gold. It applies only to Cosine scoring.",
    )
    random_transitions: int = Field(
        400,
        ge=0,
        le=10**9,
        description="Picks are uniformly random for the first so many, rounded up to whole steps.",
    )
    streams: int = Field(
        1,
        ge=1,
        le=4096,
        description="Series of episodes that share each micro-batch equally. They do not affect speed.",
    )


class EncoderTraining(Steps):
    """AdamW, the batch and the length of the run."""

    learning_rate: float = Field(1.5e-5, gt=0, le=1, description="Peak learning rate.")
    warmup_steps: int = Field(0, ge=0, le=10**9 - 1, description="Steps in which the rate rises from 0.")
    final_ratio: float = Field(
        0.1, ge=0, le=1, description="Share of the peak that the rate then falls to, along a quarter cosine."
    )
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="Decay of AdamW's mean.")
    adam_beta2: float = Field(0.98, ge=0, lt=1, description="Decay of its mean square.")
    adam_epsilon: float = Field(1e-6, gt=0, le=1, description="Added to its denominator.")
    weight_decay: float = Field(5e-4, ge=0, le=1, description="Its weight decay.")
    max_grad_norm: float = Field(
        2.0, ge=0, le=1e6, description="Gradients are clipped to this norm. 0 is off."
    )
    per_device_batch_size: int = Field(12, ge=1, le=4096, description="Transitions (picks) in a micro-batch.")
    gradient_accumulation_steps: int = Field(8, ge=1, le=4096, description="Micro-batches in one step.")
    max_steps: int = Field(1000, ge=1, le=10**9 - 1, description="Steps to take.")
    dropout: bool = Field(True, description="Use the model's dropout in the update. Nothing else ever does.")
    freeze_passage_encoder: bool = Field(
        False,
        description="Train only the state encoder. Steps are faster, and passages keep their vectors.",
    )
    seed: int = Field(42, ge=0, le=2**31 - 1, description="Seed of the questions, the picks and dropout.")


class RetrieverRunSpec(RunSpec):
    """Which encoders to train, on what questions, and where."""

    kind: ClassVar = "RetrieverRun"
    fixed_fields: ClassVar = (
        *RunSpec.fixed_fields,
        "retrieval",
        "feedback",
        "algorithm",
        *(f"reader.{field}" for field in ANSWERING_FIELDS),
    )

    model: EncoderModel = Field(description="The text encoder that training starts from.")
    dataset: RowSource = Field(description="Questions with their passages, as in HotpotQA or in plain form.")
    training: EncoderTraining = Field(
        EncoderTraining(), description="AdamW, the batch and the length of the run."
    )
    benchmarks: list[RetrievalBenchmark] = Field(
        [], max_length=MAX_BENCHMARKS, description="Tests of the starting encoders and of every export."
    )
    retrieval: Retrieval = Field(Retrieval(), description="How passages are picked.")
    feedback: Feedback = Field(Feedback(), description="What a pick earns.")
    algorithm: QLearning = Field(QLearning(), description="Soft Q-learning with lambda returns.")
    reader: Reader | None = Field(None, description="The model that answers, for feedback or benchmarks.")

    rules: ClassVar = (
        *RunSpec.rules,
        Rule["RetrieverRunSpec"](
            cel=f"has(self.reader) || !{_ASKS_READER}",
            is_broken=lambda spec: spec._asks_reader and spec.reader is None,
            message="feedback from a reader, answer_em and answer_f1 need one; "
            "add it, as in {model: Qwen/Qwen3-4B}",
            field="reader",
        ),
        Rule["RetrieverRunSpec"](
            cel=f"!has(self.reader) || {_ASKS_READER}",
            is_broken=lambda spec: not spec._asks_reader and spec.reader is not None,
            message="nothing asks the reader; "
            "set feedback.source to Reader, benchmark answer_em, or remove it",
            field="reader",
        ),
        Rule["RetrieverRunSpec"](
            cel="self.feedback.source == 'Gold' || !self.feedback.penalizeExtraPicks",
            is_broken=lambda spec: spec.trains_with_reader and spec.feedback.penalize_extra_picks,
            message="only feedback from gold passages knows which picks are extra; remove this",
            field="feedback.penalizeExtraPicks",
        ),
        Rule["RetrieverRunSpec"](
            cel="self.training.perDeviceBatchSize % self.algorithm.streams == 0",
            is_broken=lambda spec: spec.training.per_device_batch_size % spec.algorithm.streams != 0,
            message="must divide training.perDeviceBatchSize; 1 always does",
            field="algorithm.streams",
        ),
        Rule["RetrieverRunSpec"](
            cel="has(self.dataset.name) || self.benchmarks.all(b, !has(b.split))",
            is_broken=lambda spec: spec.dataset.name is None and any(each.split for each in spec.benchmarks),
            message="split needs a data set on the Hub; give the benchmark a path, or set dataset.name",
            field="benchmarks",
        ),
        Rule["RetrieverRunSpec"](
            cel="!has(self.evaluation.gpus) || self.evaluation.gpus <= 1",
            is_broken=lambda spec: (spec.evaluation.gpus or 0) > 1,
            message="a retriever's benchmark uses one GPU at most; set 1, and raise evaluation.maxConcurrent",
            field="evaluation.gpus",
        ),
        Rule["RetrieverRunSpec"](
            cel="!self.logging.completions",
            is_broken=lambda spec: spec.logging.completions,
            message="a RetrieverRun generates no completions; remove this",
            field="logging.completions",
        ),
    )

    @property
    def _asks_reader(self) -> bool:
        return self.trains_with_reader or any(each.needs_reader for each in self.benchmarks)

    @property
    def trains_with_reader(self) -> bool:
        return self.feedback.source == "Reader"

    @property
    def serves_reader(self) -> bool:
        """Whether each pod that asks the reader has it as a sidecar."""
        return self.reader is not None and self.reader.url is None

    @property
    def reader_gpus(self) -> int:
        if self.reader is None or not self.serves_reader:
            return 0
        requested = self.reader.sidecar.gpus if self.reader.sidecar else None
        return min(self.workers.gpus, 1) if requested is None else requested

    @property
    def has_sidecar(self) -> bool:
        return self.trains_with_reader and self.serves_reader

    @property
    def sidecar_gpus(self) -> int:
        return self.reader_gpus if self.has_sidecar else 0
