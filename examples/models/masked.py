"""Eager inference with padding, windows and biases."""

from __future__ import annotations

import itertools
import random
from dataclasses import replace
from typing import Any

import configs
import torch
import transformers
from job import TOY, Job, inference
from torch import Tensor


def padded_bert(side: str) -> Job:
    config = configs.bert(4)
    title = "BERT-large, 4 layers, encodes 64 texts of 32 to 512 tokens"
    return _encoding(title, configs.build(transformers.AutoModel, config), side)


def biased_t5(side: str) -> Job:
    """T5-large's encoder adds a relative position bias to its padding mask."""
    toy = {"d_model": 64, "d_ff": 64, "num_layers": 2}
    sizes = {"d_model": 1024, "d_ff": 4096, "num_layers": 4, "num_heads": 16}
    config = transformers.T5Config(**sizes | (toy if TOY else {}))
    model = transformers.T5EncoderModel(config).bfloat16()
    return _encoding("T5-large, 4 layers, encodes 64 texts of 32 to 512 tokens", model, side)


def windowed_mistral(side: str) -> Job:
    config = configs.sized(
        transformers.MistralConfig,
        {"hidden_size": 256, "sliding_window": 16},
        num_hidden_layers=2,
        sliding_window=4096,
    )
    model = configs.build(transformers.AutoModel, config)
    prompt = torch.randint(config.vocab_size, (1, 64 if TOY else 16_384))
    title = "Mistral-7B, 2 layers, reads 16,384 tokens with a window of 4,096"
    return inference(title, model, side, lambda m: m(prompt).last_hidden_state)


def biased_beit(side: str) -> Job:
    """Each of BEiT's layers has a relative position bias, which starts as zeros."""
    import timm

    size, images = (32, 2) if TOY else (384, 64)
    model = timm.create_model("beit_base_patch16_384", img_size=size, depth=2 if TOY else 4)
    for block in model.blocks:
        torch.nn.init.normal_(block.attn.relative_position_bias_table)
    pixels = torch.randn(images, 3, size, size, dtype=torch.bfloat16)

    def encode(model: Any) -> Tensor:
        return model.forward_features(pixels.to(model.cls_token.dtype))

    title = "BEiT-base from timm, 4 layers, encodes 64 images of 384 x 384"
    return inference(title, model.bfloat16(), side, encode)


def changing_lengths(side: str) -> Job:
    """Each batch is padded to its own longest text, so no run has the length of an earlier one."""
    config = configs.bert(4)
    model = configs.build(transformers.AutoModel, config)
    job = _encoding("BERT-large, 4 layers, encodes 64 texts, padded to a new length", model, side)
    batch = configs.padded(config.vocab_size, 64, 32, 512)
    longest = batch["input_ids"].shape[1]
    choices = range(longest // 2, longest)
    lengths = itertools.cycle(random.Random(0).sample(choices, len(choices)))

    @torch.no_grad()
    def run() -> Tensor:
        length = next(lengths)
        return model(**{name: each[:, :length].contiguous() for name, each in batch.items()})[0]

    return replace(job, run=run)


def _encoding(title: str, model: Any, side: str) -> Job:
    batch = configs.padded(model.config.vocab_size, 64, 32, 512)
    is_text = batch["attention_mask"].bool()
    return inference(title, model, side, lambda m: m(**batch).last_hidden_state, is_text)
