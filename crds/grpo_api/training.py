"""The parts of a spec that say what is learned: model, data, algorithm and optimiser."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr

from grpo_api.base import ApiModel, Json, ObjectName, PathText, Rule, Rules, ShortText
from grpo_api.modes import Mode

Dtype = Literal["bfloat16", "float16", "float32"]
Loss = Literal["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
Scheduler = Literal[
    "constant",
    "constant_with_warmup",
    "cosine",
    "cosine_warmup_with_min_lr",
    "cosine_with_min_lr",
    "cosine_with_restarts",
    "inverse_sqrt",
    "linear",
    "polynomial",
    "warmup_stable_decay",
]
# No leading dash: these become arguments of vLLM.
Locator = Annotated[str, Field(max_length=1024, pattern=r"^[^-\s]")]


class RunExport(ApiModel):
    name: ObjectName = Field(description="That run's name.")
    kind: str
    export: Literal["Final", "Best"] = Field(
        "Final", description="The export of its last step, or the one with its highest score."
    )


class FromRun(RunExport):
    """An export of another run in the same namespace. This run waits until that one has succeeded."""

    kind: Literal["SFTRun", "GRPORun"] = Field("SFTRun", description="Its kind.")


class ModelSource(ApiModel):
    """Where a model comes from, whatever it does."""

    name: Locator | None = Field(
        None,
        examples=["Qwen/Qwen2.5-7B-Instruct"],
        description="A Hub id, or a folder that the pods can read.",
    )
    from_run: RunExport | None = None
    revision: Locator = Field("main", description="Branch, tag or commit on the Hub.")
    dtype: Dtype | None = Field(
        None,
        description="Precision of the computation and the exports. Defaults to bfloat16 on GPUs and float32 "
        "on a CPU. On GPUs the optimiser always updates float32 weights.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")

    _folder: str | None = PrivateAttr(None)

    rules: ClassVar = (
        Rule["ModelSource"](
            cel="has(self.name) != has(self.fromRun)",
            is_broken=lambda model: (model.name is None) == (model.from_run is None),
            message="set exactly one of name (a Hub id or a folder) and fromRun (another run's export)",
        ),
    )
    modes: ClassVar = (Mode("revision", "a Hub id in name", "has(self.name)", lambda model: model.name),)

    def found_in(self, folder: str) -> Self:
        """The same model, read from this folder. The folder is no part of the spec, as it differs by pod."""
        located = self.model_copy()
        located._folder = folder
        return located

    @property
    def location(self) -> str:
        """What to load: a folder or a Hub id."""
        return self._folder or self.label

    @property
    def label(self) -> str:
        source = self.from_run
        return f"{source.kind} {source.name} ({source.export.lower()} export)" if source else self.name or ""


class Model(ModelSource):
    """The model that training starts from."""

    from_run: FromRun | None = Field(None, description="Instead of `name`: an export of another run.")
    attention: Literal["flash_attention_2", "sdpa", "eager"] | None = Field(
        None, description="Defaults to flash_attention_2 where it is installed and can run, otherwise sdpa."
    )
    chat_template: str | None = Field(
        None, min_length=1, max_length=65536, description="A Jinja chat template that replaces the model's."
    )
    chat_template_args: Json | None = Field(
        None, description="Variables of the chat template, such as `enable_thinking`."
    )


class RowSource(ApiModel):
    """Where rows come from."""

    name: ShortText | None = Field(None, description="A data set on the Hub.")
    config: ShortText | None = Field(None, description="Its configuration (subset).")
    split: ShortText | None = Field(None, description="Its split, or a slice of one. Defaults to `train`.")
    revision: ShortText | None = Field(None, description="Its branch, tag or commit.")
    path: PathText | None = Field(
        None,
        description="Instead of `name`: a JSONL, JSON, CSV, XLSX or Parquet file, or a folder of Harbor "
        "tasks.",
    )

    rules: ClassVar[Rules] = (
        Rule["RowSource"](
            cel="has(self.name) != has(self.path)",
            is_broken=lambda source: (source.name is None) == (source.path is None),
            message="set exactly one of name (a Hub id) and path (a file)",
        ),
        Rule["RowSource"](
            cel="!has(self.path) || !(has(self.config) || has(self.split) || has(self.revision))",
            is_broken=lambda source: (
                source.path is not None and bool(source.config or source.split or source.revision)
            ),
            message="config, split and revision belong to a Hub data set; remove them or use name",
            field="path",
        ),
    )


class DataSource(RowSource):
    """Rows for a language model."""

    system_prompt: str | None = Field(
        None, max_length=65536, description="A system message for each prompt that has none of its own."
    )


class Dataset(DataSource):
    """The prompts, and the columns that rewards read."""

    prompt_column: ShortText = Field(
        "prompt", description="The column with the prompt, as text or as a list of chat messages."
    )
    max_prompt_tokens: int = Field(
        1024, ge=1, le=2**20, description="Longer prompts, template included, are dropped and counted."
    )


class PromptMemory(ApiModel):
    """Seldom samples the prompts that are always or never solved. The memory is part of each checkpoint."""

    groups: int = Field(
        2,
        ge=1,
        le=100,
        description="A prompt is set aside once this many of its groups in a row taught nothing.",
    )
    chance: float = Field(
        0.1,
        ge=0.01,
        lt=1,
        description="How often a prompt that is set aside is still sampled when its turn comes. One group "
        "that teaches brings it back.",
    )


class DynamicSampling(ApiModel):
    """Replaces groups whose rewards are all equal, which teach nothing, with groups of other prompts."""

    max_rounds: int = Field(3, ge=1, le=32, description="Further batches that one step may generate.")
    needs: Literal["UnequalRewards", "MixedSuccess"] = Field(
        "UnequalRewards",
        description="What keeps a group. MixedSuccess, for episodes, is rejection sampling: some must have "
        "succeeded and some not.",
    )
    memory: PromptMemory | None = Field(None, description="Remember each prompt's recent results.")


class Algorithm(ApiModel):
    """GRPO and its variants, as TRL defines them."""

    generations: int = Field(8, le=1024, description="Completions for each prompt; at least 2.")
    iterations: int = Field(1, ge=1, le=64, description="Optimiser passes over each batch of completions.")
    loss: Loss = Field("dapo", description="TRL's loss type.")
    beta: float = Field(0.0, ge=0, le=100, description="Weight of the KL term. 0 loads no reference model.")
    kl: Literal["low_var_kl", "kl", "abs", "mse"] | None = Field(
        None, description="One of verl's estimators for the KL term, in place of TRL's."
    )
    epsilon: float = Field(0.2, gt=0, le=100, description="Clipping range of the probability ratio.")
    epsilon_high: float | None = Field(None, gt=0, le=100, description="Upper clipping range, if it differs.")
    scale_rewards: Literal["group", "batch", "none"] = Field(
        "group", description="Whose standard deviation divides the advantages."
    )
    mask_truncated: bool = Field(
        False, description="Leave completions that hit the token limit out of the loss."
    )
    dynamic_sampling: DynamicSampling | None = Field(
        None, description="Replace groups whose rewards are all equal."
    )

    rules: ClassVar = (
        Rule["Algorithm"](
            cel="self.generations >= 2",
            is_broken=lambda algorithm: algorithm.generations < 2,
            message="must be at least 2, because GRPO compares the completions of a prompt; 8 or 16 is usual",
            field="generations",
        ),
        Rule["Algorithm"](
            cel="!has(self.kl) || self.beta > 0.0",
            is_broken=lambda algorithm: algorithm.kl is not None and not algorithm.beta,
            message="there is no KL term; set beta, or remove this",
            field="kl",
        ),
    )


class Update(ApiModel):
    """How the gradient is computed. These settings change its speed and memory, and not its value."""

    packed: bool = Field(
        True,
        description="Leave out padding, repeated prompts and completions with no advantage, and share the "
        "rest evenly among the ranks. False computes TRL's own micro-batches.",
    )
    max_tokens: int | None = Field(
        None,
        ge=1,
        le=2**24,
        description="Tokens that one rank holds of a packed micro-batch; a longer sequence gets one to "
        "itself. Defaults to 16384 on GPUs and 1024 on a CPU, or to what perDeviceBatchSize longest "
        "sequences hold if that is less.",
    )


class Lora(ApiModel):
    """Low-rank adapters."""

    rank: int = Field(16, ge=1, le=1024, description="Rank of each adapter.")
    alpha: float | None = Field(None, gt=0, le=65536, description="Scale. Defaults to twice the rank.")
    dropout: float = Field(0.0, ge=0, lt=1, description="Dropout on the adapters' input.")
    target_modules: list[ShortText] | None = Field(
        None, min_length=1, max_length=64, description="Modules to adapt. Defaults to every linear layer."
    )


class Steps(ApiModel):
    """What the `training` of every kind of run has."""

    learning_rate: float
    per_device_batch_size: int
    gradient_accumulation_steps: int
    max_steps: int | None


class Training(Steps):
    """The optimiser, the batch and the length of the run."""

    learning_rate: float = Field(1e-6, ge=0, le=1, description="Peak learning rate.")
    scheduler: Scheduler = Field("linear", description="Schedule of the learning rate.")
    scheduler_args: Json | None = Field(None, description="Arguments of the schedule, such as `min_lr_rate`.")
    warmup_ratio: float = Field(0.0, ge=0, lt=1, description="Share of all steps spent warming up.")
    warmup_steps: int | None = Field(None, ge=1, le=10**9 - 1, description="Instead of `warmupRatio`: steps.")
    weight_decay: float = Field(0.0, ge=0, le=1, description="AdamW's weight decay.")
    max_grad_norm: float = Field(
        1.0, ge=0, le=1e6, description="Gradients are clipped to this norm. 0 is off."
    )
    per_device_batch_size: int = Field(8, ge=1, le=4096, description="Sequences in a micro-batch.")
    gradient_accumulation_steps: int = Field(1, ge=1, le=4096, description="Micro-batches in one step.")
    epochs: float | None = Field(None, gt=0, le=10000, description="Passes over the data. Defaults to 1.")
    max_steps: int | None = Field(None, ge=1, le=10**9 - 1, description="Instead of `epochs`: steps to take.")
    sharding: Literal["DDP", "ZeRO2", "ZeRO3", "FSDP2"] = Field(
        "DDP", description="How ranks share the model's state."
    )
    offload: Literal["None", "Optimizer", "OptimizerAndParameters"] = Field(
        "None", description="What ZeRO or FSDP2 keeps in CPU memory."
    )
    nodes_per_replica: int | None = Field(
        None,
        ge=1,
        le=512,
        description="For FSDP2: the nodes over which one copy of the model is sharded. Only gradients cross "
        "between copies, once a step. It must divide workers.nodes, and defaults to all of them.",
    )
    context_parallel: int = Field(
        1,
        ge=1,
        le=256,
        description="Ranks that share each micro-batch, each with a part of its tokens. The batch stays the "
        "same. It must divide the ranks and the model's attention heads.",
    )
    gradient_checkpointing: bool = Field(True, description="Recompute activations to save memory.")
    lora: Lora | None = Field(None, description="Train adapters instead of the full weights.")
    seed: int = Field(42, ge=0, le=2**31 - 1, description="Seed of the data order and of sampling.")

    rules: ClassVar = (
        Rule["Training"](
            cel="!(has(self.epochs) && has(self.maxSteps))",
            is_broken=lambda training: training.epochs is not None and training.max_steps is not None,
            message="set epochs or maxSteps, not both",
            field="maxSteps",
        ),
        Rule["Training"](
            cel="!has(self.warmupSteps) || self.warmupRatio == 0.0",
            is_broken=lambda training: training.warmup_steps is not None and training.warmup_ratio != 0,
            message="set warmupRatio or warmupSteps, not both",
            field="warmupSteps",
        ),
        Rule["Training"](
            cel="self.offload != 'Optimizer' || self.sharding in ['ZeRO2', 'ZeRO3']",
            is_broken=lambda training: training.offload == "Optimizer" and not training.uses_deepspeed,
            message="offloading the optimiser alone needs sharding ZeRO2 or ZeRO3; FSDP2 takes "
            "OptimizerAndParameters",
            field="offload",
        ),
        Rule["Training"](
            cel="self.offload != 'OptimizerAndParameters' || self.sharding in ['ZeRO3', 'FSDP2']",
            is_broken=lambda training: (
                training.offload == "OptimizerAndParameters" and not training.shards_weights
            ),
            message="offloading parameters needs sharding ZeRO3 or FSDP2",
            field="offload",
        ),
    )
    modes: ClassVar = (
        Mode(
            "nodesPerReplica",
            "sharding FSDP2",
            "self.sharding == 'FSDP2'",
            lambda training: training.sharding == "FSDP2",
        ),
    )

    @property
    def uses_deepspeed(self) -> bool:
        return self.sharding in ("ZeRO2", "ZeRO3")

    @property
    def shards_weights(self) -> bool:
        """Whether a rank holds only a part of the weights, so that every pass needs all ranks."""
        return self.sharding in ("ZeRO3", "FSDP2")

    def replicas_on(self, nodes: int) -> int:
        """The copies of a sharded model that this many nodes hold."""
        return nodes // (self.nodes_per_replica or nodes)
