"""Plain similarity, as a user would try it before training anything. Every benchmark is held against it."""

import logging
from contextlib import suppress
from pathlib import Path

import torch

from grpo_api.baselines import BaselineName
from grpo_api.errors import Outage
from grpo_api.retrieval import Retrieval
from grpo_api.retriever import EncoderModel
from grpo_trainer.core.errors import RunFailure
from grpo_trainer.hub.outages import hub_outages
from grpo_trainer.retriever import model_folder
from grpo_trainer.retriever.encoder import Encoder
from grpo_trainer.retriever.model import Retriever
from grpo_trainer.retriever.scoring import Cosine
from grpo_trainer.retriever.tokens import Tokens
from grpo_trainer.storage import model_files

logger = logging.getLogger(__name__)


def _found(model: EncoderModel) -> tuple[EncoderModel, Path]:
    return model, model_files.fetch_description(model)


def _plain_encoder(scored: EncoderModel, start: EncoderModel | None) -> tuple[EncoderModel, Path]:
    """The encoder that a retriever was made from. If that cannot be had, the earliest export that can."""
    model, folder = _found(scored)
    if (saved := model_folder.read_saved(folder)) is None:
        return model, folder
    if saved.origin.name and not Path(saved.origin.name).exists():
        trust = {"trustRemoteCode": scored.trust_remote_code}
        try:
            with hub_outages(saved.origin.name):
                return _found(EncoderModel.model_validate(saved.origin.to_json() | trust))
        except (RunFailure, Outage) as error:
            if start and isinstance(error, Outage):  # a run's Job is tried again
                raise
            logger.warning("The baselines cannot use the encoder that this was made from: %s", error)
    if start and start.name:
        with suppress(RunFailure):
            return _found(start)
    return model, folder


class Similarity:
    def __init__(
        self, scored: EncoderModel, start: EncoderModel | None, retrieval: Retrieval, device: str, dtype: str
    ) -> None:
        """`start` is the starting model of the run that `scored` is from."""
        model, folder = _plain_encoder(scored, start)
        saved = model_folder.read_saved(folder)
        self.encoder = "an export's passage encoder" if saved else model.label
        origin = model_folder.origin_of(model, folder, saved)
        tokenizer = model_files.load_tokenizer(model, folder)
        config = model_files.load_config(model, folder)  # with all of its layers
        room = model_folder.context_of(config, tokenizer) - tokenizer.num_special_tokens_to_add()
        # Nobody who adds passages to a query cuts them shorter than they must.
        piece = max(min(retrieval.max_passage_tokens, room // retrieval.picks), retrieval.max_piece_tokens)
        plain = Retrieval(
            picks=retrieval.picks, max_passage_tokens=retrieval.max_passage_tokens, max_piece_tokens=piece
        )
        model_files.fetch_weights(model, folder)
        weights = model_folder.read_encoder(model, folder, config, for_passages=True).to(device)
        encoder = Encoder(weights, tokenizer.pad_token_id or 0, getattr(torch, dtype), origin.pooling)
        tokens = Tokens(tokenizer, plain, origin, separates=False)
        mixes: dict[BaselineName, float] = {"TopK": 0.0, "Repeated": 1.0}
        self.retrievers = {
            name: Retriever(encoder, encoder, Cosine(mix), tokens, plain, origin)
            for name, mix in mixes.items()
        }
