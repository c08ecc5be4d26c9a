"""What the trainers of a GRPORun share, be its batches completions or episodes."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import datasets
import torch
from transformers import PrinterCallback
from trl import GRPOConfig

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.core.rollout import Engine
from grpo_trainer.orchestrator.rounds import Rounds
from grpo_trainer.runtime.stopping import RandomState
from grpo_trainer.storage.weights import is_untied
from grpo_trainer.trl_adapter.checkpoints import SavingTrainer
from grpo_trainer.trl_adapter.colocated import starting_vllm
from grpo_trainer.trl_adapter.config import lora_config
from grpo_trainer.trl_adapter.correction import CorrectedTrainer
from grpo_trainer.trl_adapter.engine import OwnEngine
from grpo_trainer.trl_adapter.gathering import gathering_through
from grpo_trainer.trl_adapter.steps import Parts, StepEvents


class _BatchNumbers(torch.utils.data.Sampler[int]):
    """In place of each prompt, TRL's loader gives the number of its batch within the epoch."""

    def __init__(self, batches: int, repeats: int) -> None:
        self._batches, self._repeats = batches, repeats

    def __len__(self) -> int:
        return self._batches * self._repeats

    def __iter__(self) -> Iterator[int]:
        return (position // self._repeats for position in range(len(self)))


def _named(label: str) -> Callable[..., None]:
    """TRL names its reward metrics after the functions, which are never called."""

    def placeholder(**_: Any) -> None:
        raise NotImplementedError

    placeholder.__name__ = label
    return placeholder


class PolicyTrainer(SavingTrainer, CorrectedTrainer):
    def __init__(
        self,
        model_dir: Path,
        tokenizer: Any,
        config: GRPOConfig,
        spec: GRPORunSpec,
        parts: Parts,
        *,
        labels: Sequence[str],
        batches_per_epoch: int,
        text: Callable[[Sequence[int]], str],
    ) -> None:
        self._spec, self._parts, self._batches_per_epoch = spec, parts, batches_per_epoch
        self._state_at_start: RandomState | None = None
        self._cycle, self.kl_estimator = spec.passes_per_batch, spec.algorithm.kl
        try:
            with starting_vllm(spec):
                super().__init__(
                    model=str(model_dir),
                    reward_funcs=list(map(_named, labels)),
                    args=config,
                    train_dataset=datasets.Dataset.from_dict({"batch": range(batches_per_epoch)}),
                    processing_class=tokenizer,
                    peft_config=lora_config(spec.training.lora),
                    callbacks=[StepEvents(parts, spec.cycle_steps, self._is_between_batches)],
                )
        except (ValueError, ImportError, NotImplementedError) as error:
            raise RunFailure("InvalidSpec", f"The trainer cannot be set up: {error}") from error
        if spec.engine != "Transformers" and is_untied(self.model):
            raise RunFailure(
                "InvalidSpec",
                "spec.training.lora.targetModules names the embedding, which this model ties to its head. "
                "vLLM would add the adapter to both, and sample from another model. Leave the embedding out, "
                "or set spec.rollout.engine to Transformers.",
            )
        self.remove_callback(PrinterCallback)
        self._report_tokens()
        self._rounds = Rounds(OwnEngine(self, spec, text), parts.reporter, parts.stopper, self._stop_if_asked)

    def train(self, *arguments: Any, **options: Any) -> Any:
        with gathering_through(self._parts.ranks):
            return super().train(*arguments, **options)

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

    def sample_with(self, engine: Engine) -> None:
        """Uses a vLLM that TRL did not start."""
        self._rounds.engine = engine
        self.use_vllm = True  # turns on the correction for the gap between vLLM's probabilities and ours

    def _generates_in_lockstep(self) -> bool:
        """Then each token is a collective, and a rank that left early would hang the others."""
        spec = self._spec
        if spec.engine == "Transformers":
            return spec.training.sharding == "ZeRO3"
        return spec.engine == "Colocated" and spec.rollout.tensor_parallel > 1

    def _is_between_batches(self) -> bool:
        return bool(self._step % self._cycle == 0)

    def _stop_if_asked(self) -> None:
        """Also where ranks wait for each other, with no time-out."""
        if self._parts.stopper.is_agreed() and self._state_at_start:
            self._state_at_start.restore()
            self._save_and_stop()

    def _get_train_sampler(self, dataset: Any = None) -> _BatchNumbers:
        args = self.args
        per_pass = args.world_size * args.per_device_train_batch_size * args.steps_per_generation
        return _BatchNumbers(self._batches_per_epoch, per_pass * self._cycle)

    def _begin_batch(self, inputs: Any) -> tuple[int, dict[str, bool]]:
        """The batch's number, and the keywords for collecting it."""
        # A step that begins with a generation has changed nothing yet but the random state. So with that put
        # back, it can be given up for a checkpoint at any time before its first update.
        state, per_step = self.state, self.args.gradient_accumulation_steps
        self._state_at_start = RandomState.capture() if self._step % per_step == 0 else None
        self._stop_if_asked()
        left = (state.max_steps - state.global_step) * per_step - self._step % per_step
        return int(state.epoch or 0) * self._batches_per_epoch + inputs[0]["batch"], {
            "may_abandon": self._state_at_start is not None and not self._generates_in_lockstep(),
            "is_last": left <= self._cycle,
        }
