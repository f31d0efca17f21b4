"""BERT encodes a batch of texts that are padded to the longest. Attention skips the padding."""

from __future__ import annotations

import torch
from compare import DEVICE, TOY, Example, as_accurate, compare, in_float32, relative_errors
from torch import Tensor
from transformers import AutoModel, BertConfig

BATCH, LENGTH = (4, 32) if TOY else (64, 512)

# BERT-large, with 4 of its 24 layers.
CONFIG = BertConfig(
    num_hidden_layers=4,
    vocab_size=512 if TOY else 30_522,
    hidden_size=128 if TOY else 1024,
    num_attention_heads=16,
    intermediate_size=128 if TOY else 4096,
)


def example() -> Example:
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModel.from_config(CONFIG, dtype=torch.bfloat16).eval()
        lengths = torch.linspace(LENGTH // 16, LENGTH, BATCH)
        is_text = torch.arange(LENGTH) < lengths[:, None]
        tokens = torch.randint(1, CONFIG.vocab_size, (BATCH, LENGTH)) * is_text
    mask = is_text.long()

    def run() -> Tensor:
        return model(tokens, attention_mask=mask).last_hidden_state

    def check(stock: Tensor, routed: Tensor) -> str:
        exact = in_float32(model)(tokens, attention_mask=mask).last_hidden_state
        errors = (relative_errors(states, exact)[is_text].max() for states in (stock, routed))
        return as_accurate("worst token's error", *errors)

    return Example(f"BERT encodes {BATCH} texts of {LENGTH // 16} to {LENGTH} tokens", run, check)


if __name__ == "__main__":
    compare(example())
