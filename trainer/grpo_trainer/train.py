"""Puts together one rank of a GRPORun or an SFTRun, and runs its loop to the last checkpoint."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from grpo_api.sft import SFTRunSpec
from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.batch import Inputs
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.schedule import Schedule
from grpo_trainer.data.examples import ExampleReader, example_columns
from grpo_trainer.data.rows import load_rows
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.hub.downloads import downloading_together
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.learner.config import LearnerConfig, learner_config
from grpo_trainer.learner.learner import Learner, Objective
from grpo_trainer.learner.loss_config import loss_config
from grpo_trainer.learner.models import load_model
from grpo_trainer.learner.network import has_flash_attention, join_ranks, without_sharding
from grpo_trainer.learner.policy import PolicyObjective
from grpo_trainer.learner.supervised import SupervisedObjective
from grpo_trainer.loop import Loop
from grpo_trainer.orchestrator import example_files
from grpo_trainer.orchestrator.example_batches import ExampleBatches
from grpo_trainer.orchestrator.open_sources import open_sources
from grpo_trainer.orchestrator.orchestrator import Orchestrator, schedule_of
from grpo_trainer.orchestrator.source import Source
from grpo_trainer.runtime import devices
from grpo_trainer.runtime.attempt import Attempt, pinned_spec
from grpo_trainer.runtime.pod import Pod
from grpo_trainer.runtime.progress import Reporter
from grpo_trainer.runtime.ranks import Ranks
from grpo_trainer.runtime.retired_args import report_retired
from grpo_trainer.sampling.start import Policy, start_engine
from grpo_trainer.storage import model_files
from grpo_trainer.storage.exports import Exporter

logger = logging.getLogger(__name__)


@contextmanager
def _setting_up() -> Iterator[None]:
    """The libraries refuse a setting that they cannot honour in one of these ways."""
    try:
        yield
    except (ValueError, ImportError, NotImplementedError) as error:
        raise RunFailure("InvalidSpec", f"The trainer cannot be set up: {error}") from error


@dataclass(frozen=True)
class _Rank:
    """What this process has before it loads any weights."""

    pod: Pod
    attempt: Attempt[Any]
    config: LearnerConfig
    arguments: Any
    model_dir: Path
    tokenizer: Any

    def total_steps(self, schedule: Schedule) -> int:
        """Epochs are those of this run's data, so they follow any steps that were taken on other data."""
        training = self.attempt.spec.training
        on_this_data = math.ceil((training.epochs or 1) * schedule.steps_per_epoch)
        return int(training.max_steps or self.attempt.saver.data_start_step + on_this_data)

    def learner(self, objective: Objective[Inputs], total_steps: int) -> Learner[Inputs]:
        with _setting_up():
            return Learner(
                self.config,
                self.arguments,
                objective,
                model_dir=self.model_dir,
                checkpoint=self.attempt.saver.resume_from,
                total_steps=total_steps,
                ranks=self.attempt.ranks,
                on_pass=self.attempt.reporter.beat,
            )


def _train_policy(spec: GRPORunSpec, sources: list[Source], rank: _Rank) -> None:
    attempt, tokenizer = rank.attempt, rank.tokenizer
    total_steps = rank.total_steps(schedule_of(spec, sources))
    objective = PolicyObjective(loss_config(spec), partial(load_model, rank.config, rank.model_dir))
    learner = rank.learner(objective, total_steps)
    model = learner.network.model
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    ends = model_files.token_ids(tokenizer.eos_token_id) + model_files.token_ids(
        model.generation_config.eos_token_id
    )
    text = Chat(tokenizer, spec.model.chat_template_args).text if spec.has_episodes else tokenizer.decode
    stop_ids, whole = list(dict.fromkeys(ends)), learner.network.whole
    policy = Policy(model, rank.model_dir, tokenizer, stop_ids, text, whole, objective.logprobs_of)
    on_token, on_wait = attempt.stopper.on_token, partial(attempt.reporter.waiting, lacks="Samplers")
    engine = start_engine(spec, policy, rank.pod, attempt.ranks, on_token, on_wait)
    orchestrator = Orchestrator(spec, sources, engine, objective.packing, attempt, rank.pod.run_dir)
    Loop(attempt, orchestrator, learner, total_steps=total_steps, cycle_steps=spec.cycle_steps).run()


def _train_supervised(spec: SFTRunSpec, reader: ExampleReader, rank: _Rank) -> None:
    attempt, run_dir = rank.attempt, rank.pod.run_dir
    if rank.pod.is_first_in_folder:
        resumes = attempt.saver.resume_from is not None
        example_files.write_examples(reader, run_dir, attempt.reporter.beat, resumes=resumes)
    attempt.ranks.wait()
    examples = example_files.read_examples(run_dir)
    attempt.reporter.loaded(len(examples), len(reader.rows) - len(examples))
    logger.info("%d examples; %d rows dropped", len(examples), len(reader.rows) - len(examples))
    tokenised = example_files.tokenised(examples, rank.tokenizer, rank.arguments, is_chat=reader.is_chat)
    with _setting_up():
        batches = ExampleBatches(tokenised, rank.tokenizer.pad_token_id, rank.arguments, attempt)
    total_steps = rank.total_steps(batches.schedule)
    objective = SupervisedObjective(spec.training.context_parallel)
    Loop(attempt, batches, rank.learner(objective, total_steps), total_steps=total_steps).run()


def train(
    pod: Pod, reporter: Reporter, joining: Callable[[], AbstractContextManager[None]] = nullcontext
) -> None:
    """The ranks join each other within `joining`."""
    spec = pod.run.spec
    assert isinstance(spec, GRPORunSpec | SFTRunSpec)
    report_retired(spec)
    with joining():
        devices.prepare(spec, pod.world_size)
        config = learner_config(spec, pod.run_dir, has_flash_attention=has_flash_attention())
        arguments = join_ranks(config)
    ranks, subject = Ranks(), f"the model {spec.model.label}"
    spec = pinned_spec(pod, spec, ranks)
    reporter.pinned(spec.model.revision)
    run: Callable[[_Rank], None]
    with ExitStack() as stack:
        # The data comes before the weights, so that a wrong column is found in seconds.
        with downloading_together(ranks), without_sharding(arguments):
            with hub_outages(subject):
                model_dir = model_files.fetch_description(spec.model)
            tokenizer = model_files.load_tokenizer(spec.model, model_dir)
            if isinstance(spec, GRPORunSpec):
                run = partial(_train_policy, spec, open_sources(pod, spec, tokenizer, reporter, ranks, stack))
            else:
                rows = load_rows(spec.dataset, example_columns(spec.dataset))
                reader = ExampleReader.of(rows, spec.dataset, tokenizer, spec.model.chat_template_args)
                run = partial(_train_supervised, spec, reader)
        attempt = Attempt.take_over(pod, spec, reporter, Exporter(spec, model_dir, tokenizer))
        if attempt.has_steps_left:
            with downloading_together(ranks), hub_outages(subject):
                model_files.fetch_weights(spec.model, model_dir)
            attempt.ranks.wait()
            run(_Rank(pod, attempt, config, arguments, model_dir, tokenizer))
    if pod.is_first_in_folder:
        example_files.remove_examples(pod.run_dir)
    attempt.end()
