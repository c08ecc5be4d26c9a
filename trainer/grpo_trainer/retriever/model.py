"""The retriever: the value of each passage in a state, and greedy retrieval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import torch

from grpo_api.errors import InputError
from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel
from grpo_trainer.retriever import model_folder
from grpo_trainer.retriever.encoder import Encoder
from grpo_trainer.retriever.positions import places, rotated
from grpo_trainer.retriever.tokens import Ids, Tokens
from grpo_trainer.retriever.values import heads
from grpo_trainer.storage import model_files

# A retriever that serves would otherwise grow with every text that it has seen.
MAX_REMEMBERED_TEXTS = 100_000


@dataclass(frozen=True)
class State:
    """Holds a question, its passages and those that are chosen so far."""

    question: str
    passages: tuple[str, ...]
    chosen: tuple[int, ...] = ()
    seed: tuple[int, ...] = (0,)
    """The seed of random positions, which stay the same through an episode."""

    @property
    def available(self) -> list[int]:
        return [index for index in range(len(self.passages)) if index not in self.chosen]

    def after(self, pick: int) -> Self:
        return replace(self, chosen=(*self.chosen, pick))

    def evidence(self, retrieval: Retrieval) -> list[str]:
        """The chosen passages, in the order in which they are read."""
        order = sorted(self.chosen) if retrieval.order == "Document" else self.chosen
        return [self.passages[index] for index in order]


@dataclass(frozen=True)
class Pick:
    index: int
    passage: str
    value: float
    """Q: about the reward that is to be expected after it."""


class Retriever:
    def __init__(self, state: Encoder, action: Encoder, tokens: Tokens, retrieval: Retrieval) -> None:
        self.state_encoder, self.action_encoder = state, action
        self.tokens, self.retrieval = tokens, retrieval
        self.weights = torch.nn.ModuleDict({"state": state.model, "action": action.model})

    @classmethod
    def load(
        cls, name: str | Path, *, revision: str = "main", device: str = "cpu", trust_remote_code: bool = False
    ) -> Self:
        """Loads a retriever from an export's folder, or from its repository on the Hub."""
        model = EncoderModel(name=str(name), revision=revision, trust_remote_code=trust_remote_code)
        return cls.of(model, device=device)

    @classmethod
    def of(
        cls,
        model: EncoderModel,
        retrieval: Retrieval | None = None,
        *,
        device: str = "cpu",
        dtype: str = "float32",
    ) -> Self:
        """Builds a retriever from an export or from a plain text encoder.

        With no `retrieval`, an export has its own settings, and a plain encoder has the defaults.
        """
        folder = model_files.fetch_description(model)
        retrieval = retrieval or model_folder.saved_retrieval(folder) or Retrieval()
        tokens = Tokens(model_files.load_tokenizer(model, folder), retrieval)
        config = model_folder.read_config(model, folder, retrieval, tokens)
        model_files.fetch_weights(model, folder)
        state, action = (
            Encoder(each.to(device), tokens.tokenizer.pad_token_id or 0, getattr(torch, dtype))
            for each in model_folder.read_encoders(model, folder, config)
        )
        return cls(state, action, tokens, retrieval)

    def save(self, folder: Path) -> None:
        state, action = self.weights.values()
        model_folder.write_export(folder, state, action, self.tokens.tokenizer, self.retrieval)

    def forget(self) -> None:
        """Clears the cached tokens and vectors. Call it after every change of the weights."""
        for part in (self.state_encoder, self.action_encoder, self.tokens):
            part.forget()

    def _inputs(
        self, states: Sequence[State], picks: Sequence[Sequence[int]]
    ) -> tuple[list[Ids], list[Ids], list[int]]:
        """The ids of each state, and the ids and places of all the picks."""
        tokens, pairs = self.tokens, list(zip(states, picks, strict=True))
        pieces = [[state.question, *state.evidence(self.retrieval)] for state in states]
        passages = [state.passages[pick] for state, its_picks in pairs for pick in its_picks]
        tokens.read([*passages, *(piece for each in pieces for piece in each)])
        found = []
        for state, its_picks in pairs:
            numbered = places(self.retrieval.positions, len(state.passages), state.chosen, state.seed)
            found += [numbered[pick] for pick in its_picks]
        return list(map(tokens.state, pieces)), list(map(tokens.passage, passages)), found

    def values(self, states: Sequence[State]) -> list[torch.Tensor]:
        """For each state, the two heads of each passage in its `available`, as n x 2."""
        if not states:
            return []
        available = [state.available for state in states]
        state_ids, passage_ids, numbered = self._inputs(states, available)
        actions, bounds = self.action_encoder.recall(passage_ids), accumulate(map(len, available), initial=0)
        return [
            heads(state_d, rotated(torch.stack(actions[start:end]), numbered[start:end]))
            for state_d, (start, end) in zip(
                self.state_encoder.recall(state_ids), pairwise(bounds), strict=True
            )
        ]

    def traced_values(
        self, states: Sequence[State], picks: Sequence[int], *, with_dropout: bool
    ) -> torch.Tensor:
        """The two heads of one pick in each state, with a gradient."""
        state_ids, passage_ids, numbered = self._inputs(states, [[pick] for pick in picks])
        states_nd = self.state_encoder.trace(state_ids, with_dropout=with_dropout)
        actions_nd = self.action_encoder.trace(passage_ids, with_dropout=with_dropout)
        return heads(states_nd, rotated(actions_nd, numbered))

    def retrieve(
        self, question: str, passages: Sequence[str], *, min_value: float | None = None
    ) -> list[Pick]:
        """Picks the best passage, again and again. It stops at a value that is not above `min_value`."""
        return self.retrieve_all([(question, passages)], min_value=min_value)[0]

    def retrieve_all(
        self, questions: Sequence[tuple[str, Sequence[str]]], *, min_value: float | None = None
    ) -> list[list[Pick]]:
        """As `retrieve`, with the texts of all questions in shared batches."""
        most = self.retrieval.positions.most_passages
        for _, passages in questions:
            if isinstance(passages, str):
                raise InputError("passages: this is one text. Give a list of texts.")
            if most and len(passages) > most:
                raise InputError(f"passages: this retriever's positions allow {most:,}. Give it no more.")
        if len(self.tokens) > MAX_REMEMBERED_TEXTS:
            self.forget()
        found: list[list[Pick]] = [[] for _ in questions]
        going = {row: State(text, tuple(passages)) for row, (text, passages) in enumerate(questions)}
        for _ in range(self.retrieval.picks):
            going = {row: state for row, state in going.items() if state.available}
            for row, heads_n2 in zip(list(going), self.values(list(going.values())), strict=True):
                state, best = going.pop(row), heads_n2.sum(1).max(0)
                index, value = state.available[int(best.indices)], float(best.values)
                if min_value is None or value > min_value:
                    found[row].append(Pick(index, state.passages[index], value))
                    going[row] = state.after(index)
        return found
