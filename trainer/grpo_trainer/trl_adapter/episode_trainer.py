"""Trains on episodes. TRL's groups have one size, so only its loss and its loop are used."""

import logging
import random
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from trl import GRPOConfig
from trl.models.utils import disable_gradient_checkpointing
from trl.trainer.utils import use_adapter

from grpo_api.spec import GRPORunSpec
from grpo_trainer.core.episode import Episode
from grpo_trainer.core.filters import training_sequences
from grpo_trainer.core.rollout import Rollout, seed_of
from grpo_trainer.episodes import traces
from grpo_trainer.episodes.chat import Chat
from grpo_trainer.orchestrator.episodes import EpisodeCollector, PlayedBatch, Tasks
from grpo_trainer.trl_adapter.policy import PolicyTrainer
from grpo_trainer.trl_adapter.rows import Row
from grpo_trainer.trl_adapter.steps import Parts

logger = logging.getLogger(__name__)

_SHOWN_EPISODES = 2


def _last_turns(episodes: Sequence[Episode]) -> Iterator[Rollout]:
    """The last turn of each trajectory, be it trained on or not."""
    for episode in episodes:
        for trajectory in (each for each in episode.trajectories if each.steps):
            (prompt,), turn = deque(trajectory.prompts(), maxlen=1), trajectory.steps[-1]
            yield Rollout(prompt, turn.completion_ids, turn.logprobs, episode.group, episode.policy_version)


class EpisodeTrainer(PolicyTrainer):
    def __init__(
        self,
        model_dir: Path,
        tokenizer: Any,
        config: GRPOConfig,
        spec: GRPORunSpec,
        parts: Parts,
        tasks: Tasks,
        chat: Chat,
    ) -> None:
        super().__init__(
            model_dir,
            tokenizer,
            config,
            spec,
            parts,
            labels=["episode"],
            batches_per_epoch=tasks.batches_per_epoch,
            text=chat.text,
        )
        self.args.steps_per_generation = 1  # it has sized a Colocated vLLM, and would now scale the loss
        self.entropy_bonus, self._entropy_bonus_enabled = self.entropy_coef, False
        self.pack(parts.ranks, spec.pass_tokens, spec.max_sequence_tokens, may_lay_out=spec.update.packed)
        self._collector = EpisodeCollector(spec, tasks, self._rounds, parts.ranks)
        self._updates: list[list[Row]] = []

    def _row(self, sequence: Rollout) -> Row:
        """An advantage for each token only where they differ, since the options that judge whole sequences
        want one."""
        advantages = np.asarray(sequence.advantages, np.float32)
        values = {"tool_mask": np.asarray(sequence.loss_mask, np.float32)}
        if self.use_vllm:
            values["sampling_per_token_logps"] = np.asarray(sequence.logprobs, np.float32)
        if self._spec.environment and self._spec.episodes.advantages.credit == "PerStep":
            values["advantages"] = advantages
        ids = (np.asarray(part, np.int32) for part in (sequence.prompt_ids, sequence.completion_ids))
        return Row(next(ids), next(ids), values, float(advantages[np.abs(advantages).argmax()]))

    def _needs_pass(self, row: Row) -> bool:
        return bool(self.beta or self.entropy_bonus or row.advantage)

    def _reference(self, rows: Sequence[Row]) -> list[np.ndarray]:
        if self.ref_model is not None:
            return self._scored(self.ref_model, rows)
        model = self.accelerator.unwrap_model(self.model)
        with use_adapter(model, adapter_name="ref" if "ref" in model.peft_config else None):
            return self._scored(self.model, rows)

    def _score(self, rows: Sequence[Row]) -> None:
        """Adds what the loss needs of the weights as they are now."""
        with (
            torch.no_grad(),
            disable_gradient_checkpointing(self.model, self.args.gradient_checkpointing_kwargs),
        ):
            found = {"ref_per_token_logps": self._reference(rows)} if self.beta else {}
            if self._cycle > 1:
                found["old_per_token_logps"] = self._scored(self.model, rows)
        for key, values in found.items():
            for row, value in zip(rows, values, strict=True):
                row.values[key] = value
        self._correct([row.values for row in rows], partial(self._scored, self.model, rows))

    def _next_batch(self, inputs: Any) -> None:
        number, options = self._begin_batch(inputs)
        batch = self._collector.collect(number, self.state.global_step, **options)
        self._check_sampler(_last_turns(batch.sampled[self._ranks.rank :: self._ranks.size]))
        rows = list(map(self._row, training_sequences(batch.used, batch.advantages, self._spec)))
        count = self._spec.episodes.updates
        self._score(list(filter(self._needs_pass, rows)))
        random.Random(seed_of(self.args.seed, number)).shuffle(rows)
        self._updates = [rows[start::count] for start in range(count)]
        for name, value in (batch.metrics | {"episodes/sequences": len(rows)}).items():
            self._metrics["train"][name].append(value)
        self._keep(batch)

    def _keep(self, batch: PlayedBatch) -> None:
        if (journal := self._parts.journal) is None:
            return
        step, judged = self.state.global_step + 1, [each for each in batch.used if each.reward is not None]
        shown = [(*each.transcript(), {"episode": each.reward}) for each in judged[:_SHOWN_EPISODES]]
        journal.sample(step, self.state.max_steps, shown)
        if self.log_completions:
            texts = [each.transcript() for each in judged]
            self._logs |= {
                "prompt": [prompt for prompt, _ in texts],
                "completion": [rest for _, rest in texts],
                "rewards": {"episode": [each.reward for each in judged]},
                "advantages": [float("nan")] * len(judged),  # its trajectories and steps each have their own
            }
        if newest := self._spec.episodes.keep_traces:
            try:
                traces.keep(Path(self.args.output_dir), step, batch.sampled, newest=newest)
            except OSError as error:
                logger.warning("The traces of step %d are not kept: %s", step, error)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any) -> Any:
        began = time.perf_counter()
        model.train()
        if self._is_between_batches():
            self._next_batch(inputs)
        rows, ranks = self._updates[self._step % len(self._updates)], self._ranks.size
        self._step += 1
        # Every mean is over the whole update, with the sequences that get no pass.
        tokens = int(sum(row.values["tool_mask"].sum() for row in rows))
        needed = [
            replace(row, batch_tokens=tokens, micro_batch_tokens=tokens / ranks)
            for row in rows
            if self._needs_pass(row)
        ]
        keys = (
            needed[0].values
            if needed
            else ["ref_per_token_logps"] * bool(self.beta) + ["importance_sampling_ratio"]
        )
        loss = self._update(model, needed, keys, max(len(rows), 1) / ranks)
        self._metrics["train"]["step_time"].append(time.perf_counter() - began)
        return loss
