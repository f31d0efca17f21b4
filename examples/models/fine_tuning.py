"""Eager fine-tuning steps."""

from __future__ import annotations

from typing import Any

import configs
import torch
import torch.nn.functional as F
import transformers
from by_hand import rewritten
from job import BY_HAND, TOY, Job, training


def packed_qwen3(side: str) -> Job:
    config = configs.qwen3(4)
    batch: dict[str, Any] = configs.packed(config.vocab_size)
    if side in BY_HAND:
        positions = batch["position_ids"][0]
        starts = F.pad((positions == 0).nonzero()[:, 0], (0, 1), value=len(positions))
        batch |= {"starts": starts.int(), "longest": int(starts.diff().max())}
    return _decoder("Qwen3-1.7B, 4 layers, on 8,192 packed tokens", config, side, batch)


def padded_qwen3(side: str) -> Job:
    config = configs.qwen3(4)
    batch = configs.padded(config.vocab_size, 4, 512, 2048)
    return _decoder("Qwen3-1.7B, 4 layers, on 4 x 2,048 padded tokens", config, side, batch)


def windowed_gemma3(side: str) -> Job:
    config = configs.gemma3(6)
    batch = {"input_ids": torch.randint(config.vocab_size, (1, 64 if TOY else 8192))}
    return _decoder("Gemma 3 4B, 6 layers, on 8,192 tokens", config, side, batch)


def masked_bert(side: str) -> Job:
    config = configs.bert(4)
    model = configs.build(transformers.AutoModelForMaskedLM, config)
    batch = configs.with_labels(configs.padded(config.vocab_size, 64, 32, 512))
    return training("BERT-large, 4 layers, on 64 x 512 padded tokens", model, side, batch)


def _decoder(title: str, config: Any, side: str, batch: dict[str, Any]) -> Job:
    if side in BY_HAND:
        model = rewritten(config, side)
    else:
        model = configs.build(transformers.AutoModelForCausalLM, config)
    return training(title, model, side, configs.with_labels(batch) | {"use_cache": False})
