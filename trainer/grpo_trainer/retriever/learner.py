"""One step of PQN: play, work out the returns with the target encoders, and update."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
import torch.distributed as dist

from grpo_api.retriever import RetrieverRunSpec
from grpo_trainer.retriever import schedule
from grpo_trainer.retriever.model import Retriever, State
from grpo_trainer.retriever.streams import DROPOUT, Cursor, Streams, Transition
from grpo_trainer.retriever.values import lambda_returns, sample, soft_value, two_head_loss
from grpo_trainer.storage.safe_loading import data_only

_STATE_FILE = "learner.pt"


@dataclass(frozen=True)
class Experience:
    """One rank's share of a step."""

    batches: list[list[tuple[Transition, float]]]
    """Micro-batches of transitions, each with its return."""
    cursors: list[Cursor]

    @property
    def endings(self) -> list[Transition]:
        return [transition for batch in self.batches for transition, _ in batch if transition.is_last]


class Learner:
    """Trains a retriever. It holds the online and target encoders, the optimiser and the streams' cursors."""

    def __init__(
        self,
        spec: RetrieverRunSpec,
        retriever: Retriever,
        streams: Streams,
        *,
        rank: int = 0,
        on_batch: Callable[[], None] = lambda: None,
    ) -> None:
        self._spec, self._streams, self._rank = spec, streams, rank
        self.online, self.target = retriever, copy.deepcopy(retriever)
        self.target.weights.requires_grad_(False)
        self.target.tokens = retriever.tokens
        self._encoders = [e for r in (self.online, self.target) for e in (r.state_encoder, r.action_encoder)]
        for encoder in self._encoders:
            encoder.on_batch = on_batch
        training = spec.training
        self._optimizer = torch.optim.AdamW(
            retriever.weights.parameters(),
            betas=(training.adam_beta1, training.adam_beta2),
            eps=training.adam_epsilon,
            weight_decay=training.weight_decay,
            fused=True,
        )
        self.step = 0
        """Steps done."""
        self.cursors = [Cursor()] * spec.algorithm.streams

    @property
    def tokens(self) -> int:
        """Counts the tokens that the four encoders have read."""
        return sum(encoder.tokens for encoder in self._encoders)

    def _choose(
        self, alpha: float, states: Sequence[State], draws: Sequence[np.random.Generator]
    ) -> list[int]:
        algorithm = self._spec.algorithm
        if self.step * self._spec.step_size < algorithm.random_transitions:
            return [int(draw.choice(state.available)) for state, draw in zip(states, draws, strict=True)]
        return [
            state.available[sample(heads_n2.sum(1), alpha, algorithm.top_k, draw)]
            for state, heads_n2, draw in zip(states, self.online.values(states), draws, strict=True)
        ]

    def explore(self) -> Experience:
        """Plays this rank's transitions of one step, and works out their returns.

        It changes nothing that a checkpoint holds, so it may be broken off.
        """
        training, algorithm = self._spec.training, self._spec.algorithm
        alpha, share = (
            schedule.temperature(self._spec, self.step),
            training.per_device_batch_size // algorithm.streams,
        )
        length = share * training.gradient_accumulation_steps
        streams, cursors = self._streams.play(self.cursors, length, partial(self._choose, alpha))
        following = [t.state.after(t.pick) for stream in streams for t in stream if not t.is_last]
        soft = (soft_value(heads_n2, alpha, algorithm.top_k) for heads_n2 in self.target.values(following))
        batches: list[list[tuple[Transition, float]]] = [[] for _ in range(0, length, share)]
        for stream in streams:
            for number, batch in enumerate(batches):
                part = stream[number * share : (number + 1) * share]
                values = [None if transition.is_last else next(soft) for transition in part]
                returns = lambda_returns(
                    [t.reward for t in part], values, algorithm.discount, algorithm.lambda_
                )
                batch += zip(part, returns, strict=True)
        return Experience(batches, cursors)

    def _accumulate(self, experience: Experience) -> tuple[float, float]:
        """Returns the mean loss and the mean Q."""
        training, figures = self._spec.training, []
        seed = np.random.SeedSequence((training.seed, DROPOUT, self._rank, self.step)).generate_state(1)
        torch.manual_seed(int(seed[0]))
        for batch in experience.batches:
            states, picks = [t.state for t, _ in batch], [t.pick for t, _ in batch]
            heads_n2 = self.online.traced_values(states, picks, with_dropout=training.dropout)
            loss = two_head_loss(heads_n2, heads_n2.new_tensor([value for _, value in batch]))
            (loss / len(experience.batches)).backward()
            figures.append(torch.stack([loss, heads_n2.sum(1).mean()]).detach())
        mean_loss, mean_q = torch.stack(figures).mean(0).tolist()
        return mean_loss, mean_q

    def update(self, experience: Experience) -> dict[str, float]:
        """Takes one step of the optimiser, and returns this rank's metrics. Every rank calls this."""
        spec, weights = self._spec, list(self.online.weights.parameters())
        rate, alpha = schedule.learning_rate(spec, self.step), schedule.temperature(spec, self.step)
        loss, q = self._accumulate(experience)
        if spec.workers.world_size > 1:
            gradients = [each.grad.div_(spec.workers.world_size) for each in weights if each.grad is not None]
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        norm = torch.nn.utils.clip_grad_norm_(weights, spec.training.max_grad_norm or float("inf"))
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        with torch.no_grad():
            for follower, weight in zip(self.target.weights.parameters(), weights, strict=True):
                follower.lerp_(weight, spec.algorithm.tau)
        self.online.forget()
        self.target.forget()
        self.step, self.cursors = self.step + 1, experience.cursors
        return {
            "loss": loss,
            "grad_norm": float(norm),
            "learning_rate": rate,
            "alpha": alpha,
            "q_value": q,
            "lambda_return": fmean(value for batch in experience.batches for _, value in batch),
        }

    def save(self, folder: Path, cursors_by_rank: Sequence[Sequence[Cursor]]) -> None:
        """Writes the state to resume from.

        The rate, the temperature and every random draw follow from the step and the cursors.
        """
        folder.mkdir(parents=True, exist_ok=True)
        state = {
            "online": self.online.weights.state_dict(),
            "target": self.target.weights.state_dict(),
            "moments": self._optimizer.state_dict()["state"],
            "step": self.step,
            "cursors": [list(map(astuple, cursors)) for cursors in cursors_by_rank],
        }
        torch.save(state, folder / _STATE_FILE)

    def restore(self, folder: Path, *, is_foreign: bool) -> None:
        """Loads what `save` wrote. The optimiser's settings stay those of this run's spec."""
        with data_only(folder):
            state = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
        self.online.weights.load_state_dict(state["online"])
        self.target.weights.load_state_dict(state["target"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["moments"]})
        self.step, self.cursors = state["step"], [Cursor(*each) for each in state["cursors"][self._rank]]
        if is_foreign:  # another run's episodes may be of other questions
            self.cursors = [Cursor(max(self.cursors, key=astuple).episode + 1)] * self._spec.algorithm.streams
