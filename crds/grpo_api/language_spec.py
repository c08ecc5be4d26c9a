"""What the specs of the runs that train a language model share."""

from typing import ClassVar

from pydantic import Field

from grpo_api.base import Json, Rule, Rules
from grpo_api.benchmarks import LIVECODEBENCH, MAX_BENCHMARKS, Benchmark
from grpo_api.context_rules import CONTEXT_RULES
from grpo_api.environments import needs_sessions
from grpo_api.modes import Mode, options, switched_on
from grpo_api.rewards import CODE_REWARDS
from grpo_api.run_spec import RunSpec
from grpo_api.sandbox import Sandbox
from grpo_api.sft_args import SFTArgs
from grpo_api.sharding import FSDP_RULES
from grpo_api.trainer_args import TrainerArgs
from grpo_api.training import DataSource, Model, Training


def sandbox_mode(*trains_on_code: str) -> Mode:
    """The mode in which a run reads `sandbox`. Each argument is CEL for a way that training runs code."""
    tests_code = (
        f"self.benchmarks.exists(b, b.name in {list(LIVECODEBENCH)}"
        f" || (has(b.reward) && b.reward.name in {list(CODE_REWARDS)}) || {needs_sessions('b')})"
    )
    return Mode(
        "sandbox",
        "a reward, a tool or a benchmark that runs code",
        " || ".join((*trains_on_code, tests_code, "has(self.sandbox.sessions)", "has(self.sandbox.pods)")),
        lambda spec: spec.runs_code or any(benchmark.runs_code for benchmark in spec.benchmarks),
    )


class LanguageRunSpec(RunSpec):
    fixed_fields: ClassVar[tuple[str, ...]] = (*RunSpec.fixed_fields, "trainerArgs")

    model: Model = Field(description="The model that training starts from.")
    dataset: DataSource | None
    training: Training = Field(Training(), description="The optimiser, the batch and the length of the run.")
    benchmarks: list[Benchmark] = Field(
        [], max_length=MAX_BENCHMARKS, description="Tests of the starting model and of every export."
    )
    sandbox: Sandbox = Field(Sandbox(), description="The router that runs programs and holds sessions.")
    trainer_args: TrainerArgs | SFTArgs

    rules: ClassVar[Rules] = (
        *RunSpec.rules,
        *FSDP_RULES,
        Rule["LanguageRunSpec"](
            cel="self.workers.gpus > 0 || !has(self.model.attention)"
            " || self.model.attention != 'flash_attention_2'",
            is_broken=lambda spec: spec.workers.gpus == 0 and spec.model.attention == "flash_attention_2",
            message="flash_attention_2 needs a GPU; use sdpa, or set workers.gpus",
            field="model.attention",
        ),
        Rule["LanguageRunSpec"](
            cel="self.workers.gpus > 0 || !has(self.model.dtype) || self.model.dtype != 'float16'",
            is_broken=lambda spec: spec.workers.gpus == 0 and spec.model.dtype == "float16",
            message="float16 needs a GPU; use float32, or set workers.gpus",
            field="model.dtype",
        ),
        Rule["LanguageRunSpec"](
            cel="self.workers.gpus > 0 || !has(self.trainerArgs.use_liger_kernel)"
            " || !self.trainerArgs.use_liger_kernel",
            is_broken=lambda spec: spec.workers.gpus == 0 and bool(spec.trainer_args.use_liger_kernel),
            message="Liger's kernels need a GPU; remove this, or set workers.gpus",
            field="trainerArgs.use_liger_kernel",
        ),
        *CONTEXT_RULES,
    )
    modes: ClassVar[tuple[Mode, ...]] = (
        *RunSpec.modes,
        Mode(
            options("ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph"),
            "training.sharding DDP",
            "self.training.sharding == 'DDP'",
            lambda spec: spec.training.sharding == "DDP",
        ),
        Mode(
            options("gradient_checkpointing_kwargs"),
            "training.gradientCheckpointing",
            "self.training.gradientCheckpointing",
            lambda spec: spec.training.gradient_checkpointing,
        ),
        switched_on("use_liger_kernel", "liger_kernel_config"),
    )

    @property
    def uses_sessions(self) -> bool:
        """Whether episodes open sandbox sessions. Without `sandbox.sessions`, its defaults then apply."""
        return self.sandbox.sessions is not None or self.sandbox.pods is not None

    @property
    def held_out_defaults(self) -> Json:
        """What a `custom` benchmark takes from training, by the name of the benchmark's attribute."""
        return {}
