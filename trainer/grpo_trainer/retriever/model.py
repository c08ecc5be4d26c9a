"""The retriever: the value of each passage in a state, and greedy retrieval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Self

import torch

from grpo_api.errors import InputError
from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel, Scoring
from grpo_trainer.retriever import model_folder
from grpo_trainer.retriever.conventions import Conventions
from grpo_trainer.retriever.encoder import Encoder
from grpo_trainer.retriever.model_folder import Origin, Saved
from grpo_trainer.retriever.positions import places
from grpo_trainer.retriever.scoring import Cosine, DotProduct, Head
from grpo_trainer.retriever.tokens import Ids, Tokens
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


@dataclass(frozen=True)
class _Inputs:
    questions: list[Ids]
    states: list[Ids]
    passages: list[Ids]
    """Of one state after the other."""
    places: list[list[int]]


class Retriever:
    def __init__(
        self,
        state: Encoder,
        action: Encoder,
        head: Head,
        tokens: Tokens,
        retrieval: Retrieval,
        origin: Origin,
    ) -> None:
        self.state_encoder, self.action_encoder, self.head = state, action, head
        self.tokens, self.retrieval, self._origin = tokens, retrieval, origin
        self.weights = torch.nn.ModuleDict({"state": state.model, "action": action.model, "head": head})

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
        scoring: Scoring | None = None,
    ) -> Self:
        """Builds a retriever from an export or from a plain text encoder.

        With no `retrieval`, an export has its own settings, and a plain encoder has the defaults. `scoring`
        is that of a checkpoint that is to be loaded into it.
        """
        folder = model_files.fetch_description(model)
        saved = model_folder.read_saved(folder)
        origin = model_folder.origin_of(model, folder, saved)
        retrieval = retrieval or (saved.retrieval if saved else Retrieval())
        own = ("Cosine" if saved.cosine else "DotProduct") if saved else model.scoring
        head, conventions = (
            (Cosine(), origin) if (scoring or own) == "Cosine" else (DotProduct(), Conventions())
        )
        if saved and saved.cosine and isinstance(head, Cosine):
            head.load_state_dict({name: torch.tensor(value) for name, value in saved.cosine.items()})
        tokens = Tokens(model_files.load_tokenizer(model, folder), retrieval, conventions)
        config = model_folder.read_config(model, folder, retrieval, tokens)
        model_files.fetch_weights(model, folder)
        state, action = (
            Encoder(
                model_folder.read_encoder(model, folder, config, for_passages=each).to(device),
                tokens.tokenizer.pad_token_id or 0,
                getattr(torch, dtype),
                conventions.pooling,
            )
            for each in (False, True)
        )
        return cls(state, action, head.to(device), tokens, retrieval, origin)

    def save(self, folder: Path) -> None:
        numbers = {name: float(value) for name, value in self.head.state_dict().items()}
        saved = Saved.model_validate(
            self.retrieval.to_json() | {"cosine": numbers or None, "origin": self._origin}
        )
        state, action = self.state_encoder.model, self.action_encoder.model
        model_folder.write_export(folder, state, action, self.tokens.tokenizer, saved)

    def forget(self, *, but_passages: bool = False) -> None:
        """Clears the cached tokens and vectors. Call it after every change of the weights."""
        self.state_encoder.forget()
        if not but_passages or len(self.tokens) > MAX_REMEMBERED_TEXTS:
            self.action_encoder.forget()
            self.tokens.forget()

    def _inputs(self, states: Sequence[State], picks: Sequence[Sequence[int]]) -> _Inputs:
        tokens, pairs = self.tokens, list(zip(states, picks, strict=True))
        alone = tokens.questions(state.question for state in states) if self.head.reads_question else []
        whole = [
            tokens.state(state.question, state.evidence(self.retrieval))
            if state.chosen or not alone
            else alone[row]
            for row, state in enumerate(states)
        ]
        found = []
        for state, its_picks in pairs:
            numbered = places(self.retrieval.positions, len(state.passages), state.chosen, state.seed)
            found.append([numbered[pick] for pick in its_picks])
        passages = tokens.passages(state.passages[pick] for state, its_picks in pairs for pick in its_picks)
        return _Inputs(alone or whole, whole, passages, found)

    def _heads(
        self, inputs: _Inputs, asked: Sequence[torch.Tensor], passages: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`asked` has the vectors of the questions, and then of the states."""
        bounds, count = pairwise(accumulate(map(len, inputs.places), initial=0)), len(inputs.states)
        return [
            self.head(
                asked[row], asked[count + row], torch.stack(list(passages[start:end])), inputs.places[row]
            )
            for row, (start, end) in enumerate(bounds)
        ]

    @torch.no_grad()
    def values(self, states: Sequence[State]) -> list[torch.Tensor]:
        """For each state, the heads of each passage in its `available`, as n x heads."""
        inputs = self._inputs(states, [state.available for state in states])
        asked = self.state_encoder.recall([*inputs.questions, *inputs.states])
        return self._heads(inputs, asked, self.action_encoder.recall(inputs.passages))

    def traced_values(
        self, states: Sequence[State], picks: Sequence[Sequence[int]], *, with_dropout: bool
    ) -> list[torch.Tensor]:
        """For each state, the heads of some of its passages, with a gradient."""
        inputs = self._inputs(states, picks)
        asked_nd = self.state_encoder.trace([*inputs.questions, *inputs.states], with_dropout=with_dropout)
        passages_nd = self.action_encoder.trace(inputs.passages, with_dropout=with_dropout)
        return self._heads(inputs, asked_nd.unbind(), passages_nd.unbind())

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
            for row, heads_nh in zip(list(going), self.values(list(going.values())), strict=True):
                state, best = going.pop(row), heads_nh.sum(1).max(0)
                index, value = state.available[int(best.indices)], float(best.values)
                if min_value is None or value > min_value:
                    found[row].append(Pick(index, state.passages[index], value))
                    going[row] = state.after(index)
        return found
