"""Mistral reads a long prompt through a sliding window. Attention skips what lies outside it."""

from __future__ import annotations

import torch
from compare import DEVICE, TOY, Example, as_accurate, compare, in_float32, relative_errors
from torch import Tensor
from transformers import AutoModel, MistralConfig

LENGTH = 64 if TOY else 16_384

# Mistral-7B-v0.1, with 2 of its 32 layers.
CONFIG = MistralConfig(
    num_hidden_layers=2,
    vocab_size=512 if TOY else 32_000,
    hidden_size=256 if TOY else 4096,
    num_attention_heads=32,
    num_key_value_heads=8,
    intermediate_size=256 if TOY else 14_336,
    sliding_window=16 if TOY else 4096,
)


def example() -> Example:
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModel.from_config(CONFIG, dtype=torch.bfloat16).eval()
        prompt = torch.randint(CONFIG.vocab_size, (1, LENGTH))

    def run() -> Tensor:
        return model(prompt).last_hidden_state

    def check(stock: Tensor, routed: Tensor) -> str:
        exact = in_float32(model)(prompt).last_hidden_state
        errors = (relative_errors(states, exact).max() for states in (stock, routed))
        return as_accurate("worst token's error", *errors)

    title = f"Mistral reads {LENGTH:,} tokens with a window of {CONFIG.sliding_window:,}"
    return Example(title, run, check)


if __name__ == "__main__":
    compare(example())
