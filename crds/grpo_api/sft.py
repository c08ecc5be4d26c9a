"""The spec of an SFTRun."""

from typing import ClassVar

from pydantic import Field

from grpo_api.base import ApiModel, Json, Rule, ShortText
from grpo_api.benchmarks import PLAYED
from grpo_api.language_spec import LanguageRunSpec, sandbox_mode
from grpo_api.modes import Mode, options
from grpo_api.sft_args import SFTArgs
from grpo_api.training import DataSource, Training


class Examples(DataSource):
    """The text to imitate. With no column named, the first of `messages`, `prompt` with `completion`, and
    `text` that the data has is used."""

    messages_column: ShortText | None = Field(None, description="A column of whole conversations.")
    prompt_column: ShortText | None = Field(None, description="A column of prompts, as text or messages.")
    completion_column: ShortText | None = Field(
        None, description="The column of their answers. Only the answers count in the loss."
    )
    text_column: ShortText | None = Field(None, description="A column of text that gets no chat template.")

    rules: ClassVar = (
        *DataSource.rules,
        Rule["Examples"](
            cel="has(self.promptColumn) == has(self.completionColumn)",
            is_broken=lambda examples: (
                (examples.prompt_column is None) != (examples.completion_column is None)
            ),
            message="promptColumn and completionColumn go together; set both or neither",
        ),
        Rule["Examples"](
            cel="(has(self.messagesColumn) ? 1 : 0) + (has(self.promptColumn) ? 1 : 0)"
            " + (has(self.textColumn) ? 1 : 0) <= 1",
            is_broken=lambda examples: len(examples._named_columns) > 1,
            message="set only one of messagesColumn, promptColumn and textColumn",
        ),
    )

    @property
    def _named_columns(self) -> list[str]:
        """The columns that each select a form of example."""
        return [name for name in (self.messages_column, self.prompt_column, self.text_column) if name]


class Sequences(ApiModel):
    """How examples become sequences."""

    max_tokens: int = Field(1024, ge=2, le=2**20, description="Longest sequence. Longer examples are cut.")
    packing: bool = Field(
        False, description="Fill each sequence with several examples, which do not attend to each other."
    )


class SupervisedTraining(Training):
    """The optimiser, the batch and the length of the run."""

    learning_rate: float = Field(2e-5, ge=0, le=1, description="Peak learning rate.")


class SFTRunSpec(LanguageRunSpec):
    """What to fine-tune, on what, and where."""

    kind: ClassVar = "SFTRun"
    fixed_fields: ClassVar = (*LanguageRunSpec.fixed_fields, "sequences")

    dataset: Examples = Field(description="The text to imitate.")
    training: SupervisedTraining = Field(
        SupervisedTraining(), description="The optimiser, the batch and the length of the run."
    )
    sequences: Sequences = Field(Sequences(), description="How examples become sequences.")
    trainer_args: SFTArgs = Field(SFTArgs(), description="Further options, named as in TRL's SFTConfig.")

    rules: ClassVar = (
        *LanguageRunSpec.rules,
        Rule["SFTRunSpec"](
            cel="self.benchmarks.all(b, !has(b.source))",
            is_broken=lambda spec: any(benchmark.source is not None for benchmark in spec.benchmarks),
            message="only the mixture of a GRPORun has sources; remove source",
            field="benchmarks",
        ),
        Rule["SFTRunSpec"](
            cel="!self.logging.completions",
            is_broken=lambda spec: spec.logging.completions,
            message="an SFTRun generates no completions; remove this",
            field="logging.completions",
        ),
        Rule["SFTRunSpec"](
            cel="self.benchmarks.all(b, b.name != 'workflow'"
            " && (b.name != 'environment' || has(b.environment)))",
            is_broken=lambda spec: any(
                benchmark.name in PLAYED and not benchmark.environment for benchmark in spec.benchmarks
            ),
            message="an SFTRun has no workflow and no environment; "
            "give the benchmark an environment of its own",
            field="benchmarks",
        ),
    )
    modes: ClassVar = (
        *LanguageRunSpec.modes,
        sandbox_mode(),
        Mode(
            options("packing_strategy"),
            "sequences.packing",
            "self.sequences.packing",
            lambda spec: spec.sequences.packing,
        ),
        Mode(
            options("truncation_mode"),
            "sequences.packing set to false",
            "!self.sequences.packing",
            lambda spec: not spec.sequences.packing,
        ),
    )

    @property
    def held_out_defaults(self) -> Json:
        return {
            "max_completion_tokens": self.sequences.max_tokens,
            "prompt_column": self.dataset.prompt_column or "prompt",
        }
