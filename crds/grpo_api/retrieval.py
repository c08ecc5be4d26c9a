"""How a retriever picks passages, and the benchmarks that score its picks."""

from typing import ClassVar, Literal, get_args

from pydantic import Field

from grpo_api.base import ApiModel, PathText, Rule, ShortText
from grpo_api.benchmarks import BenchmarkBase

RetrievalScore = Literal["fact_f1", "fact_em", "answer_f1", "answer_em"]
RETRIEVAL_SCORES: tuple[str, ...] = get_args(RetrievalScore)
ANSWER_SCORES = ("answer_f1", "answer_em")


class Positions(ApiModel):
    """What a passage's vector is told of its place among the question's passages."""

    scheme: Literal["None", "Absolute", "Random", "Relative"] = Field(
        "None",
        description="None: nothing. Absolute: its number. Random: its number, with random gaps. Relative: "
        "its place between the passages chosen so far.",
    )
    span: int | None = Field(
        None,
        ge=1,
        le=2**20,
        description="Random: all places lie below this, so it is also the most passages. Defaults to 2000.",
    )
    interpolation: float | None = Field(
        None, ge=1, le=2**20, description="Random: places are divided by this. Defaults to 1."
    )
    stride: int | None = Field(
        None,
        ge=1,
        le=2**14,
        description="Relative: places from one chosen passage to the next. Defaults to 20.",
    )

    rules: ClassVar = (
        Rule["Positions"](
            cel="self.scheme == 'Random' || !(has(self.span) || has(self.interpolation))",
            is_broken=lambda positions: (
                positions.scheme != "Random" and bool(positions.span or positions.interpolation)
            ),
            message="span and interpolation belong to the scheme Random; remove them, or use that",
            field="scheme",
        ),
        Rule["Positions"](
            cel="self.scheme == 'Relative' || !has(self.stride)",
            is_broken=lambda positions: positions.scheme != "Relative" and positions.stride is not None,
            message="stride belongs to the scheme Relative; remove it, or use that",
            field="stride",
        ),
    )

    @property
    def most_passages(self) -> int | None:
        return (self.span or 2000) if self.scheme == "Random" else None


class Retrieval(ApiModel):
    """How passages are picked. Every export carries these settings."""

    picks: int = Field(2, ge=1, le=64, description="Passages that are picked for a question, one at a time.")
    max_passage_tokens: int = Field(
        220, ge=4, le=2**16, description="Longer candidates are cut. Special tokens count."
    )
    max_piece_tokens: int = Field(
        64, ge=1, le=2**16, description="In a state, the question and each chosen passage are cut to this."
    )
    order: Literal["Picked", "Document"] = Field(
        "Picked", description="The order of the chosen passages in a state, and for the reader."
    )
    positions: Positions = Field(Positions(), description="What a passage's vector is told of its place.")


class RetrievalBenchmark(BenchmarkBase):
    """A test of the starting encoders and of every export, on questions that training never sees."""

    name: RetrievalScore = Field(
        description="F1 or exact match, of the chosen passages against the gold ones, or of the reader's "
        "answer."
    )
    path: PathText | None = Field(None, description="A JSONL, JSON or Parquet file with the questions.")
    split: ShortText | None = Field(
        None, description="Instead of `path`: a split of spec.dataset on the Hub."
    )
    limit: int | None = Field(None, ge=1, le=1_000_000, description="Use only the first so many questions.")
    gpus: int | None = Field(
        None, ge=0, le=1, description="GPUs of each Job, without a reader's. 0 uses the CPU."
    )
    min_value: float | None = Field(
        None,
        ge=-1e6,
        le=1e6,
        description="Picking stops at the first passage whose Q value is not above this.",
    )

    rules: ClassVar = (
        Rule["RetrievalBenchmark"](
            cel="has(self.path) != has(self.split)",
            is_broken=lambda benchmark: (benchmark.path is None) == (benchmark.split is None),
            message="set exactly one of path (a file) and split (of the data set on the Hub)",
        ),
    )

    @property
    def needs_reader(self) -> bool:
        return self.name in ANSWER_SCORES
