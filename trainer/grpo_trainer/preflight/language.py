"""The checks of a GRPORun or an SFTRun, each as far as what it depends on could be read."""

from functools import partial
from pathlib import Path
from typing import Any

from grpo_api.benchmarks import LIVECODEBENCH, PLAYED, Benchmark
from grpo_api.language_spec import LanguageRunSpec
from grpo_api.preflight import Check
from grpo_api.sft import SFTRunSpec
from grpo_api.sources import sources_of
from grpo_api.spec import GRPORunSpec
from grpo_trainer.benchmarks.contamination import comparison_of
from grpo_trainer.benchmarks.protocols import with_defaults
from grpo_trainer.data.examples import ExampleReader, columns_of, example_columns
from grpo_trainer.data.prompts import (
    Prompts,
    keep_prompts,
    measure_prompts,
    read_prompt,
    reads_prompts,
    wanted_columns,
)
from grpo_trainer.data.reward_columns import required_columns
from grpo_trainer.data.rows import Row, Rows, load_rows, require_rows
from grpo_trainer.data.template import Template
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.preflight import data, disk, episodes, model, sft_data, steps, template
from grpo_trainer.preflight.answers import Questions
from grpo_trainer.preflight.benchmarks import check_benchmark, check_held_out
from grpo_trainer.preflight.data import Lengths, Workload
from grpo_trainer.preflight.judge import check_benchmark_judge
from grpo_trainer.preflight.memo import Memo
from grpo_trainer.preflight.memory import check_memory
from grpo_trainer.preflight.other_inputs import check_resume
from grpo_trainer.preflight.packing import check_packing
from grpo_trainer.preflight.parallelism import check_parallelism, served_bytes
from grpo_trainer.preflight.probes import Posed
from grpo_trainer.preflight.rewards import check_rewards
from grpo_trainer.preflight.shape import Shape
from grpo_trainer.preflight.surroundings import Surroundings
from grpo_trainer.preflight.uploads import check_uploads
from grpo_trainer.preflight.verdicts import noting, reworded
from grpo_trainer.rewards.grader import GradingContext
from grpo_trainer.storage import model_files

_TEMPLATE_ROWS = 50
_SOURCE = {"name", "config", "split", "revision", "path"}


def check_language(spec: LanguageRunSpec, surroundings: Surroundings, memo: Memo) -> list[Check]:
    return _Inspection(spec, surroundings, memo).run()


def model_bytes(spec: GRPORunSpec, surroundings: Surroundings, memo: Memo) -> int | None:
    """The size of the weights that vLLM gets, if it is known. With the checks' `memo` it reads nothing."""
    inspection = _Inspection(spec, surroundings, memo)
    inspection._read_model()
    shape = inspection._architecture and inspection._architecture.shape
    return served_bytes(spec, shape) if shape else None


class _Inspection:
    def __init__(self, spec: LanguageRunSpec, surroundings: Surroundings, memo: Memo) -> None:
        self._spec, self._surroundings, self._memo, self._once = spec, surroundings, memo, memo.of
        source = spec.model
        self._model_key = [source.location, source.revision, source.trust_remote_code]
        self._text_key = [
            self._model_key,
            source.chat_template,
            source.chat_template_args,
            spec.dataset.model_dump(exclude={"max_prompt_tokens"}) if spec.dataset else None,
        ]
        self._found: list[Check] = []
        self._folder: Path | None = None
        self._tokenizer: Any = None
        self._architecture: model.Architecture | None = None
        self._download_bytes = 0
        self._rows: dict[str, Rows] = {}
        """Those that could be read, by the name of their source."""
        self._workload: Workload | None = None

    def run(self) -> list[Check]:
        spec, found = self._spec, self._found
        if self._surroundings.has_model:
            self._read_model()
        if isinstance(spec, GRPORunSpec) and spec.mixture:
            self._check_mixture(spec)
        else:
            self._check_tasks()
        workload, total = self._workload, spec.training.max_steps
        if workload and workload.items:
            total = steps.total_steps(spec, workload.items)
            found += steps.check_steps(spec, workload.items, is_exact=workload.is_exact)
        if self._architecture:
            self._check_model(self._architecture, total)
        self._check_other_inputs(total)
        return found

    def _check_tasks(self) -> None:
        """Checks all that belongs to one source."""
        spec = self._spec
        if dataset := spec.dataset:
            with noting("data", self._found):
                wanted, source = _wanted_columns(spec), dataset.model_dump(include=_SOURCE)
                rows = self._once(lambda: load_rows(dataset, wanted), "rows", source, wanted)
                require_rows(rows, dataset)
                self._rows[""] = rows
        if isinstance(spec, GRPORunSpec):
            self._check_prompts(spec)
            self._check_episodes(spec)
        elif isinstance(spec, SFTRunSpec):
            self._check_examples(spec)

    def _check_mixture(self, spec: GRPORunSpec) -> None:
        workloads = {}
        for source in sources_of(spec):
            alone = _Inspection(source.spec, self._surroundings, self._memo)
            alone._folder, alone._tokenizer = self._folder, self._tokenizer
            alone._check_tasks()
            self._found += [reworded(check, source.named_in(check.message)) for check in alone._found]
            if alone._rows:
                self._rows[source.name] = alone._rows[""]
            if alone._workload:
                workloads[source.name] = alone._workload
        if len(workloads) == len(spec.mixture or ()):
            # An epoch has as many prompts as all the data sets together.
            finite = [source.name for source in sources_of(spec) if not source.spec.environment]
            prompts = sum(workloads[name].items for name in finite)
            longest = max(workload.longest for workload in workloads.values())
            self._workload = Workload(prompts or spec.batches * spec.episodes.groups, longest)

    def _read_model(self) -> None:
        source, key, found = self._spec.model, self._model_key, self._found
        with noting("model", found):
            self._folder = self._once(lambda: model_files.fetch_description(source), "folder", key)
        if (folder := self._folder) is None:
            return
        with noting("model", found):
            self._download_bytes = self._once(lambda: model.bytes_to_download(source, folder), "weights", key)
        with noting("model", found):
            self._architecture = self._once(lambda: model.read_architecture(source, folder), "shape", key)
        with noting("model", found):
            self._tokenizer = self._once(
                lambda: model_files.load_tokenizer(source, folder), "tokenizer", key, source.chat_template
            )

    def _measure_prompts(self, spec: GRPORunSpec, rows: Rows, key: object) -> Prompts:
        counts = self._once(lambda: measure_prompts(rows, spec, self._tokenizer), "counts", key)
        limit, fewest = spec.max_prompt_tokens, spec.fewest_prompts
        prompts = self._once(
            lambda: keep_prompts(rows, spec, counts), "prompts", key, limit, fewest, wanted_columns(spec)
        )
        lengths = self._once(lambda: Lengths(counts.lengths), "lengths", key)
        self._found += data.check_prompts(prompts, lengths)
        self._found += data.check_prefills(prompts, spec)
        longest = lengths.longest_within(limit) + spec.rollout.max_completion_tokens
        self._workload = Workload(len(prompts.kept), spec.max_sequence_tokens if spec.plays_rows else longest)
        return prompts

    def _check_prompts(self, spec: GRPORunSpec) -> None:
        rows, tokenizer, found = self._rows.get(""), self._tokenizer, self._found
        key = [self._text_key, spec.end_state and [spec.end_state, spec.sandbox]]
        prompts, played = None, None
        form = Template(tokenizer, spec.model.chat_template_args)
        if rows:
            found += data.check_columns(rows, spec)
        if rows and tokenizer is not None and rows.has(spec.data.prompt_column):
            with noting("data", found):
                played = prompts = self._measure_prompts(spec, rows, key)
        elif rows and not reads_prompts(spec, rows):
            with noting("data", found):
                played = keep_prompts(rows, spec, measure_prompts(rows, spec, tokenizer))
                found += data.check_bad_rows(played.bad, len(rows))
                self._workload = Workload(len(played.kept), spec.max_sequence_tokens)
        if prompts and self._folder:
            with noting("template", found):
                some = [prompts.prompt(index) for index in data.sample(prompts.kept, _TEMPLATE_ROWS)]
                found += template.check_template(spec, form, some, self._folder)
        questions = _questions(spec, rows, prompts, form) if rows else None
        columns = [*rows.columns, *filter(rows.has, required_columns(spec.rewards))] if rows else []
        context = self._grading_context(spec.rollout.max_completion_tokens)
        with noting("rewards", found):
            found += self._once(
                lambda: check_rewards(spec, context, questions, columns, tokenizer),
                "rewards",
                [key, spec.dataset, prompts is None, spec.rewards, spec.workers.env, spec.workers.gpus],
                [spec.algorithm.generations, context.max_completion_tokens],
            )
        position = self._check_end_states(spec, played, context) if played else None
        if spec.tools and prompts and position is not None:
            from grpo_trainer.preflight.tools import check_tools  # OpenAI's client takes a second to import

            with noting("tools", found):
                found += check_tools(spec, prompts, position, tokenizer, context)

    def _check_end_states(self, spec: GRPORunSpec, prompts: Prompts, context: GradingContext) -> int | None:
        """Returns the position of a row on which the tools can be tried, if there is one."""
        if (reward := spec.end_state) is None or not context.sandbox_url:
            return prompts.kept[0]
        from grpo_trainer.preflight.tasks import check_tasks  # the tools take a second to import

        with noting("tasks", self._found):
            if prompts.rows.has(reward.data_column or ""):
                checks, position = check_tasks(spec, prompts, context, has_pods=self._surroundings.has_pods)
                self._found += checks
                return position
        return None

    def _check_episodes(self, spec: GRPORunSpec) -> None:
        with noting("episodes", self._found):
            if spec.taskset:
                self._check_task_set(spec)
            elif spec.workflow:
                self._found.append(episodes.check_workflow(spec))
            elif spec.environment and self._tokenizer is not None:
                self._workload = Workload(spec.batches * spec.episodes.groups, spec.max_sequence_tokens)
                chat = Chat(self._tokenizer, spec.model.chat_template_args)
                self._found += episodes.check_environment(spec, chat, self._grading_context(0))

    def _check_task_set(self, spec: GRPORunSpec) -> None:
        from grpo_trainer.preflight.task_sets import check_task_set

        if self._tokenizer is None:
            return
        context = self._grading_context(spec.rollout.max_completion_tokens)
        inputs = [self._text_key, spec.workflow, spec.fewest_prompts, spec.uses_sessions]
        count, check = self._once(partial(check_task_set, spec, self._tokenizer, context), "tasks", inputs)
        self._workload = Workload(count, spec.max_sequence_tokens)
        self._found.append(check)

    def _grading_context(self, max_completion_tokens: int) -> GradingContext:
        here = self._surroundings
        return GradingContext(
            max_completion_tokens=max_completion_tokens,
            sandbox_url=here.sandbox_url,
            sandbox_token=here.sandbox_token,
            max_wait_seconds=here.sandbox_wait_seconds,
            retry_seconds=0.5 if here.sandbox_wait_seconds else 0.02,
            service_keys=here.service_keys,
        )

    def _check_examples(self, spec: SFTRunSpec) -> None:
        rows, tokenizer, found, measured = self._rows.get(""), self._tokenizer, self._found, None
        if rows:
            with noting("data", found):
                if tokenizer is None:  # all else depends on the model
                    columns_of(rows, spec.dataset)
                else:
                    reader = ExampleReader.of(rows, spec.dataset, tokenizer, spec.model.chat_template_args)
                    end = spec.trainer_args.eos_token or tokenizer.eos_token or ""
                    measured = self._once(
                        lambda: sft_data.measure_examples(reader, tokenizer, end),
                        "examples",
                        self._text_key,
                        end,
                    )
                    found += sft_data.check_examples(spec, measured)
                    self._workload = sft_data.workload(spec, measured)
        if self._folder and tokenizer is not None:
            with noting("template", found):
                found += sft_data.check_ending(spec, measured, tokenizer, self._folder)

    def _check_model(self, architecture: model.Architecture, total_steps: int | None) -> None:
        spec, found, workload = self._spec, self._found, self._workload
        is_readable = not any(check.name == "model" for check in found)
        with noting("model", found):
            verdicts = model.check_architecture(spec, architecture, workload.longest if workload else None)
            found += [check for check in verdicts if is_readable or check.level != "Passed"]
        if architecture.packable:
            with noting("model", found):
                found += check_packing(spec, architecture.packable, _longest_allowed(spec))
        if architecture.shape:
            self._check_sizes(architecture.shape, total_steps)

    def _check_sizes(self, shape: Shape, total_steps: int | None) -> None:
        spec, found, workload = self._spec, self._found, self._workload
        if isinstance(spec, GRPORunSpec):
            found += check_parallelism(spec, shape)
        with noting("memory", found):
            found += check_memory(spec, shape, workload.longest if workload else _longest_allowed(spec))
        with noting("disk", found):
            saves = steps.count_saves(spec, total_steps) if total_steps else 1
            stored = workload.stored_tokens if workload else 0
            needed, folder = (
                disk.estimate(spec, shape, saves, self._download_bytes, stored),
                self._surroundings.run_dir,
            )
            found.append(disk.check_disk(spec, needed, disk.Volume.holding(folder) if folder else None))
            found += check_uploads(spec, needed.export, total_steps)

    def _check_other_inputs(self, total_steps: int | None) -> None:
        spec, found = self._spec, self._found
        if spec.resume_from and (folder := self._surroundings.resume_dir):
            with noting("resume", found):
                found.append(check_resume(spec, folder, total_steps))
        for benchmark in (with_defaults(each, spec) for each in spec.benchmarks):
            self._check_benchmark(benchmark)

    def _check_benchmark(self, benchmark: Benchmark) -> None:
        spec, rows = self._spec, self._rows
        if (reward := benchmark.reward) and reward.name == "judge":
            ask = partial(check_benchmark_judge, benchmark.label, reward, self._grading_context(0))
            self._found.append(self._once(ask, "judge", benchmark.label, reward))
        if benchmark.name not in PLAYED:
            check = self._once(partial(check_benchmark, benchmark, spec), "benchmark", benchmark)
        elif self._tokenizer is not None:
            of_run = spec if isinstance(spec, GRPORunSpec) else None
            check = episodes.check_played(benchmark, of_run, self._tokenizer, self._grading_context(0))
        else:
            return
        self._found.append(check)
        # LiveCodeBench's files run to gigabytes, so only its Job compares them.
        is_small = benchmark.path or benchmark.name not in LIVECODEBENCH
        if rows and rows.keys() == spec.datasets.keys() and check.level == "Passed" and is_small:
            compare = partial(check_held_out, benchmark.label, partial(comparison_of, benchmark, spec, rows))
            self._found += self._once(compare, "held out", benchmark, spec.datasets)


def _longest_allowed(spec: LanguageRunSpec) -> int:
    assert isinstance(spec, GRPORunSpec | SFTRunSpec)
    return spec.max_sequence_tokens if isinstance(spec, GRPORunSpec) else spec.sequences.max_tokens


def _wanted_columns(spec: LanguageRunSpec) -> list[str]:
    assert isinstance(spec, GRPORunSpec | SFTRunSpec)
    return wanted_columns(spec) if isinstance(spec, GRPORunSpec) else example_columns(spec.dataset)


def _questions(spec: GRPORunSpec, rows: Rows, prompts: Prompts | None, form: Template) -> Questions:
    """Where the prompts could not be read, the rewards are still tried, on any row and a made-up prompt."""
    made_up = read_prompt(Row({"prompt": "What is the answer?"}), "prompt", spec.data.system_prompt)

    def pose(index: int) -> Posed:
        prompt = prompts.prompt(index) if prompts else made_up
        is_opened = prompts is not None and template.opens_thinking(form, prompt)
        return Posed(rows.place(index), rows[index], prompt.messages, is_opened, prompt.text)

    return Questions(rows, prompts.kept if prompts else range(len(rows)), pose)
