"""TRL's GRPOTrainer, with our sampling, grading and saving in place of its own. The loss stays TRL's."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer.utils import RepeatSampler

from grpo_api.spec import GRPORunSpec
from grpo_trainer.failures import RunFailure
from grpo_trainer.grading import StepGrader
from grpo_trainer.prompts import Prompts
from grpo_trainer.rollout import Engine, Request, Rollout
from grpo_trainer.stopping import Abandoned, RandomState
from grpo_trainer.trl_adapter.checkpoints import SavingTrainer
from grpo_trainer.trl_adapter.config import lora_config
from grpo_trainer.trl_adapter.steps import Parts, StepEvents


class _EpochSampler(RepeatSampler):  # type: ignore[misc]
    """Seeds each epoch by its number. TRL's carries one generator on, so a resumed run repeats epoch 1."""

    def __init__(self, sampler: RepeatSampler, epoch: Callable[[], int]) -> None:
        self.__dict__.update(sampler.__dict__)
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        if self.shuffle:
            self.generator.manual_seed(self.seed + self._epoch())
        yield from super().__iter__()


class _OwnEngine:
    """TRL's sampling: the trainer's model through Transformers, or vLLM inside the trainer's process."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def sync(self, policy_version: int) -> None:
        if self._trainer.use_vllm:
            self._trainer.vllm_generation.sync_weights()
            self._trainer._last_loaded_step = policy_version

    def generate(self, requests: Sequence[Request], policy_version: int) -> list[Rollout]:
        prompts = [list(request.prompt_ids) for request in requests]
        completions, logprobs = GRPOTrainer._generate_single_turn(
            self._trainer, prompts, None, {}, self._trainer.num_generations
        )
        return [
            Rollout(
                request.prompt_ids, list(ids), logprobs and logprobs[index], request.group, policy_version
            )
            for index, (request, ids) in enumerate(zip(requests, completions, strict=True))
        ]


def _named(label: str) -> Callable[..., None]:
    """TRL names its reward metrics after the functions, which `_calculate_rewards` never calls."""

    def placeholder(**_: Any) -> None:
        raise NotImplementedError

    placeholder.__name__ = label
    return placeholder


def _dataset(prompts: Prompts) -> datasets.Dataset:
    # TRL sees only positions and prompts, so no column of the user's can mean something to it ("image").
    def with_prompts(batch: dict[str, list[int]]) -> dict[str, Any]:
        return {"row": batch["row"], "prompt": [prompts.messages(index) for index in batch["row"]]}

    return datasets.Dataset.from_dict({"row": list(prompts.kept)}).with_transform(with_prompts)


class RunTrainer(SavingTrainer, GRPOTrainer):  # type: ignore[misc]
    def __init__(
        self,
        model_dir: Path,
        tokenizer: Any,
        config: GRPOConfig,
        spec: GRPORunSpec,
        parts: Parts,
        grader: StepGrader,
    ) -> None:
        self._spec, self._parts, self._grader = spec, parts, grader
        per_step = config.gradient_accumulation_steps
        cycle_steps = math.lcm(config.steps_per_generation * config.num_iterations, per_step) // per_step
        self._engine: Engine = _OwnEngine(self)
        self._synced_version: int | None = None
        self._rollouts: list[Rollout] = []
        self._state_at_start: RandomState | None = None
        try:
            super().__init__(
                model=str(model_dir),
                reward_funcs=[_named(reward.label) for reward in spec.rewards],
                args=config,
                train_dataset=_dataset(grader.prompts),
                processing_class=tokenizer,
                peft_config=lora_config(spec.training.lora),
                callbacks=[StepEvents(parts, cycle_steps, self._is_between_batches)],
            )
        except (ValueError, ImportError, NotImplementedError) as error:
            raise RunFailure("InvalidSpec", f"The trainer cannot be set up: {error}") from error
        self.remove_callback(PrinterCallback)
        self._report_tokens()

    def _report_tokens(self) -> None:
        stopper = self._parts.stopper
        self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: stopper.on_token())
        if self.use_vllm:
            engine = self.vllm_generation.llm.llm_engine
            step = engine.step

            def reporting_step() -> Any:
                stopper.on_token()
                return step()

            engine.step = reporting_step

    def _generate_and_score_completions(self, inputs: Any) -> Any:
        # A step that begins with a generation has changed nothing yet but the random state. So with that put
        # back, it can be given up for a checkpoint at any time before its first update.
        is_at_step_start = self._step % self.args.gradient_accumulation_steps == 0
        self._state_at_start = RandomState.capture() if is_at_step_start else None
        self._stop_if_asked()
        return super()._generate_and_score_completions(inputs)

    def _stop_if_asked(self) -> None:
        """Also where ranks wait for each other, with no time-out."""
        if self._parts.stopper.is_agreed() and self._state_at_start:
            self._state_at_start.restore()
            self._save_and_stop()

    def sample_with(self, engine: Engine) -> None:
        """Uses a vLLM that TRL did not start."""
        self._engine = engine
        self.use_vllm = True  # turns on the correction for the gap between vLLM's probabilities and ours

    def _generates_in_lockstep(self) -> bool:
        """Then each token is a collective, and a rank that left early would hang the others."""
        spec = self._spec
        if spec.engine == "Transformers":
            return spec.training.sharding == "ZeRO3"
        return spec.engine == "Colocated" and spec.rollout.tensor_parallel > 1

    def _is_between_batches(self) -> bool:
        return bool(self._step % (self.args.steps_per_generation * self.num_iterations) == 0)

    def _get_train_sampler(self, dataset: Any = None) -> RepeatSampler:
        return _EpochSampler(super()._get_train_sampler(dataset), lambda: int(self.state.epoch or 0))

    def _generate_single_turn(self, prompt_ids: list[list[int]], *_: Any) -> tuple[Any, Any]:
        version, parts = self.state.global_step, self._parts
        if version != self._synced_version:
            with parts.reporter.doing("syncing"):
                self._engine.sync(version)
            self._synced_version = version
        first = parts.ranks.rank * len(prompt_ids)
        passes_done = version * self.args.gradient_accumulation_steps + (
            self._step % self.args.gradient_accumulation_steps
        )
        seed = (self.args.seed << 31) + passes_done * self.args.generation_batch_size
        requests = [
            Request(ids, group=place // self.num_generations, seed=seed + place)
            for place, ids in enumerate(prompt_ids, first)
        ]
        with parts.reporter.doing("generating"):
            parts.stopper.may_abandon = self._state_at_start is not None and not self._generates_in_lockstep()
            with contextlib.suppress(Abandoned):
                self._rollouts = self._engine.generate(requests, version)
            parts.stopper.may_abandon = False
            self._stop_if_asked()
        logprobs = [rollout.logprobs for rollout in self._rollouts] if self.use_vllm else None
        return [rollout.completion_ids for rollout in self._rollouts], logprobs

    def _calculate_rewards(self, inputs: list[dict[str, Any]], *_: Any) -> torch.Tensor:
        extra = {
            "trainer_state": self.state,
            "log_extra": self._log_completion_extra,
            "log_metric": self._log_metric,
        }
        with self._parts.reporter.doing("grading"):
            scores = self._grader.grade([row["row"] for row in inputs], self._rollouts, extra)
        self._stop_if_asked()
        if journal := self._parts.journal:
            graded = [
                (
                    row["prompt"][-1]["content"],
                    self.processing_class.decode(rollout.completion_ids, skip_special_tokens=True),
                    values,
                )
                for row, rollout, values in islice(
                    zip(inputs, self._rollouts, scores.values, strict=False), 2
                )
            ]
            journal.sample(self.state.global_step + 1, self.state.max_steps, graded)
        for name, count in scores.counts.items():
            self._metrics["train"][f"grading/{name}"].append(count)
        values = [[math.nan if value is None else value for value in row] for row in scores.values]
        return torch.tensor(values, dtype=torch.float32, device=self.accelerator.device)
