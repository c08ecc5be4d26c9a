"""The benchmarks that a run can name, and the score that each gives."""

import re
from datetime import date
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from grpo_api.base import ApiModel, Document, Json, PathText, Rule, ShortText
from grpo_api.baselines import Baseline
from grpo_api.contract import step_folder
from grpo_api.environments import Environment
from grpo_api.gains import VERDICT_DESCRIPTION, Verdict
from grpo_api.modes import Mode
from grpo_api.pods import Resources
from grpo_api.rewards import Reward

BenchmarkName = Literal[
    "math_500", "aime24", "aime25", "gpqa", "lcb", "lcb_v4", "custom", "environment", "workflow"
]
LIVECODEBENCH = ("lcb", "lcb_v4")
PLAYED = ("environment", "workflow")
MAX_BENCHMARKS = 8

Day = Annotated[str, Field(max_length=10, pattern=r"^20[0-9]{2}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])$")]
_RELEASE_RANGE = "^v[1-9]_v[1-9]$"
_GENERATING = "a model that generates, as completionsPath takes its place"


class BenchmarkBase(ApiModel):
    """What the operator reads of a benchmark, whatever kind of model it tests."""

    name: str
    alias: str | None = Field(
        None,
        max_length=32,
        pattern=r"^[a-z0-9][a-z0-9_-]*$",
        examples=["held-out", "lcb_2025"],
        description="Name in the status and on the volume, to tell two uses of one benchmark apart.",
    )
    gpus: int | None = Field(None, ge=0, le=72, description="GPUs of each Job. 0 uses the CPU.")
    resources: Resources | None = Field(
        None, description="CPU and memory of each Job. GPUs are added for you."
    )

    @property
    def label(self) -> str:
        """The name of this benchmark in the status and on the volume. It must be unique in a run."""
        return self.alias or self.name

    @property
    def runs_code(self) -> bool:
        return False

    @property
    def runs_model(self) -> bool:
        return True

    @property
    def needs_reader(self) -> bool:
        return False


class Benchmark(BenchmarkBase):
    """A test of the starting model and of every export."""

    name: BenchmarkName = Field(
        description="Which benchmark. `custom` is a held-out file of your own, `environment` plays puzzles, "
        "and `workflow` plays the run's workflow, or its tools, on held-out rows."
    )
    path: PathText | None = Field(
        None,
        description="A JSONL, JSON, CSV, XLSX or Parquet file of problems, instead of the Hub's data set. "
        "For LiveCodeBench it may also be a folder with the files of its repository.",
    )
    split: ShortText | None = Field(
        None,
        examples=["test", "train[:1024]"],
        description="workflow: instead of `path`, a split of the run's data set on the Hub, or of its task "
        "set.",
    )
    source: str | None = Field(
        None,
        max_length=32,
        description="In a mixture: the source whose environment, workflow, data set, system prompt, prompt "
        "column and token limit stand for the run's.",
    )
    environment: Environment | None = Field(
        None, description="environment: what is played. Default: the run's, on puzzles from seed 0."
    )
    limit: int | None = Field(
        None, ge=1, le=1_000_000, description="Use only the first so many problems. For environment: 128."
    )
    samples: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Completions for each problem. Default: 4 for math_500, 64 for AIME, 8 for gpqa, 16 for "
        "LiveCodeBench; 1 for the rest, and at temperature 0.",
    )
    temperature: float = Field(0.6, ge=0, le=2, description="Sampling temperature. 0 is greedy.")
    top_p: float = Field(0.95, gt=0, le=1, description="Nucleus sampling. 1 is off.")
    top_k: int = Field(0, ge=0, le=2**20, description="Sample among this many tokens. 0 is off.")
    max_completion_tokens: int | None = Field(
        None,
        ge=1,
        le=2**20,
        description="Longest completion, as far as the model's context allows. Default: 32768; for custom, "
        "environment and workflow, rollout.maxCompletionTokens.",
    )
    seed: int = Field(0, ge=0, le=2**31 - 1, description="Seed of sampling.")
    system_prompt: str | None = Field(
        None,
        max_length=65536,
        description="A system message for each prompt that has none. Default: dataset.systemPrompt. An empty "
        "text means none.",
    )
    chat_template_args: Json | None = Field(
        None,
        description="Variables of the chat template, such as `enable_thinking`. Default: "
        "model.chatTemplateArgs.",
    )
    release: str | None = Field(
        None,
        max_length=16,
        pattern=r"^(release_(v[1-9]|latest)|v[1-9](_v[1-9])?)$",
        examples=["release_v6", "v6", "v4_v5", "release_latest"],
        description="lcb: `release_v5` is every problem up to that release, `v5` those that it added, and "
        "`v4_v5` a range. Default: `v4_v5`, or `release_latest` when a date is given.",
    )
    start_date: Day | None = Field(
        None, examples=["2024-08-01"], description="lcb, lcb_v4: the first contest day to include."
    )
    end_date: Day | None = Field(
        None, examples=["2025-01-31"], description="lcb, lcb_v4: the last contest day to include."
    )
    prompt_column: ShortText | None = Field(
        None, description="custom: the column with the prompt. Default: dataset.promptColumn."
    )
    reward: Reward | None = Field(
        None, description="custom: what scores a completion. The score is its value times its weight."
    )
    completions_path: PathText | None = Field(
        None,
        description="Grade the completions in this file (columns `id` and `completion`) and generate none. "
        "`{step}` in the path stands for the step's number. The fields of the prompt and of sampling then "
        "say how they were made: results record them, and are compared only where they agree.",
    )
    gpus: int | None = Field(
        None, ge=0, le=72, description="GPUs of each Job, which then generates with vLLM. 0 uses the CPU."
    )

    _commit: str | None = PrivateAttr(None)

    rules: ClassVar = (
        Rule["Benchmark"](
            cel="self.name != 'custom' || has(self.path)",
            is_broken=lambda benchmark: benchmark.name == "custom" and benchmark.path is None,
            message="a custom benchmark needs path, its file",
            field="path",
        ),
        Rule["Benchmark"](
            cel="self.name != 'custom' || has(self.reward)",
            is_broken=lambda benchmark: benchmark.name == "custom" and benchmark.reward is None,
            message="a custom benchmark needs reward, such as {name: accuracy}",
            field="reward",
        ),
        Rule["Benchmark"](
            cel="!has(self.reward) || self.reward.name != 'end_state'",
            is_broken=lambda benchmark: benchmark.reward is not None and benchmark.reward.name == "end_state",
            message="end_state grades episodes, and a custom benchmark asks for single answers; use the "
            "benchmark workflow",
            field="reward",
        ),
        Rule["Benchmark"](
            cel="self.name == 'custom' || !(has(self.reward) || has(self.promptColumn))",
            is_broken=lambda benchmark: (
                benchmark.name != "custom" and bool(benchmark.reward or benchmark.prompt_column)
            ),
            message="reward and promptColumn belong to a custom benchmark; "
            "remove them, or set name to custom",
            field="name",
        ),
        Rule["Benchmark"](
            cel="self.name == 'lcb' || !has(self.release)",
            is_broken=lambda benchmark: benchmark.name != "lcb" and benchmark.release is not None,
            message="release belongs to the benchmark lcb; remove it, or set name to lcb",
            field="release",
        ),
        Rule["Benchmark"](
            cel=f"!has(self.release) || !self.release.matches('{_RELEASE_RANGE}')"
            " || self.release.substring(0, 2) < self.release.substring(3)",
            is_broken=lambda benchmark: (
                benchmark.release is not None
                and bool(re.match(_RELEASE_RANGE, benchmark.release))
                and benchmark.release[:2] >= benchmark.release[3:]
            ),
            message="a range of releases runs from the earlier to the later, as in v4_v5",
            field="release",
        ),
        Rule["Benchmark"](
            cel=f"self.name in {list(LIVECODEBENCH)} || !(has(self.startDate) || has(self.endDate))",
            is_broken=lambda benchmark: (
                benchmark.name not in LIVECODEBENCH and bool(benchmark.start_date or benchmark.end_date)
            ),
            message="startDate and endDate belong to lcb and lcb_v4; remove them",
            field="name",
        ),
        Rule["Benchmark"](
            cel="!has(self.startDate) || !has(self.endDate) || self.startDate <= self.endDate",
            is_broken=lambda benchmark: bool(
                benchmark.start_date and benchmark.end_date and benchmark.start_date > benchmark.end_date
            ),
            message="endDate must not be before startDate",
            field="endDate",
        ),
        Rule["Benchmark"](
            cel="self.temperature > 0.0 || !has(self.samples) || self.samples == 1",
            is_broken=lambda benchmark: benchmark.temperature == 0 and (benchmark.samples or 1) > 1,
            message="at temperature 0 all samples are the same; remove samples, or raise temperature",
            field="samples",
        ),
        Rule["Benchmark"](
            cel="self.name == 'environment' ? !(has(self.path) || has(self.systemPrompt))"
            " : !has(self.environment)",
            is_broken=lambda benchmark: (
                (benchmark.path, benchmark.system_prompt) != (None, None)
                if benchmark.name == "environment"
                else benchmark.environment is not None
            ),
            message="environment goes with the name environment, which takes no path and has its own "
            "systemPrompt",
            field="environment",
        ),
        Rule["Benchmark"](
            cel="self.name == 'workflow' ? has(self.path) != has(self.split) : !has(self.split)",
            is_broken=lambda benchmark: (
                bool(benchmark.path) == bool(benchmark.split)
                if benchmark.name == "workflow"
                else bool(benchmark.split)
            ),
            message="the benchmark workflow needs one of path and split, and no other takes split",
            field="split",
        ),
        Rule["Benchmark"](
            cel=f"!(self.name in {list(PLAYED)} && has(self.completionsPath))",
            is_broken=lambda benchmark: benchmark.name in PLAYED and benchmark.completions_path is not None,
            message="episodes are played, so they cannot come from a file; remove this",
            field="completionsPath",
        ),
    )
    modes: ClassVar = (
        Mode(
            "topP topK seed",
            "a temperature above 0",
            "self.temperature > 0.0",
            lambda benchmark: benchmark.temperature,
        ),
        Mode(
            "samples seed", _GENERATING, "!has(self.completionsPath)", lambda benchmark: benchmark.runs_model
        ),
        Mode(
            "gpus",
            _GENERATING,
            "!has(self.completionsPath) || self.gpus == 0",
            lambda benchmark: benchmark.runs_model or not benchmark.gpus,
        ),
    )

    @field_validator("start_date", "end_date")
    @classmethod
    def _exists(cls, day: str | None) -> str | None:
        return day and date.fromisoformat(day).isoformat()

    def at_commit(self, commit: str | None) -> Self:
        """The same benchmark, read at this commit on the Hub. The commit is no part of the spec."""
        pinned = self.model_copy()
        pinned._commit = commit
        return pinned

    @property
    def commit(self) -> str | None:
        return self._commit

    @property
    def runs_model(self) -> bool:
        return not self.completions_path

    @property
    def runs_code(self) -> bool:
        """Whether it needs the sandbox."""
        has_sessions = bool(self.environment and self.environment.uses_sessions)
        return self.name in LIVECODEBENCH or has_sessions or bool(self.reward and self.reward.runs_code)


_Tally = Annotated[int, Field(ge=0, le=2**53)]
# So that sums of them stay finite, and their digits fit a status.
_Figure = Annotated[float, Field(ge=-1e100, le=1e100)]


class Caveats(Document):
    """What a reader of a score must know. Each is absent where there are none."""

    unjudged_problems: _Tally | None = Field(
        None, description="Problems that are left out, through no fault of the model."
    )
    errored_answers: _Tally | None = Field(
        None,
        description="Answers that count as wrong since a reward, workflow or environment failed on them.",
    )
    problems_in_training: _Tally | None = Field(None, description="Problems that the run also trains on.")
    baselines: list[Baseline] | None = Field(
        None, max_length=2, description="For a retriever: how it compares with plain similarity."
    )

    @property
    def comparisons(self) -> list[str]:
        return [each.text for each in self.baselines or ()]

    def coverage(self, problems: int | None) -> str:
        """Says what a score rests on, as in `500 problems, 12 in training`.

        A status of the first release has no number of problems.
        """
        counts = {
            "problem" if problems == 1 else "problems": problems,
            "more unjudged": self.unjudged_problems,
            "in training": self.problems_in_training,
            "answer errored" if self.errored_answers == 1 else "answers errored": self.errored_answers,
        }
        return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)


class Score(Caveats):
    """How one model did on one benchmark."""

    score: _Figure = Field(description="Mean over problems of the mean over samples: pass@1, or mean reward.")
    stderr: float = Field(ge=0, le=1e100, description="Standard error of the score, over problems.")
    # `problems` on the wire only: in Python that name is the method that every ApiModel has.
    problem_count: int = Field(
        alias="problems", ge=1, le=2**31 - 1, description="Distinct problems that the score covers."
    )
    gain: _Figure | None = Field(None, description="Mean difference from step 0, on the same problems.")
    gain_low: _Figure | None = Field(None, description="Lower end of the gain's 95% interval.")
    gain_high: _Figure | None = Field(None, description="Upper end of that interval.")
    verdict: Verdict | None = Field(None, description=VERDICT_DESCRIPTION)


def results_path(label: str, step: int) -> str:
    """The results of one benchmark at one step, below the run's folder."""
    return f"benchmarks/{label}/{step_folder(step)}"
