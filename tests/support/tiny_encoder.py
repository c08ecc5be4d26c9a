"""A random two-layer BERT that knows the words of the example's questions. It needs no download."""

import json
import re

from support.runs import EMPLOYERS


def write_tiny_encoder(folder):
    import torch
    from transformers import BertConfig, BertModel, BertTokenizer

    rows = map(json.loads, EMPLOYERS.read_text().lower().splitlines())
    words = {
        word for row in rows for word in re.findall(r"\w+|\S", " ".join([row["question"], *row["passages"]]))
    }
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words)]
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=len(tokens),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=512,
    )
    BertModel(config).save_pretrained(folder)
    BertTokenizer(vocab={token: index for index, token in enumerate(tokens)}).save_pretrained(folder)
    return folder
