"""One step of PQN: play, work out the returns with the target encoders, and update."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from grpo_api.retriever import RetrieverRunSpec, Scoring
from grpo_trainer.retriever import schedule
from grpo_trainer.retriever.model import Retriever, State
from grpo_trainer.retriever.scoring import Cosine
from grpo_trainer.retriever.streams import DROPOUT, Cursor, Streams, Transition
from grpo_trainer.retriever.values import lambda_returns, ranking_loss, sample, soft_value, value_loss
from grpo_trainer.runtime.save import Save
from grpo_trainer.storage.safe_loading import data_only

_STATE_FILE = "learner.pt"
_CALIBRATION_QUESTIONS = 16
# The head's few numbers have far to go, and at the encoders' rate would take tens of thousands of steps.
_HEAD_RATE = 0.02
# In the ranking loss, a lead of one whole reward in Q is one of so many logits.
_LOGITS_A_REWARD = 10


def read_state(folder: Path) -> dict[str, Any]:
    """Reads what `Learner.save` wrote."""
    with data_only(folder):
        state: dict[str, Any] = torch.load(folder / _STATE_FILE, map_location="cpu", weights_only=True)
    return state


def scoring_of(state: dict[str, Any]) -> Scoring:
    return "Cosine" if "head.mix" in state["online"] else "DotProduct"


@dataclass(frozen=True)
class Experience:
    """One rank's share of a step."""

    batches: list[list[tuple[Transition, float]]]
    """Micro-batches of transitions, each with its return."""
    cursors: list[Cursor]

    @property
    def endings(self) -> list[Transition]:
        return [transition for batch in self.batches for transition, _ in batch if transition.is_last]

    @property
    def paid_share(self) -> float:
        return fmean([each.earned > 0 for each in self.endings] or [0])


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
        training, passages = spec.training, retriever.action_encoder
        shared: list[object] = [retriever.tokens]
        if training.freeze_passage_encoder:
            shared += [passages, passages.model.requires_grad_(False)]
        self.online, self.target = retriever, copy.deepcopy(retriever, {id(each): each for each in shared})
        self.target.weights.requires_grad_(False)
        self._encoders = {e for r in (self.online, self.target) for e in (r.state_encoder, r.action_encoder)}
        for encoder in self._encoders:
            encoder.on_batch = on_batch
        self._ranking_weight = spec.algorithm.ranking_weight * isinstance(retriever.head, Cosine)
        groups: list[dict[str, Any]] = [
            {"params": [*retriever.state_encoder.model.parameters(), *passages.model.parameters()]},
            {"params": list(retriever.head.parameters()), "weight_decay": 0},
        ]
        self._optimizer = torch.optim.AdamW(
            groups,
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
        """Counts the tokens that the encoders have read."""
        return sum(encoder.tokens for encoder in self._encoders)

    def calibrate(self) -> None:
        """Every rank calls this before the first step."""
        if isinstance(head := self.online.head, Cosine) and not head.is_calibrated:
            values = self.online.values(self._streams.first_states(_CALIBRATION_QUESTIONS))
            cosines = [each.flatten().tolist() for each in values]
            if self._spec.workers.world_size > 1:  # two GPUs may round differently
                dist.broadcast_object_list(cosines)
            head.calibrate(cosines, self._spec.feedback.scale)
            self.target.head.load_state_dict(head.state_dict())
            self._forget()

    def _forget(self) -> None:
        for each in (self.online, self.target):
            each.forget(but_passages=self._spec.training.freeze_passage_encoder)

    def _choose(
        self, alpha: float, states: Sequence[State], draws: Sequence[np.random.Generator]
    ) -> list[int]:
        algorithm = self._spec.algorithm
        if self.step * self._spec.step_size < algorithm.random_transitions:
            return [int(draw.choice(state.available)) for state, draw in zip(states, draws, strict=True)]
        return [
            state.available[sample(heads_nh.sum(1), alpha, algorithm.top_k, draw)]
            for state, heads_nh, draw in zip(states, self.online.values(states), draws, strict=True)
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
        soft = (soft_value(heads_nh, alpha, algorithm.top_k) for heads_nh in self.target.values(following))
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

    def _candidates(self, transitions: Sequence[Transition]) -> list[list[int]]:
        """For each, the pick. For the ranking loss, then the missing gold passages and the best others."""
        if not self._ranking_weight:
            return [[each.pick] for each in transitions]
        found = []
        for each, heads_nh in zip(
            transitions, self.online.values([t.state for t in transitions]), strict=True
        ):
            available = each.state.available
            ranked = [available[at] for at in heads_nh.sum(1).argsort(descending=True, stable=True).tolist()]
            others = [index for index in ranked if index not in each.gold][: self._spec.algorithm.top_k]
            found.append(
                list(dict.fromkeys([each.pick, *sorted(each.gold.intersection(available)), *others]))
            )
        return found

    def _ranking_loss(self, transition: Transition, picks: list[int], heads_nh: torch.Tensor) -> torch.Tensor:
        is_gold = [pick in transition.gold for pick in picks]
        if not (self._ranking_weight and any(is_gold)):
            return heads_nh.new_zeros(())
        logits_n = heads_nh.sum(1) * _LOGITS_A_REWARD / self._spec.feedback.scale
        return ranking_loss(logits_n, torch.tensor(is_gold, device=logits_n.device))

    def _accumulate(self, experience: Experience) -> dict[str, float]:
        """Returns the means of the losses and of Q."""
        training, figures = self._spec.training, []
        seed = np.random.SeedSequence((training.seed, DROPOUT, self._rank, self.step)).generate_state(1)
        torch.manual_seed(int(seed[0]))
        # Where little is paid, the squared error only lowers the best passages, until they rank last.
        value_weight = experience.paid_share if self._ranking_weight else 1
        ranking_weight = self._ranking_weight * self._spec.feedback.scale**2  # as the squared error grows
        for batch in experience.batches:
            transitions = [transition for transition, _ in batch]
            picks = self._candidates(transitions)
            states = [each.state for each in transitions]
            heads = self.online.traced_values(states, picks, with_dropout=training.dropout)
            picked_nh = torch.stack([each[0] for each in heads])
            ranking = torch.stack(list(map(self._ranking_loss, transitions, picks, heads))).mean()
            error = value_loss(picked_nh, picked_nh.new_tensor([value for _, value in batch]))
            loss = value_weight * error + ranking_weight * ranking
            (loss / len(experience.batches)).backward()
            figures.append(torch.stack([loss, picked_nh.sum(1).mean(), ranking]).detach())
        names = ("loss", "q_value", *["ranking_loss"] * bool(self._ranking_weight))
        return dict(zip(names, torch.stack(figures).mean(0).tolist(), strict=False))

    def update(self, experience: Experience) -> dict[str, float]:
        """Takes one step of the optimiser, and returns this rank's metrics. Every rank calls this."""
        spec, weights = self._spec, list(self.online.weights.parameters())
        rate, alpha = schedule.learning_rate(spec, self.step), schedule.temperature(spec, self.step)
        figures = self._accumulate(experience)
        if spec.workers.world_size > 1:
            for each in self.online.head.parameters():  # a rank may have had no use for one
                each.grad = torch.zeros_like(each) if each.grad is None else each.grad
            gradients = [each.grad.div_(spec.workers.world_size) for each in weights if each.grad is not None]
            for work in [dist.all_reduce(gradient, async_op=True) for gradient in gradients]:
                work.wait()
        norm = torch.nn.utils.clip_grad_norm_(weights, spec.training.max_grad_norm or float("inf"))
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.param_groups[1]["lr"] = _HEAD_RATE * schedule.multiplier(spec.training, self.step)
        self._optimizer.step()
        self._optimizer.zero_grad()
        with torch.no_grad():
            for follower, weight in zip(self.target.weights.parameters(), weights, strict=True):
                if weight.requires_grad:
                    follower.lerp_(weight, spec.algorithm.tau)
        self._forget()
        self.step, self.cursors = self.step + 1, experience.cursors
        return figures | {
            "grad_norm": float(norm),
            "learning_rate": rate,
            "alpha": alpha,
            "lambda_return": fmean(value for batch in experience.batches for _, value in batch),
        }

    def save(self, save: Save, cursors_by_rank: Sequence[Sequence[Cursor]]) -> None:
        """Adds the state to resume from.

        The rate, the temperature and every random draw follow from the step and the cursors.
        """
        save.files[_STATE_FILE] = {
            "online": self.online.weights.state_dict(),
            "target": self.target.weights.state_dict(),
            "moments": self._optimizer.state_dict()["state"],
            "step": self.step,
            "cursors": [list(map(astuple, cursors)) for cursors in cursors_by_rank],
        }

    def restore(self, state: dict[str, Any], *, is_foreign: bool) -> None:
        """The optimiser's settings stay those of this run's spec."""
        self.target.weights.load_state_dict(state["target"])
        self.online.weights.load_state_dict(state["online"])  # last, as the two share a frozen encoder
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["moments"]})
        self.step, self.cursors = state["step"], [Cursor(*each) for each in state["cursors"][self._rank]]
        if is_foreign:  # another run's episodes may be of other questions
            self.cursors = [Cursor(max(self.cursors, key=astuple).episode + 1)] * self._spec.algorithm.streams
